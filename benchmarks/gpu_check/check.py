"""A stage's own process, and how it hands back what it measures."""

import faulthandler
import json
import math
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

FIGURES_FILE = "figures.jsonl"
BANDWIDTH = "Copy bandwidth"
MATMUL_RATE = "bf16 matmul rate"
TERA = 1e12

Size = TypeVar("Size")


class Stage(NamedTuple):
    name: str
    function: str  # "module:name", called with a Check
    seconds: float


class Figure(NamedTuple):
    name: str
    value: float | str  # Text is a fact, which goes above the table.
    unit: str = ""
    limit: float | None = None  # The best that this device's measured rates allow.
    baseline: str = ""


def read_figures(out: Path) -> dict[str, Figure]:
    figures = (Figure(**json.loads(line)) for line in (out / FIGURES_FILE).read_text().splitlines())
    return {figure.name: figure for figure in figures}


class Check:
    def __init__(self, out: Path, toy: bool, deadline: float) -> None:
        self.toy = toy
        self.deadline = deadline  # When the stage is killed, by `time.monotonic`.
        self.device = "cpu" if toy else "cuda"
        self.has_failed = False
        self._out = out
        rates = {name: figure.value for name, figure in read_figures(out).items()}
        # Where these could not be measured, every limit comes out as NaN, and is left blank.
        self.bytes_per_second = float(rates.get(BANDWIDTH, math.nan)) * TERA
        self.flops_per_second = float(rates.get(MATMUL_RATE, math.nan)) * TERA

    @property
    def has_fp8(self) -> bool:
        # Imported here, so that the process that runs the stages needs no torch.
        import torch

        from gpu_worker.kernels.reference import Kernels
        from gpu_worker.quantization.fp8 import has_fp8_linears

        if has_fp8_linears(Kernels(torch.device(self.device), torch.bfloat16).arch):
            return True
        self.record("fp8", "not supported by this GPU and torch")
        return False

    def size(self, full: Size, toy: Size) -> Size:
        return toy if self.toy else full

    def record(
        self,
        name: str,
        value: float | str,
        unit: str = "",
        limit: float = math.nan,
        baseline: str = "",
    ) -> None:
        """Written at once, so that it outlives a crash or a hang."""
        figure = Figure(name, value, unit, None if math.isnan(limit) else limit, baseline)
        line = json.dumps(figure._asdict())
        print(line)
        with (self._out / FIGURES_FILE).open("a") as file:
            file.write(line + "\n")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An error in here fails the stage, and lets its other measurements go on."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.has_failed = True


def main(function: str, seconds: str, out: str, size: str) -> int:
    faulthandler.enable()
    # Shortly before a stage is killed, its log says where it hangs.
    faulthandler.dump_traceback_later(0.95 * float(seconds))
    check = Check(Path(out), size == "toy", time.monotonic() + float(seconds))
    pkgutil.resolve_name(function)(check)
    return check.has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
