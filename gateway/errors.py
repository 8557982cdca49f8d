"""Why a request fails, in a form that both protocols can report."""

from grpc import StatusCode

from gateway.limits import MAX_ERROR_CHARS


class RequestError(Exception):
    """The message goes to the client and never to a log, since it may quote the request."""

    def __init__(self, code: StatusCode, message: str) -> None:
        self.code = code
        self.message = message[:MAX_ERROR_CHARS]
        super().__init__(self.message)


def invalid(message: str) -> RequestError:
    return RequestError(StatusCode.INVALID_ARGUMENT, message)
