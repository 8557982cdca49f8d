"""Compiles real launches for a GPU that is not there, and reads the machine code.

This leans on Triton's private driver interface, as of releases 3.6 to 3.9.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget


class Chip(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one program may have


CHIPS = {
    80: Chip(108, 166_912),  # A100
    89: Chip(142, 101_376),  # L40S
    90: Chip(132, 232_448),  # H100
    100: Chip(148, 232_448),  # B200
}


@dataclass(frozen=True)
class Binary:
    """One compiled variant of a kernel."""

    name: str
    cubin: bytes
    shared_bytes: int

    @property
    def registers(self) -> int:
        """For each thread."""
        return self._resources["REG"]

    @property
    def spilled_bytes(self) -> int:
        """For each thread. Triton has no other use for the stack."""
        return self._resources["STACK"]

    @cached_property
    def sass(self) -> str:
        return self._dump("-sass")

    @cached_property
    def _resources(self) -> dict[str, int]:
        pairs = re.findall(r"\b([A-Z]+):(\d+)", self._dump("-res-usage"))
        return {name: int(amount) for name, amount in pairs}

    def _dump(self, option: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.check_output(command, text=True)


class StandInDriver:
    """Answers Triton as a GPU's driver would, keeps what is compiled, and runs nothing."""

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.binaries: list[Binary] = []
        self.launched: set[str] = set()  # the hash of each variant
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        # Triton keeps its compiled kernels by device, so each architecture poses as another one.
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        chip = CHIPS[self.arch]
        return {"max_shared_mem": chip.shared_bytes, "multiprocessor_count": chip.multiprocessors}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[int, ...]:
        self.binaries.append(Binary(name, cubin, shared))
        module, function, registers, spills, max_threads = 1, 1, 0, 0, 1024
        return module, function, registers, spills, max_threads

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: object, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: self.launched.add(metadata.hash)


_drivers = {arch: StandInDriver(arch) for arch in CHIPS}


def use_stand_in(arch: int) -> list[Binary]:
    """Makes launches, on CPU or meta tensors, compile for `arch` and do nothing else.

    Returns a list that grows by each variant compiled for `arch`. Call this before making
    `TritonKernels`, in a process that does not use the interpreter.
    """
    triton.runtime.driver.set_active(_drivers[arch])
    return _drivers[arch].binaries
