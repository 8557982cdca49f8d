"""The two ways in which a job goes wrong."""


class JobError(Exception):
    """The job cannot start or go on. No line is to blame, and none gets a record for it."""


class LineError(Exception):
    """One line cannot be sent. It gets an error record, and the rest go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
