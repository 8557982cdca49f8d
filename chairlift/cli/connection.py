"""All the gRPC that `chat` and `generate` need."""

from collections.abc import Generator, Sequence
from typing import Self

import grpc

from chairlift.cli.terminal import CommandError
from chairlift.v1 import inference_pb2 as api
from chairlift.v1.inference_pb2_grpc import InferenceStub

ANSWER_SECONDS = 10.0
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class Connection:
    def __init__(self, address: str) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = InferenceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._channel.close()

    def find_model(self, name: str) -> str:
        """The served model's name. `name` may be empty when there is only one."""
        try:
            response = self._stub.ListModels(api.ListModelsRequest(), timeout=ANSWER_SECONDS)
        except grpc.RpcError as error:
            raise CommandError(
                f"no Chairlift server answers gRPC at {self._address}: "
                "start one with `chairlift serve MODEL`, or give --address"
            ) from error
        names: list[str] = [model.name for model in response.models]
        if not names:
            raise CommandError(f"the server at {self._address} is still loading its model")
        if name in names or (not name and len(names) == 1):
            return name or names[0]
        raise CommandError(f"--model {name!r}: must be one of {', '.join(names)}")

    def has_chat_template(self, model: str) -> bool:
        greeting = api.Message(role="user", content="Hello")
        try:
            self._stub.Tokenize(api.TokenizeRequest(model=model, messages=[greeting]))
        except grpc.RpcError as error:
            # Any other failure is the real request's to meet, and to report.
            return error.code() != grpc.StatusCode.FAILED_PRECONDITION
        return True

    def generate(self, starts: Sequence[api.Start]) -> Generator[api.Event, None, None]:
        """Runs all on one stream, each with its position as its id. Closing it cancels them."""
        call = self._stub.Generate(
            api.GenerateRequest(id=str(position), start=start)
            for position, start in enumerate(starts)
        )
        try:
            for response in call:
                yield from response.events
        except grpc.RpcError as error:
            raise self._failure(error) from error
        finally:
            call.cancel()

    def _failure(self, error: grpc.RpcError) -> CommandError:
        return CommandError(f"the call to {self._address} failed: {error.details()}")
