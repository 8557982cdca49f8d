"""The operations between matmuls, each one pass over its tokens."""

import numpy as np

from gpu_worker.kernels.cpu.compiler import Array, helper, kernel, prange
from gpu_worker.kernels.cpu.scalars import exp, narrow


@helper
def _normalize(x: Array, weight: Array, eps: float, out: Array) -> None:
    squares = np.float32(0)
    for index in range(len(x)):
        squares += x[index] * x[index]
    scale = np.float32(1 / np.sqrt(squares / len(x) + eps))
    for index in range(len(x)):
        out[index] = x[index] * scale * weight[index]


@kernel
def add_norm(x: Array, residual: Array, weight: Array, eps: float, out: Array) -> None:
    """An `x` with no rows adds nothing."""
    for token in prange(len(residual)):
        if len(x):
            for index in range(x.shape[1]):
                residual[token, index] += x[token, index]
        _normalize(residual[token], weight, eps, out[token])


@kernel
def gate(gate_up: Array, out: Array) -> None:
    width = out.shape[1]
    for token in prange(len(out)):
        gates, ups = gate_up[token, :width], gate_up[token, width:]
        for index in range(width):
            out[token, index] = gates[index] * ups[index] / (np.float32(1) + exp(-gates[index]))


@helper
def _rotate(x: Array, norm: Array, eps: float, cos_sin: Array, out: Array) -> None:
    """An empty `norm` is none. Overwrites `x`."""
    if len(norm):
        _normalize(x, norm, eps, x)
    half = len(x) // 2
    seconds, sines, out_seconds = x[half:], cos_sin[half:], out[half:]
    for index in range(half):
        first, second, cos, sin = x[index], seconds[index], cos_sin[index], sines[index]
        out[index] = first * cos - second * sin
        out_seconds[index] = second * cos + first * sin


@kernel
def rotate_and_store(
    qkv: Array,
    cos_sin: Array,
    query_norm: Array,
    key_norm: Array,
    eps: float,
    positions: Array,
    slots: Array,
    keys: Array,
    values: Array,
    queries: Array,
) -> None:
    _, num_heads, head_dim = queries.shape
    _, kv_heads, block_size, _ = values.shape
    for token in prange(len(qkv)):
        heads = qkv[token].reshape(-1, head_dim)
        angles = cos_sin[positions[token]]
        for head in range(num_heads):
            _rotate(heads[head], query_norm, eps, angles, queries[token, head])
        if slots[token] >= 0:
            block, offset = divmod(slots[token], block_size)
            for head in range(kv_heads):
                key, value = heads[num_heads + head], heads[num_heads + kv_heads + head]
                _rotate(key, key_norm, eps, angles, key)
                for d in range(head_dim):
                    keys[block, head, d, offset] = narrow(key[d], keys)
                for d in range(head_dim):
                    values[block, head, offset, d] = narrow(value[d], values)
