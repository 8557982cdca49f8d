"""`chairlift batch` against real processes."""

from tests.support.batch_jobs import kill_after, read_records, request_line
from tests.support.server import ROOT, run_chairlift


def test_the_example_runs_and_a_refused_line_spares_it(server, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    refused = [request_line("model", model="other"), request_line("hot", temperature=-1)]
    source.write_bytes((ROOT / "examples/batch.jsonl").read_bytes() + "\n".join(refused).encode())
    done = run_chairlift("batch", source, output, f"--url=http://127.0.0.1:{server.http_port}")
    failure, summary = done.stderr.splitlines()
    assert (done.returncode, summary) == (3, "3 succeeded, 2 failed")
    assert "line 4" in failure
    assert "other" in failure
    responses = {record["custom_id"]: record["response"] for record in read_records(output)}
    assert responses["sky"]["body"]["object"] == "chat.completion"
    assert responses["story"]["body"]["object"] == "text_completion"
    assert (responses["model"]["status_code"], responses["hot"]["status_code"]) == (404, 400)


def test_a_job_wider_than_the_server_survives_three_kills(server, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    ids = [f"id-{number:03}" for number in range(800)]
    source.write_text("\n".join(request_line(id_, max_tokens=8, ignore_eos=True) for id_ in ids))
    flags = [f"--url=http://127.0.0.1:{server.http_port}"]
    flags += [f"--concurrency={server.limits['--max-concurrent-requests'] + 10}"]
    for count in (50, 100, 150):
        kill_after(count, source, output, *flags)
    assert run_chairlift("batch", source, output, *flags).returncode == 0
    assert sorted(record["custom_id"] for record in read_records(output)) == ids
