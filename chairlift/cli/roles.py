"""How each role's process is started."""

import os
import sys
from typing import NoReturn

ROLE_MODULES = {"gateway": "gateway", "scheduler": "scheduler_service", "worker": "gpu_worker"}


def role_command(role: str) -> list[str]:
    return [sys.executable, "-m", ROLE_MODULES[role]]


def role_environment() -> dict[str, str]:
    # Without this, `python -m` would prefer a gateway.py or a torch/ in the current folder.
    return {**os.environ, "PYTHONSAFEPATH": "1"}


def become_role(role: str, flags: list[str]) -> NoReturn:
    os.execve(sys.executable, [*role_command(role), *flags], role_environment())
