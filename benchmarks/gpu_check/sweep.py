"""Times attention under other tilings, to find better entries for `kernels/gpu/tilings.py`."""

import itertools
from unittest import mock

from triton.runtime.errors import OutOfResources

from benchmarks.gpu_check.attention import DECODE, MIXED, PREFILL, Case
from benchmarks.gpu_check.check import Check
from gpu_worker.kernels.gpu.tilings import Tiling

# The values to try for each field of Tiling. The last needs no new compilation.
GRIDS = {
    "decode": (DECODE, [(16,), (32, 64, 128), (4, 8), (3, 5, 7), (2, 3, 4)]),
    "prefill": (PREFILL, [(64, 128), (64, 128), (4, 8), (3, 5), (1,)]),
    "mixed": (MIXED, [(32, 64), (32, 64), (4,), (3, 5, 7), (2, 3)]),
}


def run(check: Check) -> None:
    for kind, (batch, grid) in GRIDS.items():
        case = Case(check, batch)
        built_in = case.seconds()
        timings = []
        tilings = list(itertools.starmap(Tiling, itertools.product(*grid)))
        for tiling in check.size(tilings, tilings[:2]):
            choice = mock.patch("gpu_worker.kernels.gpu.kernels.choose_tiling", return_value=tiling)
            with check.attempt(), choice:
                try:
                    timings.append((case.seconds(), tiling))
                except OutOfResources as error:
                    print(f"{kind} {tiling}: {error}")
                    continue
                print(f"{kind} {tiling}: {timings[-1][0] * 1e6:.1f} us")
                seconds, best = min(timings)
                result = f"{best}, {seconds * 1e6:.1f} us against {built_in * 1e6:.1f} built in"
                check.record(f"Best {kind} tiling", result)
