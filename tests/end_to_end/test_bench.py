"""`chairlift bench` counts the same work as the server does, on both protocols."""

import json

import pytest

from tests.support.server import run_chairlift

WORK = ["--requests=6", "--concurrency=3", "--output-tokens=5", "--warm-up=0", "--json=-"]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("form", ["--words", "--chat"])
def test_its_counts_are_the_servers(server, protocol, form):
    url = f"--url=http://127.0.0.1:{server.http_port}"
    before = server.metrics()
    where = url if protocol == "http" else f"--address={server.address}"
    done = run_chairlift("bench", where, form, "--prompt-tokens=uniform:2:9", *WORK)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)["result"]
    sent = server.metrics()["prompt_tokens_total"] - before["prompt_tokens_total"]
    assert (result["completed"], result["output_tokens"], result["prompt_tokens"]) == (6, 30, sent)
    if protocol == "grpc":
        assert 0 < result["batch_occupancy"] <= 3 / server.limits["--max-num-seqs"]
        assert result["worker_busy_share"] > 0


def test_a_refusal_is_a_miss_with_the_servers_message(server):
    flags = ["--requests=1", "--prompt-tokens=9000", f"--address={server.address}", "--json=-"]
    done = run_chairlift("bench", *flags)
    result = json.loads(done.stdout)["result"]
    assert (done.returncode, result["failed"], result["good_share"]) == (1, 1, 0)
    assert "8192" in result["first_error"]
