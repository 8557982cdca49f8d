"""A request as either protocol hands it over, before any default or check.

Collections are the protocol's own containers, so that one past its limit is refused by its length
without being copied.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct


class Message(Protocol):
    role: str
    content: str


class Prompt(Struct, kw_only=True):
    """Exactly one of these must be given."""

    text: str = ""
    token_ids: Sequence[int] = ()
    messages: Sequence[Message] = ()


class SamplingOptions(Struct, kw_only=True):
    """None is unset. Both protocols use these names."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None


class Request(Struct, kw_only=True):
    model: str
    prompt: Prompt
    sampling: SamplingOptions
    max_tokens: int | None = None
    n: int | None = None
    timeout_ms: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
