"""Prints text that came from a model, a server or a user, as text and nothing more."""

import sys

# C0, DEL and C1. Every terminal command starts with one, so no split of a sequence gets through.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}


class CommandError(Exception):
    """A failure that is shown as one line."""


def inert(text: str) -> str:
    return text.translate(_ESCAPES)


def one_line(text: str) -> str:
    return inert(" ".join(text.splitlines()))


def print_text(text: str) -> None:
    # Also in a pipe, which often ends at a terminal.
    print(inert(text), end="", flush=True)


def print_error(message: str) -> None:
    print(f"chairlift: {one_line(message)}", file=sys.stderr, flush=True)
