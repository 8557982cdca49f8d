import json
import math
import shutil

import pytest
from grpc import StatusCode

from chairlift.v1 import inference_pb2 as api
from tests.support.server import Server
from tests.support.streams import Stream, greedy

INVALID = StatusCode.INVALID_ARGUMENT
# A request's fields, its status, and what its message must name.
BAD_REQUESTS = {
    "unknown model": ({"text": "x", "model": "other"}, StatusCode.NOT_FOUND, ["other", "tiny"]),
    "id too large": ({"token_ids": [1, 300]}, INVALID, ["300"]),
    "id below zero": ({"token_ids": [-1]}, INVALID, ["-1"]),
    "past the context": ({"token_ids": [1] * 9000}, INVALID, ["9000"]),
    "past the pool": ({"token_ids": [1] * 5000}, INVALID, ["5000", "4608"]),
    "empty": ({}, INVALID, ["prompt"]),
    "nan": ({"text": "x", "sampling": {"temperature": math.nan}}, INVALID, ["temperature"]),
}


@pytest.mark.parametrize(("fields", "status", "named"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_names_its_cause_and_disturbs_nobody(server, fields, status, named):
    bystander = greedy(200, text="bystander")
    (undisturbed,) = server.stub.Complete(bystander).choices
    with Stream(server.stub) as stream:
        stream.start("bystander", bystander)
        stream.wait_for_token("bystander")
        stream.start("bad", api.Start(max_tokens=1, **fields))
        error = stream.wait_for_end("bad").error
        stream.wait_for_end("bystander")
    assert error.code == status.value[0]
    assert all(word in error.message for word in named), error.message
    assert undisturbed.token_ids == stream.token_ids["bystander"]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"model": "other", "prompt": "x"}, 404, "other"),
        ({"model": "tiny", "prompt": [300]}, 400, "300"),
        ({"model": "tiny", "prompt": [1] * 5000}, 400, "4608"),
        ({"model": "tiny", "prompt": [1] * 5000, "stream": True}, 400, "4608"),
        ('{"model": "tiny", "prompt": "x", "temperature": NaN}', 400, "JSON"),
    ],
    ids=["unknown model", "id too large", "past the pool", "past the pool, streamed", "nan"],
)
def test_a_bad_http_request_names_its_cause(server, body, status, named):
    actual, text = server.fetch("/v1/completions", body)
    assert actual == status
    assert named in json.loads(text)["error"]["message"]


def failure_of(server):
    """The logs of a server that must refuse to start."""
    with server:
        assert server.process.wait() == 1
        assert server.stdout == ""
        assert "Traceback" not in server.logs
        return server.logs


@pytest.mark.parametrize("taken", [["grpc_port"], ["http_port"], ["grpc_port", "http_port"]])
def test_a_port_in_use_is_named_and_its_owner_is_not_mistaken_for_us(server, tiny, taken):
    ports = {name: getattr(server, name) for name in taken}
    logs = failure_of(Server(tiny.folder, wait=False, **ports))
    assert any(str(port) in logs for port in ports.values())
    assert "the gateway exited" in logs
    assert server.stub.Complete(greedy(2, text="x")).choices[0].finish.completion_tokens == 2


def test_a_missing_shard_is_named(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.oracle.save_pretrained(tmp_path / "m", max_shard_size="200KB")
    shard = max((tmp_path / "m").glob("*.safetensors"))
    shard.unlink()
    logs = failure_of(Server(tmp_path / "m", wait=False))
    assert shard.name in logs
    assert "the worker exited" in logs


def test_a_missing_model_is_named(tmp_path):
    logs = failure_of(Server(tmp_path / "absent", wait=False))
    assert f"{tmp_path / 'absent'} is not a folder" in logs
