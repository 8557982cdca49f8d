"""Linear layers whose weights stay two to a byte."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from chairlift.errors import StartupError
from gpu_worker.kernels.reference import Kernels, Linear
from gpu_worker.quantization.layouts import Quantized

# What torch's matmuls take: groups of a power of two in this range, and whole tiles of outputs.
MIN_GROUP, MAX_GROUP = 32, 256
OUTPUT_MULTIPLE = 16
FIRST_ARCH = 80
# How many weights are widened at once: on a CPU, few enough to stay in its cache.
CPU_SLICE, GPU_SLICE = 1 << 19, 1 << 25
# Rounding to bfloat16 gives about 0.005, and a wrong layout about 1.
TOLERANCE = 0.03


def int4_linear(kernels: Kernels, matrix: Quantized) -> Linear:
    """Takes and gives `activation_dtype`, and adds no bias."""
    order, padding = matrix.order, -matrix.values.shape[1] % matrix.group_size
    matrix = matrix._replace(values=F.pad(matrix.values, (0, padding)))
    product = _widening_product(matrix, kernels.activation_dtype)
    # Only bfloat16 has a kernel on a GPU, or a vectorized one on a CPU.
    if (
        kernels.dtype == torch.bfloat16
        and not 0 < kernels.arch < FIRST_ARCH
        and matrix.group_size % MIN_GROUP == 0
        and len(matrix.values) % OUTPUT_MULTIPLE == 0
    ):
        plain, product = product, _torch_product(matrix)
        _compare(product, plain, matrix, kernels)

    def linear(x: Tensor) -> Tensor:
        x = x if order is None else x.index_select(1, order)
        return product(F.pad(x, (0, padding)) if padding else x)

    return linear


def _widening_product(matrix: Quantized, dtype: torch.dtype) -> Linear:
    first, second = matrix.values.chunk(2, dim=1)
    tables = first | second << 4, matrix.zeros[..., None], matrix.scales[..., None].to(dtype)
    rows = max(1, (CPU_SLICE if first.is_cpu else GPU_SLICE) // matrix.values.shape[1])
    # Copies, since a view could keep a whole checkpoint file mapped.
    slices = list(zip(*(table.clone().split(rows) for table in tables), strict=True))

    def widen(pairs: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        values = torch.cat([pairs & 15, pairs >> 4], dim=1).to(dtype)
        return values.view(*scales.shape[:2], -1).sub_(zeros).mul_(scales).flatten(1)

    return lambda x: torch.cat([F.linear(x, widen(*part)) for part in slices], dim=1)


def _torch_product(matrix: Quantized) -> Linear:
    values, group = matrix.values, math.gcd(matrix.group_size, MAX_GROUP)
    # torch computes `(value - 8) * scale + offset`, from a table of [groups, outputs, 2].
    table = torch.stack([matrix.scales, (8 - matrix.zeros.float()) * matrix.scales], dim=-1)
    table = table.repeat_interleave(matrix.group_size // group, dim=1)
    table = table.transpose(0, 1).bfloat16().contiguous()
    if values.is_cpu:
        matmul = torch._weight_int4pack_mm_for_cpu
        packed = torch._convert_weight_to_int4pack_for_cpu(values.int(), 2)
    else:
        matmul = torch._weight_int4pack_mm
        tiles_a_load = math.gcd(values.shape[1], 128) // 16
        pairs = values[:, ::2] << 4 | values[:, 1::2]
        packed = torch._convert_weight_to_int4pack(pairs.contiguous(), tiles_a_load)
    num_outputs = len(values)

    def product(x: Tensor) -> Tensor:
        if not len(x):  # A GPU refuses a launch with no rows.
            return x.new_empty(0, num_outputs)
        return matmul(x.bfloat16().contiguous(), packed, group, table).to(x.dtype)

    return product


def _compare(product: Linear, plain: Linear, matrix: Quantized, kernels: Kernels) -> None:
    """torch's packings are private and differ by device, so each layer proves its own."""
    outputs, inputs = matrix.values.shape
    x = torch.randn(19, inputs, generator=torch.Generator().manual_seed(0))
    x = x.to(kernels.device, kernels.activation_dtype)
    actual, expected = product(x).float(), plain(x).float()
    if not x.is_meta and not (actual - expected).norm() <= TOLERANCE * expected.norm():
        raise StartupError(
            f"torch's int4 matmul is wrong for a layer of {outputs} x {inputs} on this "
            f"{kernels.device.type}, or the layer's scales are not finite, so nothing will be "
            "served. --dtype float16 is slow but avoids that matmul."
        )
