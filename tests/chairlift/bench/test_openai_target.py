import pytest

from chairlift.bench.errors import BenchError
from chairlift.bench.load import Driver
from chairlift.bench.openai_target import connect_openai
from chairlift.bench.workload import Request, as_chat


@pytest.mark.parametrize(
    ("form", "path"), [(Request._make, "/v1/completions"), (as_chat, "/v1/chat/completions")]
)
async def test_tokens_are_counted_from_usage_and_timed_by_the_chunks_with_output(mock, form, path):
    async with connect_openai(f"{mock.url}/v1/") as target:
        (outcome,) = (await Driver(target).run([form(Request("four", 6))])).outcomes
    assert (outcome.error, len(outcome.chunks), outcome.output_tokens) == (None, 3, 6)
    assert (outcome.prompt_tokens, outcome.cached_tokens, mock.paths) == (4, 1, [path])
    assert mock.bodies[0].items() >= {"model": "mock", "temperature": 0, "ignore_eos": True}.items()


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("refuse", "HTTP 429: <b>full"),
        ("break", "worker lost"),
        ("garble", "not in OpenAI's format"),
        ("drop", "ClientPayloadError"),
        ("cut", "no finish_reason"),
        ("no usage", "no usage"),
    ],
)
async def test_a_failure_is_named_and_the_run_goes_on(mock, prompt, cause):
    async with connect_openai(mock.url) as target:
        failed, fine = (await Driver(target).run([Request(prompt, 2), Request("a", 2)], 1)).outcomes
    assert cause in failed.error
    assert fine.error is None


async def test_the_key_is_sent_and_one_model_is_needed(mock):
    mock.key, mock.models = "secret", ["a", "b"]
    for key, cause in ("wrong", "HTTP 401: wrong key"), ("secret", "give --model.*a, b"):
        with pytest.raises(BenchError, match=cause):
            async with connect_openai(mock.url, api_key=key):
                pass
