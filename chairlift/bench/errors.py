"""Failures that are shown in a sentence."""


class BenchError(Exception):
    """A file cannot be read, or a server cannot be reached or fails a request."""
