"""Linear layers whose weights are packed once, for the way that they will be read."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.kernels.cpu.compiler import Array, as_array, helper, kernel, prange
from gpu_worker.kernels.cpu.tile import TILE_COLUMNS, TILE_ROWS, multiply_tile

# How much of the input is multiplied by every panel before moving on: it must stay in cache.
INPUT_BLOCK_BYTES = 256 << 10


class PanelLinear:
    """float32 arithmetic on weights of any stored type, in panels of TILE_COLUMNS outputs.

    16-bit weights halve the bytes that a decode step reads, on any processor.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, num_threads: int) -> None:
        self._num_outputs = len(weight)
        padded = F.pad(weight, (0, 0, 0, -len(weight) % TILE_COLUMNS))
        # [panels, inputs, TILE_COLUMNS]
        self._panels = as_array(padded.unflatten(0, (-1, TILE_COLUMNS)).mT.contiguous())
        self._panel_ids = np.arange(len(self._panels), dtype=np.int32)
        self._bias = None if bias is None else bias.float()
        self._num_threads = num_threads

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], len(self._panels) * TILE_COLUMNS)
        _multiply(x.numpy(), self._panels, self._panel_ids, out.numpy(), self._num_threads)
        if self._num_outputs % TILE_COLUMNS:
            out = out[:, : self._num_outputs].contiguous()
        return out if self._bias is None else out.add_(self._bias)


class OneDnnLinear:
    """Arithmetic in the weights' own type, for processors with bfloat16 instructions."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._dtype = weight.dtype
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        self._bias = None if bias is None else bias.to(weight.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise.default
        out: Tensor = product(x.to(self._dtype), self._packed, self._bias, "none", [], "")
        return out.float()


@kernel
def _multiply(x: Array, panels: Array, panel_ids: Array, out: Array, num_threads: int) -> None:
    for thread in prange(num_threads):
        first = len(panels) * np.int64(thread) // num_threads
        last = len(panels) * (np.int64(thread) + 1) // num_threads
        _multiply_panels(x, panels, panel_ids[first:last], out)


@helper
def _multiply_panels(x: Array, panels: Array, panel_ids: Array, out: Array) -> None:
    num_rows, depth = x.shape
    # Tiles of nearly equal height: a short last one could not keep the multipliers busy.
    num_tiles = -(-num_rows // TILE_ROWS)
    num_blocks = -(-num_tiles // max(4, INPUT_BLOCK_BYTES // (TILE_ROWS * depth * 4)))
    for block in range(num_blocks):
        first_tile = num_tiles * block // num_blocks
        tiles = num_tiles * (block + 1) // num_blocks - first_tile
        for index, panel in enumerate(panel_ids):
            following = panels[panel_ids[(index + 1) % len(panel_ids)]]
            share = -(-depth // tiles)
            for tile in range(tiles):
                top = num_rows * (first_tile + tile) // num_tiles
                bottom = num_rows * (first_tile + tile + 1) // num_tiles
                multiply_tile(
                    x[top:bottom],
                    panels,
                    panel_ids[index:],
                    out[top:bottom, panel * TILE_COLUMNS :],
                    following[tile * share : (tile + 1) * share],
                )
