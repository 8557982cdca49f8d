"""The kernel of a linear layer, on weights in panels of TILE_COLUMNS outputs."""

from typing import Any

import numpy as np

from gpu_worker.kernels.cpu.compiler import Array, helper
from gpu_worker.kernels.cpu.threads import share
from gpu_worker.kernels.cpu.tile import TILE_COLUMNS, multiply_tile, multiply_wide_tile

# How much of the input is multiplied by every panel before moving on: it must stay in cache.
INPUT_BLOCK_BYTES = 256 << 10


def multiply(arguments: Any, count: int, task: int, num_tasks: int) -> None:
    """A task takes some of the panels. Scales and bias are empty where there are none."""
    x, panels, row_scales, scales, excess, bias, tile_rows, out = arguments[0]
    first, last = share(len(panels), task, num_tasks)
    panel_ids = np.arange(first, last)
    columns = slice(first * TILE_COLUMNS, last * TILE_COLUMNS)
    num_wide = len(panel_ids) // 2 * 2 if count == 1 else 0
    for index in range(0, num_wide, 2):
        # With no arithmetic to overlap, the processor's own prefetching does best.
        target = out[:, (first + index) * TILE_COLUMNS :]
        multiply_wide_tile(x[:1], panels, panel_ids[index:], target, panels[:0])
    panel_ids = panel_ids[num_wide:]
    # Tiles of nearly equal height: a short last one could not keep the multipliers busy.
    num_tiles = -(-count // tile_rows)
    num_blocks = -(-num_tiles // max(4, INPUT_BLOCK_BYTES // (tile_rows * x.shape[1] * 4)))
    for block in range(num_blocks):
        first_tile, last_tile = share(num_tiles, block, num_blocks)
        ahead = -(-x.shape[1] // (last_tile - first_tile))
        for index, panel in enumerate(panel_ids):
            following = panels[panel_ids[(index + 1) % len(panel_ids)]]
            for tile in range(first_tile, last_tile):
                top, bottom = share(count, tile, num_tiles)
                multiply_tile(
                    x[top:bottom],
                    panels,
                    panel_ids[index:],
                    out[top:bottom, panel * TILE_COLUMNS :],
                    following[(tile - first_tile) * ahead :][:ahead],
                )
        for row in range(count * first_tile // num_tiles, count * last_tile // num_tiles):
            if len(row_scales):
                _rescale(out[row, columns], row_scales[row], scales[columns], excess[columns])
            if len(bias):
                _add(out[row, columns], bias[columns])


@helper
def _rescale(sums: Array, row_scale: np.float32, scales: Array, excess: Array) -> None:
    """From int32 sums to floats, in place. `excess` is what the activations' offset added."""
    for index in range(len(sums)):
        exact = np.int32(np.float32(sums[index]).view(np.int32) - excess[index])
        sums[index] = np.float32(exact) * scales[index] * row_scale


@helper
def _add(values: Array, addend: Array) -> None:
    for index in range(len(values)):
        values[index] += addend[index]
