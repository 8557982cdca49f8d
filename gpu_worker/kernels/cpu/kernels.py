"""The operations on a CPU."""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.host import usable_cores
from gpu_worker.kernels.cpu import attention, rowwise, sampling
from gpu_worker.kernels.cpu.compiler import as_array, use_threads
from gpu_worker.kernels.cpu.linear import OneDnnLinear, PanelLinear
from gpu_worker.kernels.cpu.tile import TILE_COLUMNS
from gpu_worker.kernels.inputs import KVCache, Rotary, SamplingTables, Step
from gpu_worker.kernels.reference import Kernels, Linear

# Numba compiles once for each set of types, so "none" is an empty array.
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_NORM = np.empty(0, np.float32)


class CpuKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32
        self._num_threads = use_threads(min(torch.get_num_threads(), usable_cores()))

    def make_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
            return OneDnnLinear(weight.to(self.dtype), bias)
        # Widening as they are read gives the same float32 values from half the bytes.
        stored = weight.dtype if self.dtype == torch.float32 else self.dtype
        return PanelLinear(weight.to(stored), bias, self._num_threads)

    def make_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int) -> KVCache:
        def pool(rows: int, columns: int) -> Tensor:
            padded = columns + -columns % TILE_COLUMNS
            return torch.empty(blocks, kv_heads, rows, padded, dtype=self.dtype)

        return KVCache(keys=pool(head_dim, block_size), values=pool(block_size, head_dim))

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual)
        addend = _NO_ROWS if x is None else x.numpy()
        rowwise.add_norm(addend, residual.numpy(), weight.numpy(), eps, out.numpy())
        return out

    def rotate_and_store(self, qkv: Tensor, rotary: Rotary, cache: KVCache, step: Step) -> Tensor:
        queries = torch.empty(qkv.shape[0], rotary.num_heads, rotary.cos_sin.shape[1])
        rowwise.rotate_and_store(
            qkv.numpy(),
            rotary.cos_sin.numpy(),
            _NO_NORM if rotary.query_norm is None else rotary.query_norm.numpy(),
            _NO_NORM if rotary.key_norm is None else rotary.key_norm.numpy(),
            rotary.eps,
            step.positions.numpy(),
            step.slots.numpy(),
            as_array(cache.keys),
            as_array(cache.values),
            queries.numpy(),
        )
        return queries

    def attend(self, queries: Tensor, cache: KVCache, step: Step, window: int) -> Tensor:
        out = torch.empty_like(queries)
        attention.attend(
            queries.numpy(),
            as_array(cache.keys),
            as_array(cache.values),
            step.query_starts.numpy(),
            step.context_lens.numpy(),
            step.rows.numpy(),
            step.block_tables.numpy(),
            window,
            out.numpy(),
            self._num_threads,
        )
        return out.flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        out = torch.empty(gate_up.shape[0], gate_up.shape[1] // 2)
        rowwise.gate(gate_up.numpy(), out.numpy())
        return out

    def sample(
        self, logits: Tensor, rows: Tensor, positions: Tensor, tables: SamplingTables
    ) -> Tensor:
        token_ids = torch.empty_like(rows)
        arrays = SamplingTables._make(table.numpy() for table in tables)
        sampling.sample(logits.numpy(), rows.numpy(), positions.numpy(), arrays, token_ids.numpy())
        return token_ids
