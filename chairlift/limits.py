"""Limits that the server and its clients both need to know."""

MAX_REQUEST_BYTES = 8 << 20
