"""What the pipeline tells a client, whatever the protocol."""

from collections.abc import Sequence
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
    cached_tokens: int = 0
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
    offset: int  # Where the token begins in its choice's text, in characters.


class Event(Struct):
    """One choice's progress. It goes on growing for as long as it waits to be sent."""

    id: str
    index: int = 0
    prompt: Sequence[int] = ()
    token_ids: list[int] = []
    texts: list[str] = []
    logprobs: list[TokenLogprobs] = []
    # Set on a choice's first event. It leaves out the prompt's first token, which nothing predicts.
    prompt_logprobs: list[TokenLogprobs] | None = None
    finish: Finish | None = None
    error: RequestError | None = None

    @property
    def text(self) -> str:
        return "".join(self.texts)
