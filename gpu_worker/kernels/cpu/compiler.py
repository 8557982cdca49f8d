"""How the CPU kernels are compiled, cached and spread over threads."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy.typing as npt
import torch

from gpu_worker.host import cache_folder
from gpu_worker.kernels import reference_sampling

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Numba notices a change in a kernel's own file, and not in the files that it calls.
_sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(reference_sampling.__file__)]
_digest = hashlib.sha256(b"".join(path.read_bytes() for path in _sources))
_cache = cache_folder(f"numba/{_digest.hexdigest()[:16]}")
numba.config.CACHE_DIR = str(_cache or "")
# With OpenMP, these kernels and torch share one set of threads.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

HAS_AVX512 = bool(llvmlite.binding.get_host_cpu_features().get("avx512f"))
# Sums may be regrouped so that they vectorize. NaN and infinity keep their meaning.
_REGROUP = {"reassoc", "contract", "nsz"}

prange = cast(Callable[[int], range], numba.prange)


def kernel(function: Function) -> Function:
    """A function that Python calls, whose `prange` loop runs on every thread."""
    only_prange = dict.fromkeys(
        ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"),
        False,
    )
    options = {"fastmath": _REGROUP, "error_model": "numpy", "nogil": True, "cache": bool(_cache)}
    return cast(Function, numba.njit(parallel=only_prange, **options)(function))


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, numba.njit(fastmath=_REGROUP, **options)(function))


def use_threads(count: int) -> int:
    count = min(count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(count)
    torch.set_num_threads(count)
    return count


def as_array(tensor: torch.Tensor) -> Array:
    """A view for Numba, which has no 16-bit floats: bfloat16 is uint16, and float16 is int16."""
    bits = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
    return tensor.view(bits.get(tensor.dtype, tensor.dtype)).numpy()
