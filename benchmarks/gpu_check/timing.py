"""How long a piece of work takes on the device."""

import time
from collections.abc import Callable

import torch
import triton.testing

from benchmarks.gpu_check.check import Check
from benchmarks.shapes import LLAMA_8B, TOY
from gpu_worker.kernels.reference import Kernels
from gpu_worker.models.config import ModelConfig, parse_config

DTYPE = torch.bfloat16
BLOCK_SIZE = 16


def seconds_of(check: Check, work: Callable[[], object]) -> float:
    """On a GPU, the median over replays of a graph of many calls, so launching is not counted."""
    if check.toy:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    torch.cuda.synchronize()  # The timer has its own stream, which would not wait for the inputs.
    return float(triton.testing.do_bench_cudagraph(work, rep=10, return_mode="median")) / 1e3


def random(check: Check, *shape: int) -> torch.Tensor:
    """Zeros would run faster than real data does."""
    return torch.randn(shape, device=check.device, dtype=DTYPE)


def model_config(check: Check) -> ModelConfig:
    return parse_config(check.size(LLAMA_8B, TOY))


def triton_kernels(check: Check, cache_dtype: torch.dtype | None = None) -> Kernels:
    if check.toy:
        from gpu_worker.kernels.gpu.interpreter import use_interpreter

        use_interpreter()
    # Imported here because the interpreter must be chosen before a kernel is defined.
    from gpu_worker.kernels.gpu.kernels import TritonKernels

    return TritonKernels(torch.device(check.device), DTYPE, cache_dtype)
