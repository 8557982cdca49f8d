"""The running sequences, as columns indexed by row, so that a step needs no loop over them."""

from typing import NamedTuple

import numpy as np

from chairlift.plan.v1.plan_pb2 import ModelInfo
from chairlift.wire import NO_TOKEN, Column
from scheduler_service.core.sequence import Sequence


class Recorded(NamedTuple):
    may_end: list[tuple[Sequence, int]]  # Each with its new token.
    num_prompt_tokens: int  # Of the sequences for which this token is the first.


class Batch:
    """A row has some tokens known and some computed, and steps close the gap.

    Both counts include what plans in flight will do. The output holds only what has come back.
    """

    def __init__(self, model: ModelInfo) -> None:
        def column() -> Column:
            return np.zeros(model.max_num_seqs, np.int64)

        self.sequences: dict[int, Sequence] = {}  # By row, in the order that they joined.
        self.rows: Column = np.empty(0, np.int64)  # The same rows, as a column.
        self.num_computed = column()
        self.gateways = column()
        self.sequence_ids = column()
        self._free_rows = list(range(model.max_num_seqs))[::-1]
        self._joined_step = column()  # 0 for a free row.
        self._num_known = column()
        self._num_prompt = column()
        self._num_output = column()
        self._max_tokens = column()
        # Rows run along the last axis, so memory is touched only as far as outputs grow.
        self._outputs = np.empty((model.max_model_len, model.max_num_seqs), np.int32)
        # How many rows stop at each token. The extra entry is where NO_TOKEN, -1, lands.
        self._num_stopping = np.zeros(model.vocab_size + 1, np.int32)
        self._num_stopping[NO_TOKEN] = 1

    @property
    def is_full(self) -> bool:
        return not self._free_rows

    def join(self, sequence: Sequence, step: int) -> int:
        request = sequence.request
        sequence.row = row = self._free_rows.pop()
        self.sequences[row] = sequence
        self.rows = np.append(self.rows, row)
        self.num_computed[row] = 0
        self.gateways[row] = request.gateway
        self.sequence_ids[row] = sequence.id
        self._joined_step[row] = step
        self._num_known[row] = sequence.num_tokens
        self._num_prompt[row] = len(request.prompt)
        self._num_output[row] = len(sequence.output)
        self._max_tokens[row] = request.max_tokens
        self._outputs[: len(sequence.output), row] = sequence.output
        self._num_stopping[list(request.stop_token_ids)] += 1
        return row

    def leave(self, row: int) -> None:
        sequence = self.sequences.pop(row)
        sequence.row = None
        sequence.output = self._outputs[: self._num_output[row], row].copy()
        self.rows = self.rows[self.rows != row]
        self._joined_step[row] = 0
        self._num_stopping[list(sequence.request.stop_token_ids)] -= 1
        self._free_rows.append(row)

    def gaps(self, rows: Column) -> Column:
        """Tokens left to compute, or 0 for a row whose last token is already on its way."""
        known = self._num_known[rows]
        wants_more = known - self._num_prompt[rows] < self._max_tokens[rows]
        return (known - self.num_computed[rows]) * wants_more

    def advance(self, rows: Column, num_tokens: Column) -> None:
        """Counts a plan's work as done. A row that closes its gap gains the token it will draw."""
        computed = self.num_computed[rows] + num_tokens
        self.num_computed[rows] = computed
        self._num_known[rows] += computed == self._num_known[rows]

    def unchanged_since(self, step: int, rows: Column) -> np.typing.NDArray[np.bool_]:
        """Which rows still hold the sequence that they held in that step."""
        joined = self._joined_step[rows]
        return (joined > 0) & (joined <= step)

    def record(self, rows: Column, token_ids: Column) -> Recorded:
        """Appends a token to each row's output."""
        num_output = self._num_output[rows]
        self._outputs[num_output, rows] = token_ids
        self._num_output[rows] = num_output + 1
        may_end = (num_output + 1 == self._max_tokens[rows]) | (self._num_stopping[token_ids] > 0)
        candidates = zip(rows[may_end].tolist(), token_ids[may_end].tolist(), strict=True)
        return Recorded(
            [(self.sequences[row], token_id) for row, token_id in candidates],
            int(self._num_prompt[rows[num_output == 0]].sum()),
        )

    def is_at_limit(self, sequence: Sequence) -> bool:
        return bool(self._num_output[sequence.row] == sequence.request.max_tokens)
