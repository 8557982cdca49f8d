"""Paged attention that reads the cache's blocks where they lie.

Keys are [blocks, kv_heads, head_dim, block_size] and values [blocks, kv_heads, block_size,
head_dim], each with its last axis padded to TILE_COLUMNS, so both products are `multiply_tile`.
"""

import numpy as np

from gpu_worker.kernels.cpu.compiler import Array, helper, kernel, prange
from gpu_worker.kernels.cpu.scalars import exp, largest
from gpu_worker.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, multiply_tile


@kernel
def attend(
    queries: Array,
    keys: Array,
    values: Array,
    query_starts: Array,
    context_lens: Array,
    rows: Array,
    block_tables: Array,
    window: int,
    out: Array,
    num_threads: int,
) -> None:
    for thread in prange(num_threads):
        _attend_share(
            queries, keys, values, query_starts, context_lens, rows, block_tables, window, out,
            thread, num_threads,
        )  # fmt: skip


@helper
def _attend_share(
    queries: Array,
    keys: Array,
    values: Array,
    query_starts: Array,
    context_lens: Array,
    rows: Array,
    block_tables: Array,
    window: int,
    out: Array,
    thread: int,
    num_threads: int,
) -> None:
    """Takes every `num_threads`th tile. A tile is a few queries that share a KV head."""
    _, num_heads, head_dim = queries.shape
    _, kv_heads, block_size, padded_dim = values.shape
    group = num_heads // kv_heads
    longest = 0
    for context_len in context_lens:
        longest = max(longest, context_len)
    scaled = np.empty((TILE_ROWS, head_dim), np.float32)
    scores = np.empty((TILE_ROWS, longest + keys.shape[3]), np.float32)
    mixed = np.empty((TILE_ROWS, padded_dim), np.float32)
    totals = np.empty(TILE_ROWS, np.float32)
    scale = np.float32(head_dim**-0.5)
    turn = 0
    for sequence in range(len(context_lens)):
        first_token = query_starts[sequence]
        num_tokens = query_starts[sequence + 1] - first_token
        num_cached = context_lens[sequence] - num_tokens
        reach = window or context_lens[sequence]
        for kv_head in range(kv_heads):
            # A query's number is its token's * group + its head's place in the group.
            for first in range(0, num_tokens * group, TILE_ROWS):
                turn += 1
                if turn % num_threads != np.int64(thread):
                    continue
                count = min(TILE_ROWS, num_tokens * group - first)
                first_block = max(0, num_cached + first // group + 1 - reach) // block_size
                origin = first_block * block_size
                span = num_cached + (first + count - 1) // group + 1 - origin
                blocks = block_tables[rows[sequence], first_block:]
                for row in range(count):
                    token, head = divmod(first + row, group)
                    query = queries[first_token + token, kv_head * group + head]
                    for d in range(head_dim):
                        scaled[row, d] = query[d] * scale
                _score(scaled[:count], keys, values, kv_head, blocks, span, scores)
                for row in range(count):
                    end = num_cached + (first + row) // group + 1 - origin
                    totals[row] = _soften(scores[row, :span], max(0, end - reach), end)
                for column in range(0, head_dim, TILE_COLUMNS):
                    pages = values[:, kv_head, :, column:]
                    multiply_tile(scores[:count, :span], pages, blocks, mixed[:, column:], totals)
                for row in range(count):
                    token, head = divmod(first + row, group)
                    result = out[first_token + token, kv_head * group + head]
                    for d in range(head_dim):
                        result[d] = mixed[row, d] / totals[row]


@helper
def _score(
    queries: Array, keys: Array, values: Array, kv_head: int, blocks: Array, span: int, out: Array
) -> None:
    """Fills out[:, :span], and a little past it, with each query's product with each key."""
    block_size = values.shape[2]
    num_blocks = -(-span // block_size)
    for index in range(num_blocks):
        start = index * block_size
        # Blocks lie anywhere, so the processor cannot guess what is read next.
        upcoming = keys[blocks[min(index + 1, num_blocks - 1)], kv_head]
        for column in range(0, min(block_size, span - start), TILE_COLUMNS):
            pages = keys[:, kv_head, :, column:]
            multiply_tile(queries, pages, blocks[index:], out[:, start + column :], upcoming)
            upcoming = values[blocks[index], kv_head]


@helper
def _soften(scores: Array, start: int, end: int) -> np.float32:
    """Turns scores[start:end] into unscaled softmax weights, and the rest into 0."""
    visible = scores[start:end]
    best = largest(visible)
    total = np.float32(0)
    for index in range(len(visible)):
        visible[index] = exp(visible[index] - best)
        total += visible[index]
    for index in range(start):
        scores[index] = 0
    for index in range(end, len(scores)):
        scores[index] = 0
    return total
