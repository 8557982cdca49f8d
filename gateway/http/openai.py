"""What OpenAI's endpoints have in common: JSON bodies, errors, usage and event streams."""

import codecs
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from gateway.errors import RequestError, invalid
from gateway.events import Event, Finish
from gateway.limits import MAX_REQUEST_BYTES
from gateway.outbox import Outbox
from gateway.pipeline import as_request_error

Body = TypeVar("Body")

HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the tokens back.
}
encode_json = msgspec.json.Encoder().encode


async def read_body(request: web.Request, body_type: type[Body]) -> Body:
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, request.content_length or 0)
    try:
        body = await request.read()
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=body_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError) as error:
        raise invalid(f"the request's body is not valid: {error}") from error


def json_response(content: object, status: int = 200) -> web.Response:
    return web.Response(body=encode_json(content), status=status, content_type="application/json")


def usage(finishes: Sequence[Finish]) -> dict[str, int]:
    """For the choices of one prompt."""
    prompt_tokens = finishes[0].prompt_tokens
    completion_tokens = sum(finish.completion_tokens for finish in finishes)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


async def stream_events(
    request: web.Request,
    outbox: Outbox,
    chunk: Callable[[Event], object],
    last_chunk: Callable[[Sequence[Finish]], object] | None,
) -> web.StreamResponse:
    """Sends all that is ready in each write."""
    # The headers wait for the first event, so that a refusal by the scheduler is still a status.
    events = await outbox.take()
    if events[0].error:
        raise events[0].error
    response = web.StreamResponse(headers=STREAM_HEADERS)
    finishes: list[Finish] = []
    with suppress(ConnectionError):
        await response.prepare(request)
        while events:
            lines = []
            for event in events:
                if event.error is not None:
                    lines.append(_data(_describe(event.error)[1]))
                    last_chunk = None
                    continue
                lines.append(_data(chunk(event)))
                if event.finish is not None:
                    finishes.append(event.finish)
            await response.write(b"".join(lines))
            events = await outbox.take()
        ending = _data(last_chunk(finishes)) if last_chunk else b""
        await response.write_eof(ending + b"data: [DONE]\n\n")
    return response


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:  # An unknown path or method, or a body past its limit.
        content = _error_content(error.status, error.text or error.reason, None)
        response = json_response(content, error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except Exception as error:
        status, content = _describe(as_request_error(error))
        return json_response(content, status)


def _data(content: object) -> bytes:
    return b"data: %b\n\n" % encode_json(content)


def _describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = HTTP_STATUSES.get(error.code, 500)
    code = "model_not_found" if error.code is StatusCode.NOT_FOUND else error.code.name.lower()
    return status, _error_content(status, error.message, code)


def _error_content(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
