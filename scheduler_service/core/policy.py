"""Who goes next. A policy sees sequences, and nothing of blocks or plans."""

import heapq
from collections.abc import Iterable

from scheduler_service.core.sequence import Sequence


class FirstCome:
    """The queue, in order of arrival. A sequence that returns to it gets its old place."""

    def __init__(self) -> None:
        self._waiting: dict[int, Sequence] = {}
        # A heap. Removing from the middle is slow, so entries outlive their sequences.
        self._arrivals: list[int] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.arrival] = sequence
        heapq.heappush(self._arrivals, sequence.arrival)

    def remove(self, sequence: Sequence) -> None:
        del self._waiting[sequence.arrival]
        if len(self._arrivals) > 2 * len(self._waiting):
            self._arrivals = sorted(self._waiting)

    def next_to_join(self) -> Sequence | None:
        while self._arrivals and self._arrivals[0] not in self._waiting:
            heapq.heappop(self._arrivals)
        return self._waiting[self._arrivals[0]] if self._arrivals else None

    def next_to_preempt(self, running: Iterable[Sequence]) -> Sequence:
        # Sparing the oldest guarantees that something always finishes.
        return max(running, key=lambda sequence: sequence.arrival)
