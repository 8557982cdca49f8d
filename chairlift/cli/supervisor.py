"""Child processes that end together, and never outlive this one."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import Self

from chairlift.cli.roles import role_command, role_environment
from chairlift.role import SUPERVISED_VARIABLE

POLL_SECONDS = 0.05
STOP_SECONDS = 5.0


class Supervisor:
    def __init__(self) -> None:
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._num_signals = 0
        # A handler that only counts cannot interrupt a start or a clean-up half-way.
        signal.signal(signal.SIGINT, self._count_signal)
        signal.signal(signal.SIGTERM, self._count_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it on purpose.
            signal.signal(signal.SIGHUP, self._count_signal)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._signal_all(signal.SIGTERM)
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline and self._num_signals < 2:
            if len(self.exits()) == len(self.processes):
                break
            time.sleep(POLL_SECONDS)
        self._signal_all(signal.SIGKILL)
        for process in self.processes.values():
            process.communicate()

    def start(self, role: str, variables: dict[str, str]) -> None:
        self.processes[role] = subprocess.Popen(
            role_command(role),
            env=role_environment() | variables | {SUPERVISED_VARIABLE: "1"},
            # The role exits when this pipe closes, which even a SIGKILL of this process does.
            stdin=subprocess.PIPE,
            # Ctrl-C then reaches only this process, and not a role in the middle of an import.
            start_new_session=True,
        )

    def keep_running(self) -> bool:
        """Waits a moment. False once a stop has been asked for or a role has exited."""
        time.sleep(POLL_SECONDS)
        return not (self._num_signals or self.exits())

    @property
    def asked_to_stop(self) -> bool:
        return self._num_signals > 0

    def exits(self) -> dict[str, int]:
        """The status of each role that has exited: minus the signal's number if one killed it."""
        statuses = {role: process.poll() for role, process in self.processes.items()}
        return {role: status for role, status in statuses.items() if status is not None}

    def _count_signal(self, _number: int, _frame: object) -> None:
        self._num_signals += 1

    def _signal_all(self, number: signal.Signals) -> None:
        for process in self.processes.values():
            if process.poll() is None:
                # The whole group, for the compilers that a role runs. macOS refuses a dying one.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, number)
