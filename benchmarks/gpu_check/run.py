"""Runs each stage in a process of its own, and leaves none of its descendants behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from benchmarks.gpu_check import ROOT, check
from benchmarks.gpu_check.check import FIGURES_FILE, Stage
from benchmarks.gpu_check.report import write_report

LOG_FILE = "log.txt"
PASSED = "passed"
POLL_SECONDS = 0.2
# A killed process gives its GPU memory back only once it has gone.
EXIT_SECONDS = 10
TAIL_BYTES = 1500


def run_stages(stages: Sequence[Stage], out: Path, toy: bool, deadline: float) -> int:
    """Prints the report last, and returns the exit status."""
    out.mkdir(parents=True, exist_ok=True)
    for name in (FIGURES_FILE, LOG_FILE):
        (out / name).write_bytes(b"")
    outcomes = {stage.name: "not run" for stage in stages}
    with (out / LOG_FILE).open("ab", buffering=0) as log, suppress(KeyboardInterrupt):
        for stage in stages:
            write_report(out, outcomes, toy)
            started = time.monotonic()
            if started >= deadline:
                break
            log.write(f"\n==== {stage.name} ====\n".encode())
            log_start = log.tell()
            outcomes[stage.name] = "interrupted"
            outcome = _run(stage, min(stage.seconds, deadline - started), out, toy, log)
            outcomes[stage.name] = f"{outcome} in {time.monotonic() - started:.0f} s"
            print(f"{stage.name}: {outcomes[stage.name]}", flush=True)
            if outcome != PASSED:
                tail = (out / LOG_FILE).read_bytes()[log_start:][-TAIL_BYTES:]
                print(tail.decode(errors="replace"), flush=True)
    print(f"\nWritten to {out}\n\n{write_report(out, outcomes, toy)}", flush=True)
    return 0 if all(outcome.startswith(PASSED) for outcome in outcomes.values()) else 1


def _run(stage: Stage, seconds: float, out: Path, toy: bool, log: BinaryIO) -> str:
    arguments = [stage.function, str(seconds), str(out), "toy" if toy else "full"]
    deadline = time.monotonic() + seconds
    process = psutil.Popen(
        [sys.executable, "-m", check.__name__, *arguments],
        cwd=ROOT,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        process_group=0,
    )
    # A server's roles leave the group, so they are noted while they still have a parent.
    family: set[psutil.Process] = {process}
    try:
        while (status := process.poll()) is None:
            family.update(process.children(recursive=True))
            if time.monotonic() >= deadline:
                return "TIMED OUT"
            time.sleep(POLL_SECONDS)
        return PASSED if status == 0 else "FAILED"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, EXIT_SECONDS)
        process.poll()


def _environment() -> dict[str, str]:
    """Without the caller's own settings, since the figures are for the defaults."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CHAIRLIFT_")}
    return kept | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
