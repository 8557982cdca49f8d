from tests.support.server import free_ports, run_chairlift
from tests.support.streams import Stream, greedy


def test_top_prints_one_frame_into_a_pipe(server):
    with Stream(server.stub) as stream:
        stream.start("a", greedy(5, text="a"))
        stream.wait_for_end("a")
    done = run_chairlift("top", "--address", server.address)
    assert done.returncode == 0
    assert "0/32" in done.stdout and "ms, p95" in done.stdout


def test_top_names_an_absent_server():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    done = run_chairlift("top", "--address", address)
    assert done.returncode == 1 and address in done.stderr
