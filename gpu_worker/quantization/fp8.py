"""Linear layers in float8: weights scaled by output channel, and activations by token."""

import torch
from torch import Tensor

from chairlift.errors import StartupError
from gpu_worker.kernels.reference import Kernels, Linear, MakeLinear, quantize_rows

FLAG = "--quantization fp8"
SIZE_MULTIPLE = 16


def has_fp8_linears(arch: int) -> bool:
    """`arch` is 90 for sm_90, and 0 off a GPU."""
    return arch == 0 or arch > 89 or (arch == 89 and torch.__version__ >= "2.12")


def fp8_linears(kernels: Kernels) -> MakeLinear:
    """Keeps to what `torch._scaled_mm` takes on a GPU, even on a CPU."""
    kernels.require_float8(FLAG)
    if kernels.device.type == "cuda" and not has_fp8_linears(kernels.arch):
        raise StartupError(
            f"{FLAG} needs torch 2.12 or later on sm_89. In {torch.__version__} the matmul clears "
            "its workspace on the wrong stream, which can hang the GPU."
        )
    # With a scale for each row, torch's kernels for sm_89 and sm_100 refuse float32, and write
    # bfloat16 into a float16 output that has no bias.
    if kernels.dtype != torch.bfloat16:
        name = str(kernels.dtype).removeprefix("torch.")
        raise StartupError(f"{FLAG} computes in bfloat16, not {name}. Add --dtype bfloat16.")

    def make_linear(weight: Tensor, bias: Tensor | None) -> Linear:
        outputs, inputs = weight.shape
        if outputs % SIZE_MULTIPLE or inputs % SIZE_MULTIPLE:
            raise StartupError(
                f"{FLAG} needs weights whose sides are multiples of {SIZE_MULTIPLE}, and this "
                f"model has one of {outputs} x {inputs}. Leave the flag out."
            )
        rows, scales = quantize_rows(weight.to(kernels.device).contiguous())
        return scaled_linear(kernels, rows, scales, bias)

    return make_linear


def scaled_linear(kernels: Kernels, rows: Tensor, scales: Tensor, bias: Tensor | None) -> Linear:
    """From a weight that is already float8, and the float32 scale of each of its rows."""
    # On a GPU, the second matrix must be column-major, and the bias of the output's type.
    columns, column_scales = rows.t(), scales.view(1, len(rows))
    bias = None if bias is None else bias.to(kernels.device, kernels.dtype, copy=True)

    def linear(x: Tensor) -> Tensor:
        tokens, token_scales = kernels.quantize(x)
        if x.is_cpu:  # where torch 2.11 takes only one scale for a whole matrix
            product = tokens.float() @ columns.float() * token_scales * column_scales
            return (product if bias is None else product + bias).to(x.dtype)
        return torch._scaled_mm(
            tokens,
            columns,
            token_scales,
            column_scales,
            bias,
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )

    return linear
