"""This processor's name and its peak rates, through torch."""

import timeit
from collections.abc import Callable

import torch

from benchmarks.cpu_table.limits import Rates

SIDE = 2048
READ_BYTES = 2**30  # Far more than a cache holds.
SECONDS_EACH = 1.0
GIGA = 1e9

_CPU = torch.cpu.get_capabilities()
# Emulated bfloat16 is slower than float32.
DTYPE = "bfloat16" if _CPU.get("avx512_bf16") or _CPU.get("bf16") else "float32"


def measure_rates(bandwidth: float | None, floats: float | None, int8: float | None) -> Rates:
    """A rate that is given, in billions a second, is not measured."""
    return Rates(
        GIGA * bandwidth if bandwidth else READ_BYTES / _least(torch.ones(READ_BYTES // 4).sum),
        GIGA * floats if floats else _float_rate(),
        GIGA * int8 if int8 else _int8_rate(),
    )


def describe(rates: Rates) -> str:
    return (
        f"{_CPU['cpu_name']}, {torch.get_num_threads()} threads: "
        f"{rates.bandwidth / GIGA:.1f} GB/s from memory, {rates.floats / GIGA:,.0f} GFLOP/s in "
        f"{DTYPE}, {rates.int8 / GIGA:,.0f} GOP/s in int8"
    )


def _float_rate() -> float:
    x, weight = torch.randn(2, SIDE, SIDE, dtype=getattr(torch, DTYPE))
    onednn = torch.ops.mkldnn
    packed = onednn._reorder_linear_weight(weight)
    return _best_rate(
        lambda: x @ weight.T, lambda: onednn._linear_pointwise(x, packed, None, "none", [], "")
    )


def _int8_rate() -> float:
    x, weight = torch.randint(64, (2, SIDE, SIDE), dtype=torch.int8)
    onednn = torch.ops.onednn
    packed = onednn.qlinear_prepack(weight, x.shape)
    # Each side has a scale and a zero point. There is no bias, and nothing is fused after it.
    sides = (x.byte(), 1.0, 0, packed, torch.ones(SIDE), torch.zeros(SIDE, dtype=torch.long))
    paths = [lambda: onednn.qlinear_pointwise(*sides, None, 1.0, 0, torch.float32, "none", [], "")]
    # Without these instructions it is a plain loop, some fifty times slower.
    if _CPU.get("avx512_vnni"):
        paths.append(lambda: torch._int_mm(x, weight.T))
    return _best_rate(*paths)


def _best_rate(*matmuls: Callable[[], object]) -> float:
    return 2 * SIDE**3 / min(map(_least, matmuls))


def _least(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < SECONDS_EACH:
        times.append(timeit.timeit(work, number=1))
    return min(times)
