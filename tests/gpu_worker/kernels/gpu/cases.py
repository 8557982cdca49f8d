"""Steps over a pool in which everything that a kernel must not use is poisoned."""

import itertools
import math
from dataclasses import dataclass

import torch

from gpu_worker.kernels.inputs import KVCache, Step

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CAN_CACHE_FLOAT8 = DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
WILD_BLOCK = 2**31 - 1


@dataclass
class Case:
    sequences: list[tuple[int, int]]  # tokens already cached, and tokens in this step
    kv_heads: int = 2
    group: int = 4
    head_dim: int = 64
    block_size: int = 16
    window: int = 0
    padding_tokens: int = 0
    padding_sequences: int = 0
    dtype: torch.dtype = torch.float32
    float8: bool = False

    @property
    def live_tokens(self):
        return sum(new for _, new in self.sequences)

    def build(self):
        """The step, and a cache that holds only what its tokens can see."""
        torch.manual_seed(0)
        size = self.block_size
        lengths = [cached + new for cached, new in self.sequences]
        needed = [math.ceil(length / size) for length in lengths]
        free = (torch.randperm(sum(needed)) + 1).split(needed)  # block 0 stays NaN
        rows = torch.randperm(len(lengths) + 1).tolist()[1:]
        tables = torch.full((len(rows) + 1, max(needed, default=1)), WILD_BLOCK)
        pools = torch.full((2, sum(needed) + 1, self.kv_heads, size, self.head_dim), math.nan)
        positions, slots = [], []
        for (cached, new), row, blocks in zip(self.sequences, rows, free, strict=True):
            tables[row, : len(blocks)] = blocks
            seen = torch.arange(
                max(cached - self.window + 1, 0) if self.window else 0, cached + new
            )
            pools[:, blocks[seen // size], :, seen % size] = torch.randn(
                len(seen), 2, self.kv_heads, self.head_dim
            )
            own = torch.arange(cached, cached + new)
            positions += own.tolist()
            slots += (blocks[own // size] * size + own % size).tolist()
        counts = [new for _, new in self.sequences] + [0] * self.padding_sequences
        columns = [
            positions + [0] * self.padding_tokens,
            slots + [-1] * self.padding_tokens,
            [0, *itertools.accumulate(counts)],
            lengths + [0] * self.padding_sequences,
            rows + [-1] * self.padding_sequences,
            tables.tolist(),
        ]
        step = Step(*(torch.tensor(column, dtype=torch.int32, device=DEVICE) for column in columns))
        dtype = torch.float8_e4m3fn if self.float8 else self.dtype
        return step, KVCache(*(pool.to(dtype).to(DEVICE, copy=True) for pool in pools))

    def random(self, *shape):
        """A row for each token, of NaN for padding."""
        values = torch.randn(self.live_tokens + self.padding_tokens, *shape)
        values[self.live_tokens :] = math.nan
        return values.to(DEVICE, self.dtype)


def assert_close(actual, expected, dtype):
    """Allows for a rounding or two to `dtype`."""
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)
