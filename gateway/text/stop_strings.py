"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text for as long as it may be the start of a stop string."""

    __slots__ = ("_initials", "_stops", "found", "held")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self.held = ""
        self.found = False

    def release(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        if self._initials.isdisjoint(text):
            return text
        if may_stop and (spans := self._matches(text)):
            # The match that ends first wins, so the result is the same however the text is split.
            self.found, self.held = True, ""
            return text[: min(spans)[1]]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self.held = tail
                    return text[:start]
        self.held = ""
        return text

    def _matches(self, text: str) -> list[tuple[int, int]]:
        """The end and start of each. One that lies wholly in the held text was let pass."""
        first_new = len(self.held) + 1
        return [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, first_new - len(stop)))) >= 0
        ]
