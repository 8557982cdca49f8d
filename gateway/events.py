"""What the pipeline tells a client, whatever the protocol."""

from enum import StrEnum

from msgspec import Struct

from gateway.errors import RequestError


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    CANCELLED = "cancelled"


class Finish(Struct, kw_only=True):
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    ttft_ms: float
    total_ms: float


class Logprob(Struct, gc=False):
    token_id: int
    text: str
    logprob: float


class TokenLogprobs(Struct):
    chosen: Logprob
    top: list[Logprob]


class Event(Struct):
    """One choice's progress. It goes on growing for as long as it waits to be sent."""

    id: str
    index: int = 0
    token_ids: list[int] = []
    texts: list[str] = []
    logprobs: list[TokenLogprobs] = []
    finish: Finish | None = None
    error: RequestError | None = None

    @property
    def text(self) -> str:
        return "".join(self.texts)
