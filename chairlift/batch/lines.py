"""Reads the input's lines, and checks each as a request."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from chairlift.batch.errors import JobError, LineError
from chairlift.limits import MAX_REQUEST_BYTES

URLS = ("/v1/chat/completions", "/v1/completions")
BACKGROUND_PRIORITY = 100
# A byte order mark is also found in the middle of files that were joined together.
_PADDING = " \t\n\ufeff"


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, by their numbers. One past the limit is cut, but stays past."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_REQUEST_BYTES + 1), ""), 1):
            if number == 1 and "\0" in text[:4]:
                raise JobError(f"{path} is UTF-16, compressed or not text: save it as UTF-8")
            if len(text) <= MAX_REQUEST_BYTES or text.endswith("\n"):
                text = text.strip(_PADDING)
            else:
                while (rest := file.readline(MAX_REQUEST_BYTES)) and not rest.endswith("\n"):
                    pass
            if text:
                yield number, text.encode(errors="surrogateescape")


def parse(line: bytes) -> dict[str, Any]:
    """The line's fields, of which `custom_id` has been checked."""
    if len(line) > MAX_REQUEST_BYTES:
        raise LineError("line_too_long", f"the line is longer than {MAX_REQUEST_BYTES} bytes")
    try:
        fields = msgspec.json.decode(line.decode(), type=dict[str, Any])
    except UnicodeError as error:
        raise LineError("invalid_encoding", f"the line is not UTF-8: {error}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise LineError("invalid_json", f"the line is not a JSON object: {error}") from error
    if not (isinstance(fields.get("custom_id"), str) and fields["custom_id"]):
        raise _bad("custom_id", fields, "a string that is not empty")
    return fields


def as_request(fields: dict[str, Any]) -> tuple[str, bytes]:
    """The url, and the body at background priority."""
    if fields.get("method", "POST") != "POST":
        raise _bad("method", fields, "POST")
    if fields.get("url") not in URLS:
        raise _bad("url", fields, " or ".join(URLS))
    if not isinstance(body := fields.get("body"), dict):
        raise _bad("body", fields, "an object")
    if body.get("stream"):
        raise _bad("stream", body, "false in a batch")
    if type(body.get("priority")) not in (int, type(None)):
        raise _bad("priority", body, "a whole number")
    body["priority"] = max(body.get("priority") or 0, BACKGROUND_PRIORITY)
    try:
        encoded = msgspec.json.encode(body)
    except RecursionError as error:
        raise LineError("invalid_body", "body is nested too deeply") from error
    if len(encoded) > MAX_REQUEST_BYTES:  # Numbers such as 1e9 grow when they are written again.
        raise LineError("line_too_long", f"body is longer than {MAX_REQUEST_BYTES} bytes")
    return fields["url"], encoded


def _bad(name: str, fields: dict[str, Any], rule: str) -> LineError:
    found = reprlib.repr(fields[name]) if name in fields else "missing"
    return LineError(f"invalid_{name}", f"{name} must be {rule}, and is {found}")
