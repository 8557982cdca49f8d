"""A real `chairlift serve` with random weights and, but for its ports, the default flags."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.load import Lengths, Served, send_load
from benchmarks.shapes import TOY, write_model

TOY_FLAGS = ["--device", "cpu", "--kernels", "triton", "--max-num-seqs", "8"]
IDLE_CORES = 0.2
MOST_SETTLING_SECONDS = 30


@dataclass
class Server:
    config: dict[str, Any]
    address: str
    process: psutil.Process
    launch_seconds: float = 0.0  # To the first token.

    def load(self, lengths: Lengths) -> Served:
        """Also logs each process's share of a core, which shows a bottleneck on the host."""
        before = self._cpu_seconds()
        served = send_load(self.address, self.config["vocab_size"], lengths)
        shares = (
            f"{n} {(s - before[n]) / served.seconds:.0%}" for n, s in self._cpu_seconds().items()
        )
        print(f"{len(lengths)} requests: {served}; CPU: {', '.join(shares)}")
        return served

    def settle(self) -> None:
        """Waits while the worker, with nothing else to do, captures the rest of its graphs."""
        started = time.monotonic()
        while time.monotonic() - started < MOST_SETTLING_SECONDS:
            before = sum(self._cpu_seconds().values())
            time.sleep(0.5)
            if sum(self._cpu_seconds().values()) - before < 0.5 * IDLE_CORES:
                break
        print(f"The server was busy for {time.monotonic() - started:.1f} s more")

    def _cpu_seconds(self) -> dict[str, float]:
        roles = {role.cmdline()[-1]: role for role in self.process.children()}
        return {
            n: sum(p.cpu_times()[:2]) for n, p in (roles | {"client": psutil.Process()}).items()
        }


@contextmanager
def serve(check: Check, config: dict[str, Any], *flags: str) -> Iterator[Server]:
    """Yields once a first token has come. The server's logs go to the stage's."""
    config = check.size(config, TOY)
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        grpc_port, http_port = (str(each.getsockname()[1]) for each in (a, b))
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), config)
        command = [sys.executable, "-m", "chairlift", "serve", folder, "--load-format", "dummy"]
        command += ["--grpc-port", grpc_port, "--http-port", http_port, *flags]
        started = time.perf_counter()
        with subprocess.Popen(
            command + check.size([], TOY_FLAGS), stdout=subprocess.PIPE
        ) as process:
            try:
                assert process.stdout is not None
                # It prints one line, when it is ready.
                assert process.stdout.readline(), "the server did not start; its log is above"
                server = Server(config, f"127.0.0.1:{grpc_port}", psutil.Process(process.pid))
                server.load([(8, 1)])
                server.launch_seconds = time.perf_counter() - started
                yield server
            finally:
                process.terminate()
