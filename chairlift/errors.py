"""Failures that users are told about in a sentence, with no traceback."""


class StartupError(Exception):
    """A role cannot start. The message names the cause and, where there is one, the remedy."""
