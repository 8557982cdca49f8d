"""Steps of one layer to time, with their blocks scattered over the pool as in a busy server."""

from collections.abc import Sequence

import torch

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.timing import BLOCK_SIZE, model_config, random
from gpu_worker.kernels.inputs import KVCache, Step
from gpu_worker.kernels.reference import Kernels

# For each sequence, its tokens in this step and its context, which includes them.
Batch = Sequence[tuple[int, int]]


def make_step(check: Check, kernels: Kernels, batch: Batch) -> tuple[Step, KVCache]:
    torch.manual_seed(0)
    config = model_config(check)
    counts, contexts = torch.tensor(batch).T
    num_blocks = (-(-contexts // BLOCK_SIZE)).tolist()
    shuffled = torch.randperm(sum(num_blocks)).split(num_blocks)
    tables = torch.nn.utils.rnn.pad_sequence(list(shuffled), batch_first=True)
    rows = torch.arange(len(batch))
    positions = torch.cat([torch.arange(context - count, context) for count, context in batch])
    blocks = tables[rows.repeat_interleave(counts), positions // BLOCK_SIZE]
    columns = {
        "positions": positions,
        "slots": blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        "query_starts": torch.nn.functional.pad(counts.cumsum(0), (1, 0)),
        "context_lens": contexts,
        "rows": rows,
        "block_tables": tables,
    }
    step = Step(**{n: c.to(check.device, torch.int32).contiguous() for n, c in columns.items()})
    shape = sum(num_blocks), BLOCK_SIZE, config.num_key_value_heads, config.head_dim
    cache = kernels.make_cache(*shape)
    for pool in cache:
        pool.copy_(random(check, *pool.shape))
    return step, cache
