"""The tests that use a GPU where there is one, and need no network."""

import os
import signal
import subprocess
import sys
import threading
import time

from hypothesis import Phase, settings

from benchmarks.gpu_check.check import Check

FOLDER = "tests/gpu_worker"
PATHS = ("kernels/gpu", "quantization", "test_graphs.py")
# These never use a device.
LEFT_OUT = ("kernels/gpu/test_interpreter.py", "kernels/gpu/test_offline.py")
MOST_PROCESSES = 16
# What an interrupted pytest needs to stop its processes and to print the failures so far.
REPORT_SECONDS = 15


def run(check: Check) -> None:
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--durations=10", "-p", __name__]
    # Most of the time goes to compiling, which takes one core.
    command += ["--numprocesses=logical", f"--maxprocesses={MOST_PROCESSES}", "--dist=worksteal"]
    command += [f"{FOLDER}/{path}" for path in PATHS]
    command += [f"--ignore={FOLDER}/{path}" for path in LEFT_OUT]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    stop_time = check.deadline - REPORT_SECONDS
    check.record("Tests", "did not finish")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as pytest:
        seconds = stop_time - time.monotonic()
        interrupter = threading.Timer(seconds, pytest.send_signal, [signal.SIGINT])
        interrupter.start()
        line = ""
        for line in pytest.stdout or ():
            print(line, end="")
        interrupter.cancel()
    ran_out = ", and then time ran out" if time.monotonic() >= stop_time else ""
    check.record("Tests", line.strip("= \n") + ran_out)
    check.has_failed = pytest.returncode != 0


def pytest_configure() -> None:
    """Shrinking a failure would compile kernels until the time was gone, and report nothing."""
    settings.register_profile("gpu-check", phases=[Phase.explicit, Phase.generate])
    settings.load_profile("gpu-check")
