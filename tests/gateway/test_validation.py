import math

import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError
from structlog.testing import capture_logs

from chairlift import wire
from chairlift.errors import StartupError
from chairlift.v1 import inference_pb2 as api
from tests.support.models import TINY_EOS_ID

BAD_SAMPLING = {
    "temperature": [-0.1, 1e39, math.nan, math.inf],
    "top_k": [-2],
    "top_p": [-0.1, 1.1, math.nan],
    "min_p": [-0.1, 1.1, math.nan],
    "repetition_penalty": [0, 1e-46, 1e39, math.nan],
    "presence_penalty": [2.1, -math.inf],
    "frequency_penalty": [-2.1, math.nan],
    "logit_bias": [{300: 1}, {-1: 1}, {1: 101}, {1: math.nan}, dict.fromkeys(range(1025), 1)],
    "logprobs": [-1, 21],
}
BAD_FIELDS = {
    "max_tokens": [0, -1, 512],
    "n": [0, 129],
    "timeout_ms": [0, 2**62],
    "stop": [[""], ["x" * 1025], ["x"] * 65],
    "stop_token_ids": [[300], [-1], [1] * 1025],
}


async def refusal(rig, **fields):
    with pytest.raises(AioRpcError) as caught:
        await rig.stub.Complete(api.Start(**fields), timeout=30)
    return caught.value


async def test_bad_requests_are_named_and_disturb_nobody(rig):
    cases = [
        *((k, {"text": "a", "sampling": {k: v}}) for k, vs in BAD_SAMPLING.items() for v in vs),
        *((k, {"text": "a", k: v}) for k, vs in BAD_FIELDS.items() for v in vs),
        ("empty", {}),
        ("only one of", {"text": "a", "token_ids": [1]}),
        ("vocabulary", {"token_ids": [1, 300]}),
        ("vocabulary", {"token_ids": [-1]}),
        ("context of 512", {"token_ids": [1] * 512}),
        ("context of 512", {"text": "a" * 4_000_000}),
        ("context of 512", {"messages": [{"role": "user", "content": "a" * 5000}]}),
        ("at most 16384", {"messages": [{}] * 16385}),
    ]
    stream = rig.stream()
    await stream.start("bystander", text="a")
    bystander = await rig.scheduler.next_sequence()
    for number, (cause, fields) in enumerate(cases):
        await stream.start(str(number), **fields)
        error = (await stream.until_end(str(number))).error
        assert (error.code, cause in error.message) == (3, True), (cause, error)
    await stream.start("i" * 129, text="a")
    await stream.call.write(api.GenerateRequest(id="no action"))
    rig.scheduler.emit(bystander, rig.ids("fine"), api.FINISH_REASON_LENGTH)
    await stream.drain()
    assert stream.text("bystander") == "fine"
    assert [stream.events[id][0].error.code for id in ("i" * 129, "no action")] == [3, 3]
    assert rig.scheduler.commands["submit"].empty()


async def test_http_has_the_same_validation(rig):
    cases = [
        (name, value)
        for name, values in (BAD_SAMPLING | BAD_FIELDS).items()
        for value in values
        if name != "logprobs" and "nan" not in str(value) and "inf" not in str(value)
    ]
    oversized = [(name, 10**30) for name in ("seed", "top_k", "max_tokens", "n", "temperature")]
    for name, value in [*cases, *oversized, ("prompt", [10**30]), ("prompt", "")]:
        response = await rig.http.post("/v1/completions", json={"prompt": "a", name: value})
        message = (await response.json())["error"]["message"]
        assert (response.status, name in message) == (400, True), (name, message)


async def test_an_unknown_model_is_not_found(rig):
    error = await refusal(rig, model="x" * 100_000, text="a")
    assert error.code() == StatusCode.NOT_FOUND
    assert "tiny" in error.details()


async def test_what_is_unset_is_off_with_a_fresh_seed(rig):
    _, first = await rig.complete([1], text="ab")
    _, second = await rig.complete([1], text="ab")
    assert wire.unpack(first.prompt).tolist() == rig.ids("ab")
    assert (first.model, first.max_tokens, first.stop_token_ids) == ("tiny", 510, [TINY_EOS_ID])
    assert first.sampling.seed != second.sampling.seed
    first.sampling.seed = 0
    assert first.sampling == type(first.sampling)(temperature=1, top_p=1, repetition_penalty=1)


async def test_values_at_the_edges_are_kept(rig):
    for name, given, sent in [
        ("seed", 0, 0),
        ("seed", -(2**63), -(2**63)),
        ("top_k", -1, 0),
        ("top_k", 301, 0),
        ("top_k", 299, 299),
        ("top_p", 0, 0),
        ("temperature", 1e-300, 0),
        ("logit_bias", {299: -100}, {299: -100}),
    ]:
        _, submit = await rig.complete([1], token_ids=[299] * 511, sampling={name: given})
        assert (getattr(submit.sampling, name), submit.max_tokens) == (sent, 1)


async def test_generation_config_gives_defaults_and_no_ceilings(idle_rig):
    rig = idle_rig
    rig.save_json("config.json", eos_token_id=7)
    rig.save_json(
        "generation_config.json",
        eos_token_id=[5, 6, 9999],
        temperature=0.5,
        top_k=20,
        top_p=None,
        max_new_tokens=2,
    )
    with capture_logs() as logs:
        await rig.start()
    [ready] = [line for line in logs if line["event"] == "model ready"]
    assert ready["sampling_defaults"] == {"temperature": 0.5, "top_k": 20}
    _, submit = await rig.complete([1], text="a")
    assert (submit.sampling.temperature, submit.sampling.top_k) == (0.5, 20)
    assert (submit.max_tokens, sorted(submit.stop_token_ids)) == (511, [5, 6, 7, TINY_EOS_ID])
    sampling = {"temperature": 2, "top_k": 0}
    _, submit = await rig.complete(
        [1], text="a", sampling=sampling, ignore_eos=True, stop_token_ids=[9]
    )
    assert (submit.sampling.temperature, submit.sampling.top_k) == (2, 0)
    assert submit.stop_token_ids == [9]


async def test_a_model_that_does_not_sample_defaults_to_greedy(idle_rig):
    idle_rig.save_json("generation_config.json", do_sample=False, temperature=0.5)
    await idle_rig.start()
    _, submit = await idle_rig.complete([1], text="a")
    assert submit.sampling.temperature == 0


async def test_a_bad_default_stops_start_up_and_names_its_file(idle_rig):
    idle_rig.save_json("generation_config.json", top_p=7)
    with pytest.raises(StartupError, match=r"generation_config\.json.*top_p"):
        await idle_rig.start()


async def test_defaults_are_validated_too(idle_rig):
    idle_rig.save_json("generation_config.json", temperature=1e9)
    await idle_rig.start()
    assert "temperature" in (await refusal(idle_rig, text="a")).details()


async def test_a_request_that_can_never_fit_the_pool_is_refused(idle_rig):
    idle_rig.info.num_blocks = 2
    await idle_rig.start()
    error = await refusal(idle_rig, text="ab", max_tokens=31)
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert "pool of 32 tokens" in error.details()
    _, submit = await idle_rig.complete([1], text="ab")
    assert submit.max_tokens == 30
