import os
import subprocess

import pytest

from chairlift.v1 import inference_pb2 as api
from tests.support.server import CHAIRLIFT, free_ports, run_chairlift


def test_replies_come_in_the_prompts_order_and_a_failure_spares_the_rest(echo):
    done = run_chairlift("generate", "late", "fail", "three", CHAIRLIFT_ADDRESS=echo.address)
    assert done.stdout == "LATE\n\n\n\nTHREE\n"
    assert done.stderr == "chairlift: prompt 2: it broke\\x07\n"
    assert done.returncode == 1


def test_flags_reach_the_request_and_zero_is_not_unset(echo):
    flags = ["--model=echo", "--system=Be brief", "--max-tokens=7", "--stop=a", "--stop=b"]
    done = run_chairlift("generate", "hi", echo.flag, *flags, "--temperature=0", "--seed=0")
    assert (done.returncode, done.stdout) == (0, "HI\n")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "hi"}]
    sampling = api.Sampling(temperature=0, seed=0)
    assert echo.starts == [
        api.Start(model="echo", messages=messages, max_tokens=7, stop=["a", "b"], sampling=sampling)
    ]


def test_the_template_is_left_out_when_asked_or_missing(echo):
    run_chairlift("generate", "asked", "--raw", echo.flag)
    echo.has_chat_template = False
    run_chairlift("generate", "missing", echo.flag)
    assert [start.text for start in echo.starts] == ["asked", "missing"]
    assert "echo has none" in run_chairlift("generate", "x", "--system=s", echo.flag).stderr


def test_standard_input_from_any_editor_is_the_same_prompt(echo):
    run_chairlift("generate", "-", "--raw", echo.flag, input="\ufeff \né\r\nb\rc\r\n\t".encode())
    assert echo.starts[0].text == "é\nb\nc"
    assert "not UTF-8" in run_chairlift("generate", "-", echo.flag, input=b"\xff").stderr


def test_model_text_cannot_drive_a_terminal(echo):
    done = run_chairlift("generate", "\x1b[2J\x9b\r\x08é\t\n", echo.flag)
    assert done.stdout == "\\x1b[2J\\x9b\\x0d\\x08É\t\n\n"


def test_a_closed_pipe_is_quiet(echo):
    reader, writer = os.pipe()
    os.close(reader)
    command = [CHAIRLIFT, "generate", "hang", echo.flag]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("command", [["chat"], ["generate", "hi"]])
def test_a_missing_server_is_one_line(command):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    done = run_chairlift(*command, "--address", address)
    (line,) = done.stderr.splitlines()
    assert f"no Chairlift server answers gRPC at {address}" in line
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("models", "message"), [([], "still loading"), (["a", "b"], "must be one of a, b")]
)
def test_a_missing_model_is_explained(echo, models, message):
    echo.models = models
    assert message in run_chairlift("generate", "hi", "--model=c", echo.flag).stderr
