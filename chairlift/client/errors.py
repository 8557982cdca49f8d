"""The client's one exception."""

from grpc import RpcError, StatusCode

from chairlift.v1 import inference_pb2 as api

_CODES = {code.value[0]: code for code in StatusCode}


class ChairliftError(Exception):
    """A request failed. `code` is a gRPC status, and `message` names the cause."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def from_event(error: api.Error) -> ChairliftError:
    return ChairliftError(_CODES.get(error.code, StatusCode.UNKNOWN), error.message)


def from_call(error: RpcError, address: str) -> ChairliftError:
    message = error.details() or ""
    if error.code() is StatusCode.UNAVAILABLE:
        message = f"the call to {address} failed: {message}"
    return ChairliftError(error.code(), message)


def client_closed() -> ChairliftError:
    return ChairliftError(StatusCode.CANCELLED, "the client is closed")
