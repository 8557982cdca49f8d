"""The requests that have no record yet, kept on disk so that memory does not grow with them."""

import hashlib
import reprlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chairlift.batch.errors import LineError
from chairlift.batch.lines import as_request, parse

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE requests (position INTEGER PRIMARY KEY, line, custom_id, url, body, code, problem);
CREATE TABLE custom_ids (custom_id PRIMARY KEY, line) WITHOUT ROWID;
"""


class Request(NamedTuple):
    position: int  # From 1, among the lines that are not blank.
    line: int
    custom_id: str | None
    url: str
    body: bytes
    code: str | None  # These two are set when the line is bad.
    problem: str | None


class Backlog:
    """A copy of the input, so that editing the file under a running job changes nothing."""

    def __init__(self, lines: Iterable[tuple[int, bytes]]) -> None:
        # With no name, SQLite keeps a 2 MB cache over a file that even SIGKILL cannot leave behind.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        self.total = 0
        digest = hashlib.sha256()
        for number, line in lines:
            self.total += 1
            digest.update(line + b"\n")
            request = self._check(number, line)
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", request)
        self.fingerprint = digest.hexdigest()[:24]

    def discard(self, position: int) -> bool:
        """False if it was not there."""
        query = "DELETE FROM requests WHERE position = ?"
        return self._database.execute(query, (position,)).rowcount > 0

    def __iter__(self) -> Iterator[Request]:
        rows = self._database.execute("SELECT * FROM requests ORDER BY position")
        return map(Request._make, rows)

    def close(self) -> None:
        self._database.close()

    def _check(self, number: int, line: bytes) -> Request:
        custom_id = None
        try:
            fields = parse(line)
            # A duplicate's record has none, so that a custom_id is in the output once.
            custom_id = self._claim(fields["custom_id"], number)
            return Request(self.total, number, custom_id, *as_request(fields), None, None)
        except LineError as error:
            return Request(self.total, number, custom_id, "", b"", error.code, str(error))

    def _claim(self, custom_id: str, number: int) -> str:
        try:
            self._database.execute("INSERT INTO custom_ids VALUES (?, ?)", (custom_id, number))
        except sqlite3.IntegrityError as error:
            query = "SELECT line FROM custom_ids WHERE custom_id = ?"
            (first,) = self._database.execute(query, (custom_id,)).fetchone()
            message = f"custom_id {reprlib.repr(custom_id)} is already used on line {first}"
            raise LineError("duplicate_custom_id", message) from error
        return custom_id
