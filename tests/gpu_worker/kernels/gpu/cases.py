"""What the kernel tests run on: a GPU if there is one, and the interpreter otherwise."""

from dataclasses import dataclass

import pytest
import torch

from gpu_worker.kernels import cases
from gpu_worker.kernels.reference import Kernels
from gpu_worker.quantization.fp8 import has_fp8_linears

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CAN_CACHE_FLOAT8 = DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
needs_fp8_linears = pytest.mark.skipif(
    not has_fp8_linears(Kernels(DEVICE, torch.float32).arch), reason="this GPU has no fp8 linears"
)


@dataclass
class Case(cases.Case):
    device: torch.device = DEVICE


def assert_close(actual, expected, dtype):
    """Allows for a rounding or two to `dtype`."""
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)
