"""QK norm, rotary embedding and the KV write, in one pass over the QKV projection."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rotate_and_store(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    queries: tl.tensor,  # [tokens, HEADS, DIM] written
    key_pool: tl.tensor,  # [blocks, KV_HEADS, BLOCK_SIZE, DIM] written
    value_pool: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,  # [DIM] or None
    key_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    eps: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """One program a token. Each head is handled as the two halves that the rotation pairs up."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * DIM

    dims = tl.arange(0, PADDED_DIM // 2)[None, :]
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    kv_heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
    in_half = dims < DIM // 2
    is_query = (heads < HEADS) & in_half
    is_kv = (kv_heads < KV_HEADS) & in_half

    # Every load comes before the first store, so that they are all in flight together.
    source = qkv + token * ((HEADS + 2 * KV_HEADS) * DIM) + dims
    query = _load_halves(source + heads * DIM, is_query, DIM)
    key = _load_halves(source + (HEADS + kv_heads) * DIM, is_kv, DIM)
    value = _load_halves(source + (HEADS + KV_HEADS + kv_heads) * DIM, is_kv, DIM)
    cos, sin = _load_halves(angles + dims, in_half, DIM)
    if query_norm is not None:
        query = _normalize(query, _load_halves(query_norm + dims, in_half, DIM), eps, DIM)
    if key_norm is not None:
        key = _normalize(key, _load_halves(key_norm + dims, in_half, DIM), eps, DIM)

    target = queries + token * (HEADS * DIM) + heads * DIM + dims
    _store_halves(target, _rotate(query, cos, sin), is_query, DIM)
    page = slot // BLOCK_SIZE * KV_HEADS + kv_heads
    place = (page * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM + dims
    _store_halves(key_pool + place, _rotate(key, cos, sin), is_kv & (slot >= 0), DIM)
    _store_halves(value_pool + place, value, is_kv & (slot >= 0), DIM)


@triton.jit
def _load_halves(pointers: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    first = tl.load(pointers, mask, other=0.0).to(tl.float32)
    second = tl.load(pointers + DIM // 2, mask, other=0.0).to(tl.float32)
    return first, second


@triton.jit
def _store_halves(
    pointers: tl.tensor, halves: tl.tuple, mask: tl.tensor, DIM: tl.constexpr
) -> None:
    # Triton's cast to float8 saturates.
    tl.store(pointers, halves[0].to(pointers.dtype.element_ty), mask)
    tl.store(pointers + DIM // 2, halves[1].to(pointers.dtype.element_ty), mask)


@triton.jit
def _normalize(halves: tl.tuple, weights: tl.tuple, eps: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    first, second = halves
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + eps)[:, None]
    return first * scale * weights[0], second * scale * weights[1]


@triton.jit
def _rotate(halves: tl.tuple, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    first, second = halves
    return first * cos - second * sin, second * cos + first * sin
