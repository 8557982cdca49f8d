"""Runs the decoder on a step's columns: from a graph where one fits, and eagerly otherwise."""

import functools

import torch
from torch import Tensor

from chairlift.plan.v1.plan_pb2 import ModelInfo
from chairlift.wire import Column
from gpu_worker.buckets import Buckets
from gpu_worker.device import Device, Work
from gpu_worker.kernels.inputs import Step
from gpu_worker.models.decoder import Decoder
from gpu_worker.rows import StepColumns, table_shape
from gpu_worker.staging import EMPTY_STEP, Shape, Staging


class Forward:
    def __init__(
        self,
        decoder: Decoder,
        model: ModelInfo,
        device: Device,
        last_token_ids: Tensor,
        use_graphs: bool,
    ) -> None:
        self._decoder = decoder
        self._device = device
        self._last_token_ids = last_token_ids
        self._staging = Staging(device, model)
        self._block_tables = last_token_ids.new_zeros(table_shape(model))
        self._table_cells = self._block_tables.view(-1)
        self._caches = decoder.make_caches(model.num_blocks, model.block_size)
        # Every graph leaves its result here, so that none holds on to memory of its own.
        self._hidden = decoder.norm.new_empty(model.max_num_seqs, decoder.config.hidden_size)
        self._buckets = Buckets(model) if use_graphs else None
        self._graphs: dict[Shape, Work] = {}
        # Largest first, since the others then fit in the memory that it took.
        self.uncaptured = list(self._buckets.largest_first) if self._buckets else []

    def run(
        self, columns: StepColumns[Column], replay: bool = True
    ) -> tuple[Tensor, StepColumns[Tensor]]:
        """The sampled tokens' last hidden states, and the columns as the device has them.

        Both may end in padding, and are overwritten by the next call.
        """
        num_tokens, num_sequences = len(columns.token_ids), len(columns.rows)
        bucket = self._buckets.find(num_tokens, num_sequences) if self._buckets else None
        if bucket is not None and bucket not in self._graphs:
            self.capture(bucket)
        # Not every matmul takes an empty batch.
        shape = bucket or Shape(num_tokens, num_sequences, max(1, len(columns.sampled_rows)))
        inputs = self._staging.upload(columns, shape)
        if len(columns.table_cells):
            self._table_cells.index_put_((inputs.table_cells,), inputs.table_values)
        if bucket is not None and replay:
            self._graphs[bucket]()
        else:
            self._compute(inputs)
        return self._hidden, inputs

    def warm_up(self, shape: Shape) -> StepColumns[Tensor]:
        """A step of nothing but padding, which changes no row and no block."""
        inputs = self._staging.upload(EMPTY_STEP, shape)
        self._compute(inputs)
        return inputs

    def capture(self, bucket: Shape) -> None:
        # Compiling a kernel or choosing a matmul cannot happen inside a capture.
        inputs = self.warm_up(bucket)
        self._graphs[bucket] = self._device.capture(functools.partial(self._compute, inputs))
        self.uncaptured.remove(bucket)

    def _compute(self, inputs: StepColumns[Tensor]) -> None:
        step = Step(
            inputs.positions,
            inputs.slots,
            inputs.query_starts,
            inputs.context_lens,
            inputs.rows,
            self._block_tables,
        )
        latest = self._last_token_ids.index_select(0, (~inputs.token_ids).clamp_min(0))
        token_ids = torch.where(inputs.token_ids < 0, latest, inputs.token_ids)
        hidden = self._decoder.forward(token_ids, step, self._caches, inputs.sampled_tokens)
        self._hidden[: len(hidden)] = hidden
