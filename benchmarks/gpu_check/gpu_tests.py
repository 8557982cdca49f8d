"""The tests that use a GPU where there is one, and need no network.

Each file has a process, so that they compile side by side and a fault spoils no other file.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.check import Check

PATTERNS = ("kernels/gpu/test_*.py", "quantization/test_*.py", "test_graphs.py")
# These never use a device.
LEFT_OUT = ("test_interpreter.py", "test_offline.py")


def run(check: Check) -> None:
    folder = ROOT / "tests" / "gpu_worker"
    files = [f for p in PATTERNS for f in sorted(folder.glob(p)) if f.name not in LEFT_OUT]
    assert files, f"{folder} has no tests"

    def run_file(file: Path) -> None:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", file]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(done.stdout)
        check.record(file.name, done.stdout.strip().rpartition("\n")[2][:200])
        check.has_failed |= done.returncode != 0

    for file in files:
        check.record(file.name, "did not finish")
    # Every process would otherwise start a thread for each core.
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run_file, files))
