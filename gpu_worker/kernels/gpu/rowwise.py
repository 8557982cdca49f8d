"""Operations on one token at a time, each reading its input once."""

import triton
import triton.language as tl

from gpu_worker.kernels import reference

SCALE_PER_UNIT = tl.constexpr(1 / reference.FLOAT8_MAX)
MIN_SCALE = tl.constexpr(reference.MIN_SCALE)


@triton.jit
def add_norm(
    addend: tl.tensor,  # [tokens, WIDTH] or None
    residual: tl.tensor,  # [tokens, WIDTH] updated
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, PADDED_WIDTH)
    in_row = columns < WIDTH
    total = tl.load(residual + start + columns, in_row, other=0.0).to(tl.float32)
    gains = tl.load(weight + columns, in_row, other=0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + start + columns, in_row, other=0.0).to(tl.float32)
        # The norm is of the sum as it is stored.
        rounded = total.to(residual.dtype.element_ty)
        tl.store(residual + start + columns, rounded, in_row)
        total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gains
    tl.store(out + start + columns, normed.to(out.dtype.element_ty), in_row)


@triton.jit
def gate(
    gate_up: tl.tensor,  # [tokens, 2, WIDTH]
    out: tl.tensor,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row = columns < WIDTH
    gates = tl.load(gate_up + 2 * start + columns, in_row, other=0.0).to(tl.float32)
    ups = tl.load(gate_up + 2 * start + WIDTH + columns, in_row, other=0.0).to(tl.float32)
    gated = gates / (1 + tl.exp(-gates)) * ups
    tl.store(out + start + columns, gated.to(out.dtype.element_ty), in_row)


@triton.jit
def quantize(
    source: tl.tensor,  # [tokens, WIDTH]
    out: tl.tensor,  # [tokens, WIDTH] float8
    scales: tl.tensor,  # [tokens] written
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    values = tl.load(source + token * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) * SCALE_PER_UNIT, MIN_SCALE)
    tl.store(scales + token, scale)
    # Plain division is approximate on a GPU, and would round some values the other way.
    scaled = values * tl.div_rn(1.0, scale)
    tl.store(out + token * WIDTH + columns, scaled.to(out.dtype.element_ty), columns < WIDTH)
