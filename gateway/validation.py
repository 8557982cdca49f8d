"""The one place where a request gets its defaults and is checked, whatever its protocol."""

import secrets
from collections.abc import Collection, Sized
from dataclasses import dataclass
from typing import Any

from chairlift.plan.v1.plan_pb2 import Sampling
from chairlift.wire import MAX_LOGIT_BIASES
from gateway import limits
from gateway.errors import RequestError, invalid
from gateway.model import Model
from gateway.request import Prompt, Request, SamplingOptions

# Each field's value when it is off, its least and its most.
SAMPLING_RANGES: dict[str, tuple[float | None, float, float]] = {
    "temperature": (1.0, 0, limits.MAX_LOGIT_SCALE),
    "top_k": (0, -1, limits.INT32_MAX),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, 1 / limits.MAX_LOGIT_SCALE, limits.MAX_LOGIT_SCALE),
    "presence_penalty": (0.0, -2, 2),
    "frequency_penalty": (0.0, -2, 2),
    "seed": (None, -(2**63), 2**63 - 1),
    "logprobs": (None, 0, limits.MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """All of a valid request but its prompt, which may take a while to tokenize."""

    n: int
    max_tokens: int | None
    timeout_ms: int | None
    stop: tuple[str, ...]
    stop_token_ids: frozenset[int]
    sampling: Sampling


def validate_options(request: Request, model: Model) -> Options:
    _check_range("n", request.n, 1, limits.MAX_CHOICES)
    _check_range("max_tokens", request.max_tokens, 1, limits.INT32_MAX)
    _check_range("timeout_ms", request.timeout_ms, 1, limits.INT32_MAX)
    _check_count("stop", request.stop, limits.MAX_STOP_STRINGS)
    for stop in request.stop:
        _check_range("the length of each stop string", len(stop), 1, limits.MAX_STOP_CHARS)
    _check_count("stop_token_ids", request.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
    _check_token_ids("stop_token_ids", request.stop_token_ids, model)
    eos_token_ids = () if request.ignore_eos else model.eos_token_ids
    return Options(
        n=request.n or 1,
        max_tokens=request.max_tokens,
        timeout_ms=request.timeout_ms,
        stop=tuple(request.stop),
        stop_token_ids=frozenset((*request.stop_token_ids, *eos_token_ids)),
        sampling=_validate_sampling(request.sampling, model),
    )


def check_prompt_form(prompt: Prompt) -> None:
    num_forms = bool(prompt.text) + bool(prompt.token_ids) + bool(prompt.messages)
    if num_forms == 0:
        raise invalid("the prompt is empty")
    if num_forms > 1:
        raise invalid("give the prompt as only one of text, token_ids and messages")
    _check_count("messages", prompt.messages, limits.MAX_MESSAGES)


def fit_prompt(token_ids: Collection[int], max_tokens: int | None, model: Model) -> int:
    """Checks a tokenized prompt, and returns how many tokens may follow it."""
    if not token_ids:
        raise invalid("the prompt is empty once it is tokenized")
    needed = len(token_ids) + (max_tokens or 1)
    output = f"max_tokens ({max_tokens})" if max_tokens else "one new token"
    subject = f"the prompt ({len(token_ids)} tokens) plus {output}"
    if needed > model.info.max_model_len:
        raise past_context(subject, model)
    if needed > model.pool_tokens:
        raise invalid(
            f"{subject} can never fit the KV cache pool of {model.pool_tokens} tokens "
            "(--kv-cache-tokens)"
        )
    _check_token_ids("the prompt's token_ids", token_ids, model)
    return max_tokens or min(model.info.max_model_len, model.pool_tokens) - len(token_ids)


def past_context(subject: str, model: Model) -> RequestError:
    limit = model.info.max_model_len
    return invalid(f"{subject} exceeds the model's context of {limit} tokens (max_model_len)")


def _validate_sampling(given: SamplingOptions, model: Model) -> Sampling:
    values: dict[str, Any] = {}
    for name, (off, least, most) in SAMPLING_RANGES.items():
        value = getattr(given, name)
        values[name] = model.sampling_defaults.get(name, off) if value is None else value
        _check_range(name, values[name], least, most)
    if not 0 < values["top_k"] < model.info.vocab_size:
        values["top_k"] = 0
    if values["seed"] is None:
        values["seed"] = secrets.randbits(63)
    biases = given.logit_bias or {}
    _check_count("logit_bias", biases, MAX_LOGIT_BIASES)
    _check_token_ids("logit_bias", biases, model)
    for bias in biases.values():
        _check_range("each value of logit_bias", bias, -100, 100)
    return Sampling(**values, logit_bias=dict(biases))


def _check_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:  # NaN fails every comparison.
        raise invalid(f"{name} must be from {least} to {most}, not {value}")


def _check_count(name: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise invalid(f"{name} holds at most {most} entries, not {len(items)}")


def _check_token_ids(name: str, token_ids: Collection[int], model: Model) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < model.info.vocab_size:
            raise invalid(
                f"{name} must be within the vocabulary, from 0 to {model.info.vocab_size - 1}, "
                f"not {token_id}"
            )
