"""How the CPU kernels are compiled and cached."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy.typing as npt

from gpu_worker.host import cache_folder
from gpu_worker.kernels import inputs, reference_sampling

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Numba notices a change in a kernel's own file, and not in the files that it calls.
_sources: list[str | Path] = [
    *sorted(Path(__file__).parent.glob("*.py")),
    inputs.__file__,
    reference_sampling.__file__,
]
_digest = hashlib.sha256(b"".join(Path(path).read_bytes() for path in _sources))
_cache = cache_folder(f"numba/{_digest.hexdigest()[:16]}")
numba.config.CACHE_DIR = str(_cache or "")
# With OpenMP, these kernels and torch share one set of threads.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

_flags = numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

# Sums may be regrouped so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def helper(function: Function) -> Function:
    """A function that only compiled code calls."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**wrappers, **_OPTIONS)(function))


def compile_cached(decorator: Any, function: Any, signature: Any, **options: Any) -> Any:
    """`decorator` is Numba's njit or cfunc. A damaged cache is thrown away."""
    if _cache:
        try:
            return decorator(signature, cache=True, **options, **_OPTIONS)(function)
        except Exception:  # Unpickling can raise anything. A real fault is raised again below.
            shutil.rmtree(_cache, ignore_errors=True)
    return decorator(signature, **options, **_OPTIONS)(function)
