"""Launches the Triton kernels.

Grids and compiled variants depend on shapes alone, and nothing here reads a tensor on the host, so
every launch can be captured in a CUDA graph.
"""

import math

import torch
from torch import Tensor

from chairlift.errors import StartupError
from gpu_worker.kernels.gpu import attention
from gpu_worker.kernels.gpu.rotary import rotate_and_store
from gpu_worker.kernels.gpu.tilings import PREFILL_TOKENS, choose_tiling, current_hardware, padded
from gpu_worker.kernels.inputs import KVCache, Rotary, Step
from gpu_worker.kernels.reference import Kernels

# One for each of attention's tilings.
WARM_UP_SHAPES = ((1, 1), (2, 1), (PREFILL_TOKENS, 1))

MAX_HEAD_DIM = 256
MIN_DOT_SIZE = 16
SPLIT_LIMIT = 32
# Fused multiply-add stops being the default in Triton 3.10.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


class TritonKernels(Kernels):
    """Runs on the current CUDA device, or on the CPU after `interpreter.use_interpreter()`."""

    warm_up_shapes = WARM_UP_SHAPES

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
    ) -> None:
        self.hardware = current_hardware()
        super().__init__(device, dtype, cache_dtype)

    @property
    def arch(self) -> int:
        return self.hardware.arch

    def make_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        if head_dim > MAX_HEAD_DIM:
            raise StartupError(
                f"The Triton kernels take head sizes up to {MAX_HEAD_DIM}, and this model's is "
                f"{head_dim}. Use --kernels torch."
            )
        return super().make_cache(blocks, block_size, kv_heads, head_dim)

    def rotate_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, step: Step) -> Tensor:
        _, kv_heads, block_size, head_dim = cache.keys.shape
        tokens = qkv.shape[0]
        queries = qkv.new_empty(tokens, rotary.num_heads, head_dim)
        padded_heads, padded_dim = padded(rotary.num_heads), padded(head_dim)
        rotate_and_store[(tokens,)](
            qkv.contiguous(),
            queries,
            cache.keys,
            cache.values,
            rotary.cos_sin.contiguous(),
            rotary.query_norm,
            rotary.key_norm,
            step.positions,
            step.slots,
            rotary.eps,
            HEADS=rotary.num_heads,
            KV_HEADS=kv_heads,
            DIM=head_dim,
            BLOCK_SIZE=block_size,
            PADDED_HEADS=padded_heads,
            PADDED_KV_HEADS=padded(kv_heads),
            PADDED_DIM=padded_dim,
            # About 32 query elements a thread.
            num_warps=min(max(padded_heads * padded_dim // 1024, 1), 16),
            **COMPILER_OPTIONS,
        )
        return queries

    def attend(self, queries: Tensor, cache: KVCache, step: Step, window: int) -> Tensor:
        """As the twin, and padding tokens get zeros."""
        _, kv_heads, block_size, head_dim = cache.keys.shape
        tokens, heads, _ = queries.shape
        sequences = step.context_lens.shape[0]
        group = heads // kv_heads
        padded_dim = max(padded(head_dim), MIN_DOT_SIZE)
        tiling = choose_tiling(self.hardware.arch, queries, cache.keys, sequences)

        tile_tokens = tiling.rows // group
        most_tiles = min(tokens, tokens // tile_tokens + sequences)
        # Padding hides the true count, so this only caps the splits: the kernel picks how many.
        likely_tiles = tokens if tokens <= sequences else math.ceil(tokens / tile_tokens)
        tiles_to_fill = self.hardware.multiprocessors * tiling.resident // kv_heads
        max_splits = min(max(tiles_to_fill // likely_tiles, 1), SPLIT_LIMIT)
        jobs = max(most_tiles, min(most_tiles * max_splits, tiles_to_fill))

        out = queries.new_empty(tokens, heads * head_dim)
        parts = tokens * heads * max_splits if max_splits > 1 else 1
        partials = queries.new_empty(parts, head_dim, dtype=torch.float32)
        log_masses = queries.new_empty(parts, dtype=torch.float32)
        used_splits = queries.new_empty(1, dtype=torch.int32)
        attention.attend[(jobs * kv_heads,)](
            queries.contiguous(),
            cache.keys,
            cache.values,
            out,
            partials,
            log_masses,
            used_splits,
            step.query_starts,
            step.context_lens,
            step.rows,
            step.block_tables,
            step.block_tables.stride(0),
            tokens,
            sequences,
            window,
            max_splits,
            tiles_to_fill,
            SCALE=math.log2(math.e) / math.sqrt(head_dim),
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=head_dim,
            PADDED_DIM=padded_dim,
            BLOCK_SIZE=block_size,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **COMPILER_OPTIONS,
        )
        if max_splits > 1:
            attention.merge[(tokens * heads,)](
                out,
                partials,
                log_masses,
                used_splits,
                step.query_starts,
                sequences,
                max_splits,
                HEADS=heads,
                DIM=head_dim,
                PADDED_DIM=padded_dim,
                SPLIT_LIMIT=SPLIT_LIMIT,
                num_warps=max(padded_dim // 64, 1),
                **COMPILER_OPTIONS,
            )
        return out
