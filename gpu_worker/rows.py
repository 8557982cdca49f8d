"""The worker's copy of the batch: follows each plan, and lays out the step that it asks for."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from chairlift.plan.v1.plan_pb2 import ModelInfo, Plan
from chairlift.wire import Column, unpack

Values = TypeVar("Values")


class StepColumns(NamedTuple, Generic[Values]):
    """A step's inputs. `Step` explains the columns that the two share."""

    token_ids: Values  # ~row stands for that row's latest draw, which only the device may have yet
    positions: Values
    slots: Values
    query_starts: Values
    context_lens: Values
    rows: Values
    sampled_tokens: Values  # Which tokens' logits are sampled from.
    sampled_rows: Values
    sampled_positions: Values  # Where each new token will stand in its sequence.
    table_cells: Values  # Block-table entries to set, as indices into the flattened tables.
    table_values: Values


def table_shape(model: ModelInfo) -> tuple[int, int]:
    return model.max_num_seqs, -(-model.max_model_len // model.block_size)


class Rows:
    def __init__(self, model: ModelInfo) -> None:
        self._block_size = model.block_size
        self._block_tables = np.zeros(table_shape(model), np.int32)
        self._num_computed = np.zeros(model.max_num_seqs, np.int32)
        # What a row joined with. Tokens drawn after that are not kept on the host.
        self._given: dict[int, Column] = {}
        self._num_given = np.zeros(model.max_num_seqs, np.int32)

    def apply(self, plan: Plan) -> StepColumns[Column]:
        for join in plan.joins:
            self._given[join.row] = given = unpack(join.prompt + join.output)
            self._num_given[join.row] = len(given)
            self._num_computed[join.row] = 0
        width = self._block_tables.shape[1]
        table_cells = unpack(plan.block_rows) * width + unpack(plan.block_indices)
        tables = self._block_tables.ravel()
        tables[table_cells] = unpack(plan.block_ids)

        rows, num_tokens = unpack(plan.rows), unpack(plan.num_tokens)
        num_computed, num_given = self._num_computed[rows], self._num_given[rows]
        self._num_computed[rows] = context_lens = num_computed + num_tokens
        query_starts = np.concatenate([[0], num_tokens.cumsum()])
        token_rows = rows.repeat(num_tokens)
        positions = np.arange(len(token_rows)) + (num_computed - query_starts[:-1]).repeat(
            num_tokens
        )
        block_indices, offsets = np.divmod(positions, self._block_size)
        token_ids = ~token_rows
        for index in np.flatnonzero(num_computed < num_given).tolist():
            chunk = self._given[rows[index]][num_computed[index] : context_lens[index]]
            token_ids[query_starts[index] : query_starts[index + 1]] = chunk
        samples = context_lens >= num_given
        return StepColumns(
            token_ids=token_ids,
            positions=positions,
            slots=tables[token_rows * width + block_indices] * self._block_size + offsets,
            query_starts=query_starts,
            context_lens=context_lens,
            rows=rows,
            sampled_tokens=query_starts[1:][samples] - 1,
            sampled_rows=rows[samples],
            sampled_positions=context_lens[samples],
            table_cells=table_cells,
            table_values=unpack(plan.block_ids),
        )
