"""The output file, which is all the state that a job keeps.

Each record begins with the input's fingerprint and its request's position. So the file says
whose it is and what is done, and no second file can fall out of step with it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from chairlift.batch.backlog import Backlog, Request
from chairlift.batch.errors import JobError

_ID_START = "batch_req_"
_RECORD_START = b'{"id":"' + _ID_START.encode()


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: dict[str, Any]


class Error(msgspec.Struct):
    code: str
    message: str
    line: int


class _Record(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"_[0-9]{1,18}\Z")]
    custom_id: str | None
    response: Response | None
    error: Error | None


@contextmanager
def open_output(path: Path, input_path: Path, backlog: Backlog) -> Iterator["Output"]:
    """Takes the requests that already have a record out of `backlog`."""
    if path.exists() and path.samefile(input_path):
        raise JobError(f"{path} is the input: give another file for the output")
    if path.exists() and not path.is_file():
        raise JobError(f"{path} is not a regular file, which a job needs in order to resume")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It ends with the process.
        except BlockingIOError as error:
            raise JobError(f"another job is writing to {path}") from error
        yield Output(file, backlog)
        os.fsync(file)


class Output:
    def __init__(self, file: BinaryIO, backlog: Backlog) -> None:
        self.num_records = self.num_errors = 0
        self.first_error: Error | None = None
        self._file = file
        self._fingerprint = backlog.fingerprint
        self._resume(backlog)

    def write(self, request: Request, response: Response | None, error: Error | None) -> None:
        id_ = f"{_ID_START}{self._fingerprint}_{request.position}"
        record = _Record(id_, request.custom_id, response, error)
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()
        self._count(record)

    def _count(self, record: _Record) -> None:
        self.num_records += 1
        if (error := record.error) is not None:
            self.num_errors += 1
            if self.first_error is None or error.line < self.first_error.line:
                self.first_error = error

    def _resume(self, backlog: Backlog) -> None:
        ours = _RECORD_START + self._fingerprint.encode()
        end = self._file.seek(0)
        # The start is read first, because some other file's line can be of any length.
        for number, start in enumerate(iter(lambda: self._file.readline(len(ours)), b""), 1):
            if not ours.startswith(start):
                raise self._refusal(number, start.startswith(_RECORD_START))
            line = start + self._file.readline()
            if not line.endswith(b"\n"):
                self._file.truncate(end)  # A kill cut it short, so its request is sent again.
                break
            try:
                record = msgspec.json.decode(line, type=_Record)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise self._refusal(number, False) from error
            if backlog.discard(int(record.id.rpartition("_")[2])):
                self._count(record)
            end += len(line)
        self._file.seek(end)

    def _refusal(self, number: int, is_a_record: bool) -> JobError:
        cause = (
            "is a result for another input, or for this one before it changed"
            if is_a_record
            else "is not a batch result"
        )
        return JobError(
            f"line {number} of {self._file.name} {cause}. "
            "The file is left as it is: give another output, or remove that line or the file"
        )
