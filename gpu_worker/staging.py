"""Packs a step's columns into one buffer, padded to a shape, so that they go up in one copy."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from chairlift.plan.v1.plan_pb2 import ModelInfo
from chairlift.wire import Column
from gpu_worker.device import Device
from gpu_worker.rows import StepColumns


class Shape(NamedTuple):
    tokens: int
    sequences: int
    sampled: int

    def sizes(self, num_cells: int) -> StepColumns[int]:
        return StepColumns(
            token_ids=self.tokens,
            positions=self.tokens,
            slots=self.tokens,
            query_starts=self.sequences + 1,
            context_lens=self.sequences,
            rows=self.sequences,
            sampled_tokens=self.sampled,
            # Graphs read none of the rest, so their places can move from step to step.
            sampled_rows=self.sampled,
            sampled_positions=self.sampled,
            table_cells=num_cells,
            table_values=num_cells,
        )


EMPTY_STEP = StepColumns[Column]._make(np.empty(0, np.int32) for _ in StepColumns._fields)


class Staging:
    """The device's buffer never moves, because graphs hold its address."""

    def __init__(self, device: Device, model: ModelInfo) -> None:
        self._device = device
        tokens, rows = model.max_num_batched_tokens, model.max_num_seqs
        # A new block holds at least one of the step's tokens.
        capacity = sum(Shape(tokens, rows, rows).sizes(num_cells=tokens))
        self._buffer = device.upload(np.zeros(capacity, np.int32))

    def upload(self, columns: StepColumns[Column], shape: Shape) -> StepColumns[Tensor]:
        sizes = shape.sizes(len(columns.table_cells))
        # Padding sequences start where the live tokens end, and padding tokens write to no slot.
        padding = (0, 0, -1, len(columns.token_ids), 0, 0, 0, -1, 0, 0, 0)
        staged = self._device.staging(sum(sizes))
        host, start = staged.numpy(), 0
        for column, size, filler in zip(columns, sizes, padding, strict=True):
            host[start : start + len(column)] = column
            if len(column) < size:
                host[start + len(column) : start + size] = filler
            start += size
        target = self._buffer[:start]
        self._device.send(staged, target)
        return StepColumns._make(target.split_with_sizes(sizes))
