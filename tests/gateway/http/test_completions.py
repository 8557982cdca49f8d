import asyncio
import io
import json

import pytest

from chairlift import wire
from chairlift.v1 import inference_pb2 as api
from gateway.limits import MAX_REQUEST_BYTES

PATH = "/v1/completions"
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def post(rig, **body):
    return asyncio.ensure_future(rig.http.post(PATH, json=body))


async def read_chunks(response):
    *chunks, done, rest = (await response.text()).split("\n\n")
    assert (response.content_type, done, rest) == ("text/event-stream", "data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


async def test_a_whole_completion(rig):
    call = post(rig, prompt="hi", n=2, stop="!", top_k=5, seed=0, logit_bias={"3": 1})
    submit = await rig.scheduler.answer(rig.ids("é\n!no"))
    body = await (await call).json()
    assert (submit.max_tokens, submit.sampling.top_k, submit.sampling.seed) == (16, 5, 0)
    assert submit.sampling.logit_bias == {3: 1}
    assert (body["object"], body["model"], body["id"][:5]) == ("text_completion", "tiny", "cmpl-")
    assert body["choices"] == [
        {"index": i, "text": "é\n", "finish_reason": "stop", "logprobs": None} for i in range(2)
    ]
    assert body["usage"] == {"prompt_tokens": 2, "completion_tokens": 8, "total_tokens": 10}


@pytest.mark.parametrize("include_usage", [False, True])
async def test_a_streamed_completion(rig, include_usage):
    options = {"include_usage": include_usage}
    call = post(rig, prompt=[1, 2], ignore_eos=True, stream=True, stream_options=options)
    submit = await rig.scheduler.answer(rig.ids("日本\n\n"))
    assert (wire.unpack(submit.prompt).tolist(), submit.stop_token_ids) == ([1, 2], [])
    chunks = await read_chunks(await call)
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == "日本\n\n"
    assert [choice["finish_reason"] for choice in choices] == [None] * len(chunks[1:]) + ["length"]


async def test_idle_values_and_a_bom_are_accepted(rig):
    body = {"prompt": "a", "max_tokens": None, "echo": False, "best_of": 1, "logprobs": None}
    call = asyncio.ensure_future(rig.http.post(PATH, data=json.dumps(body).encode("utf-8-sig")))
    assert (await rig.scheduler.answer([1])).max_tokens == 511
    assert (await call).status == 200


async def test_unsupported_fields_are_refused_by_name(rig):
    fields = {"echo": True, "best_of": 2, "logprobs": 0, "suffix": "x", "guided_json": {}}
    for name, value in (fields | {"min_tokens": 1, "prompt": ["a", "b"]}).items():
        response = await post(rig, **{"prompt": "a", name: value})
        assert response.status == 400
        assert name in (await response.json())["error"]["message"]


async def test_every_failure_has_openais_shape(rig):
    for method, path, data, status in [
        ("POST", PATH, b"", 400),
        ("POST", PATH, b"[]", 400),
        ("POST", PATH, b'{"prompt": "a", "temperature": NaN}', 400),
        ("POST", PATH, b'{"prompt": "a", "temperature": 1e999}', 400),
        ("POST", PATH, b'{"prompt": "\\ud800"}', 400),
        ("POST", PATH, b'{"prompt": "\xff"}', 400),
        ("POST", PATH, b'{"stream_options": {"x": ' + b"[" * 100_000, 400),
        ("POST", PATH, b'{"prompt": "", "stream": true}', 400),
        ("POST", PATH, b'{"prompt": "a", "model": "other"}', 404),
        ("POST", PATH, b'{"prompt": "a", "timeout_ms": 1}', 504),
        ("POST", PATH, b" " * (MAX_REQUEST_BYTES + 1), 413),
        ("GET", PATH, b"", 405),
        ("GET", "/nowhere", b"", 404),
    ]:
        response = await rig.http.request(method, path, data=io.BytesIO(data))
        assert response.status == status, data[:60]
        assert set((await response.json())["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_429(rig, stream):
    call = post(rig, prompt="a", stream=stream)
    await rig.scheduler.answer([], api.Error(code=8, message="full"))
    response = await call
    assert (response.status, (await response.json())["error"]["message"]) == (429, "full")


async def test_a_failure_in_mid_stream_is_an_error_chunk(rig):
    call = post(rig, prompt="a", **STREAM)
    rig.scheduler.emit(await rig.scheduler.next_sequence(), rig.ids("x"))
    response = await call
    rig.scheduler.offer()
    first, last = await read_chunks(response)
    assert (first["choices"][0]["text"], last["error"]["code"]) == ("x", "unavailable")


@pytest.mark.parametrize("state", ["queued", "streaming", "not streaming"])
async def test_a_disconnect_cancels_the_work(rig, state):
    call = post(rig, prompt="a", stream=state != "not streaming")
    sequence_id = await rig.scheduler.next_sequence()
    if state == "streaming":
        rig.scheduler.emit(sequence_id, [1])
        (await call).close()
    call.cancel()
    assert await rig.scheduler.next("cancel") == sequence_id
