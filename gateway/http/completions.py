"""`/v1/completions`."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from msgspec import Struct

from gateway.errors import invalid
from gateway.events import Event, Finish
from gateway.http.openai import json_response, read_body, stream_events, usage
from gateway.pipeline import Pipeline
from gateway.request import Prompt, Request, SamplingOptions

DEFAULT_MAX_TOKENS = 16
# Fields that clients often send, and that are accepted only as null or with this idle value.
UNSUPPORTED = {
    "best_of": 1,
    "echo": False,
    "logprobs": None,
    "min_tokens": 0,
    "priority": 0,
    "suffix": "",
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionBody(SamplingOptions, kw_only=True, forbid_unknown_fields=True):
    """An unknown field is refused, since it might have been meant to change the output."""

    prompt: str | list[int]
    model: str | None = None
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    n: int | None = None
    timeout_ms: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    best_of: int | None = None
    echo: bool | None = None
    min_tokens: int | None = None
    priority: int | None = None
    suffix: str | None = None

    def as_request(self) -> Request:
        for name, idle in UNSUPPORTED.items():
            if getattr(self, name) not in (None, idle):
                raise invalid(f"{name} is not supported on /v1/completions")
        prompt = self.prompt
        return Request(
            model=self.model or "",
            prompt=Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt),
            sampling=self,
            max_tokens=self.max_tokens,
            n=self.n,
            timeout_ms=self.timeout_ms,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
        )


class CompletionChoice(Struct):
    index: int
    text: str
    finish_reason: str | None
    logprobs: None = None


class Completion(Struct):
    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: dict[str, Any] | None = None
    object: str = "text_completion"


async def completions(pipeline: Pipeline, http_request: web.Request) -> web.StreamResponse:
    body = await read_body(http_request, CompletionBody)
    request = body.as_request()
    model = pipeline.catalogue.find(request.model).info.name
    id, created = f"cmpl-{secrets.token_hex(16)}", int(time.time())

    if not body.stream:
        events = await pipeline.complete(request)
        totals = usage([event.finish for event in events if event.finish])
        return json_response(Completion(id, created, model, list(map(_choice, events)), totals))

    def chunk(event: Event) -> Completion:
        return Completion(id, created, model, [_choice(event)])

    def usage_chunk(finishes: Sequence[Finish]) -> Completion:
        return Completion(id, created, model, [], usage(finishes))

    wants_usage = body.stream_options and body.stream_options.include_usage
    with pipeline.session() as session:
        session.start(id, request)
        session.end_input()
        return await stream_events(
            http_request, session.outbox, chunk, usage_chunk if wants_usage else None
        )


def _choice(event: Event) -> CompletionChoice:
    return CompletionChoice(event.index, event.text, event.finish.reason if event.finish else None)
