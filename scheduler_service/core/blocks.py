"""The KV pool, and which of its blocks each row holds."""

from typing import NamedTuple

import numpy as np

from chairlift.plan.v1.plan_pb2 import ModelInfo
from chairlift.wire import Column


class NewBlocks(NamedTuple):
    """Entries added to block tables: row `rows[i]` has block `ids[i]` at `indices[i]`."""

    rows: Column
    indices: Column
    ids: Column


class BlockTables:
    def __init__(self, model: ModelInfo) -> None:
        self.block_size = model.block_size
        self.num_blocks = model.num_blocks
        self.num_free = model.num_blocks
        # A stack, so that the blocks in use stay few and warm: a CPU pool is mapped on first touch.
        self._free = np.arange(model.num_blocks, dtype=np.int32)[::-1].copy()
        # Rows run along the last axis, so memory is touched only as far as sequences grow.
        max_blocks = self.blocks_for(model.max_model_len)
        self._tables = np.empty((max_blocks, model.max_num_seqs), np.int32)
        self._num_held = np.zeros(model.max_num_seqs, np.int64)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def shortfall(self, rows: Column, num_tokens: Column) -> Column:
        """How many more blocks each row needs in order to hold its `num_tokens`."""
        return (num_tokens + (self.block_size - 1)) // self.block_size - self._num_held[rows]

    def grow(self, rows: Column, counts: Column) -> NewBlocks:
        """Gives each row its count of blocks. The pool must have them."""
        new_rows = rows.repeat(counts)
        total = len(new_rows)
        self._num_held[rows] = num_held = self._num_held[rows] + counts
        # A row's new entries are the last of its table, and end where its run of `new_rows` does.
        indices = (num_held - counts.cumsum()).repeat(counts) + np.arange(total)
        ids = self._free[self.num_free - total : self.num_free][::-1].copy()
        self.num_free -= total
        self._tables[indices, new_rows] = ids
        return NewBlocks(new_rows, indices, ids)

    def release(self, row: int) -> None:
        """Safe while a step that uses the blocks is in flight, since steps run in order."""
        held = self._tables[: self._num_held[row], row]
        self._free[self.num_free : self.num_free + len(held)] = held[::-1]
        self.num_free += len(held)
        self._num_held[row] = 0
