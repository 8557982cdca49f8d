"""Every operation in plain torch. These twins define what the fast kernels must compute."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.inputs import KVCache, Rotary, SamplingTables, Step
from gpu_worker.kernels.reference_sampling import sample

Linear = Callable[[Tensor], Tensor]


class Kernels:
    """Holds weights and the KV cache in `dtype`. Subclasses replace operations one by one."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def make_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Takes a checkpoint's [out, in] weight, in any type and on any device."""
        weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return lambda x: F.linear(x, weight, bias)

    def make_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        shape = (blocks, kv_heads, block_size, head_dim)
        keys = torch.empty(shape, device=self.device, dtype=self.dtype)
        return KVCache(keys, torch.empty_like(keys))

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` [tokens, hidden] in place, and returns the sum's RMSNorm."""
        if x is not None:
            residual += x
        return (_normalize(residual.float(), eps) * weight).to(residual.dtype)

    def rotate_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, step: Step) -> Tensor:
        """Caches the rotated keys and the values, and returns the rotated queries.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim] and may be overwritten. The result is
        [tokens, heads, head_dim].
        """
        _, kv_heads, block_size, head_dim = cache.keys.shape
        heads = qkv.float().unflatten(1, (-1, head_dim))
        queries, keys, values = heads.split([rotary.num_heads, kv_heads, kv_heads], dim=1)
        cos, sin = rotary.cos_sin[step.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
            if norm is not None:
                x = _normalize(x, rotary.eps) * norm
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        live = step.slots >= 0
        blocks, offsets = step.slots[live] // block_size, step.slots[live] % block_size
        cache.keys[blocks, :, offsets] = rotate(keys, rotary.key_norm)[live].to(cache.keys.dtype)
        cache.values[blocks, :, offsets] = values[live].to(cache.values.dtype)
        return rotate(queries, rotary.query_norm).to(qkv.dtype)

    def attend(self, queries: Tensor, cache: KVCache, step: Step, window: int) -> Tensor:
        """Causal attention over the cache, as [tokens, heads * head_dim].

        A token sees the last `window` positions, its own included, or all of them if that is 0.
        What padding tokens get is unspecified.
        """
        block_size = cache.keys.shape[2]
        out = torch.zeros_like(queries)
        starts = step.query_starts.tolist()
        for index, context_len in enumerate(step.context_lens.tolist()):
            tokens = slice(starts[index], starts[index + 1])
            if tokens.start == tokens.stop:
                continue
            context = torch.arange(context_len, device=self.device)
            blocks = step.block_tables[step.rows[index]][context // block_size]
            keys, values = (
                pool[blocks, :, context % block_size].float().transpose(0, 1) for pool in cache
            )
            distance = step.positions[tokens, None] - context
            visible = (distance >= 0) & (distance < (window or context_len))
            out[tokens] = F.scaled_dot_product_attention(
                queries[tokens].float().transpose(0, 1), keys, values, visible, enable_gqa=True
            ).transpose(0, 1)
        return out.flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half of each row, times the second half."""
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, tables: SamplingTables
    ) -> Tensor:
        """Draws an int32 token for each of `rows`, and records it in `tables`.

        `logits` [len(rows), vocab] is left as it is. `positions` holds the place that each new
        token will have in its sequence. Row -1 is padding, and changes nothing.
        """
        return sample(logits, rows, positions, tables)


def _normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
