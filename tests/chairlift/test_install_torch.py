"""scripts/install-torch.sh on pretend machines, with a pip that only records what it is asked."""

import subprocess

import pytest

from tests.support.server import ROOT

CPU = "--no-deps torch==2.13.0+cpu"
THROUGH_UV = "-m uv pip install -q --python python --no-deps --torch-backend cpu torch==2.13.0"


@pytest.mark.parametrize(
    ("system", "has_gpu", "pip_succeeds", "build", "asked"),
    [
        ("Linux", False, "true", "", [CPU]),
        ("Linux", False, '[ "$5" != --no-deps ]', "", [CPU, "uv", THROUGH_UV]),
        ("Linux", True, "true", "", ["torch==2.13.0"]),
        ("Linux", True, "true", "cpu", [CPU]),
        ("Linux", False, "true", "cuda", ["torch==2.13.0"]),
        ("Darwin", False, "true", "", ["torch==2.13.0"]),
    ],
)
def test_the_build_suits_the_machine(tmp_path, system, has_gpu, pip_succeeds, build, asked):
    programs = {
        "uname": f"echo {system}",
        "nvidia-smi": f"exit {int(not has_gpu)}",
        "python": f'echo "$*" >>calls; {pip_succeeds}',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": str(tmp_path), "TORCH_BUILD": build}
    command = ["/bin/sh", ROOT / "scripts/install-torch.sh", "python"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert [call.removeprefix("-m pip install -q ") for call in calls] == asked
