"""Decides each step for one worker: who is in the batch, and how many tokens each computes."""

from collections import deque
from typing import NamedTuple

import numpy as np

from chairlift.plan.v1.plan_pb2 import Join, ModelInfo, Plan, Result
from chairlift.wire import Column, pack
from scheduler_service.core.batch import Batch
from scheduler_service.core.blocks import BlockTables
from scheduler_service.core.policies.continuous import Continuous
from scheduler_service.core.sequence import Sequence

# Planning a step ahead hides the gap between steps, and makes newcomers wait one more step. It is
# done only when the gap is at least this share of a step.
WORTH_HIDING = 0.01
# Newcomers leave this share of the pool for running sequences to grow into.
HEADROOM = 0.01


class Shares(NamedTuple):
    """The rows that compute in a step, and what each takes."""

    rows: Column
    num_tokens: Column
    num_computed: Column  # Once the step is done.
    num_new_blocks: Column
    spare_blocks: int  # Left in the pool, or negative.


class Planner:
    def __init__(self, model: ModelInfo, policy: Continuous) -> None:
        self.model = model
        self.policy = policy
        self.batch = Batch(model)
        self.blocks = BlockTables(model)
        self.num_preemptions = 0
        self._last_planned = 0
        self._in_flight: deque[int] = deque()  # How many rows each plan has, oldest first.
        self._max_in_flight = 1

    def next_plan(self, now: float) -> Plan | None:
        """None when there is nothing to do until the next event."""
        if len(self._in_flight) >= self._max_in_flight:
            return None
        while (shares := self._share_budget()).spare_blocks < 0:
            if self._in_flight:
                # That result may free blocks, and waiting means that no victim loses a token.
                return None
            self._preempt()
        joins = self._admit(shares, now) if self.policy.waiting else []
        if joins:
            shares = self._share_budget()
        if not len(shares.rows):
            return None
        new_blocks = self.blocks.grow(shares.rows, shares.num_new_blocks)
        self.batch.advance(shares.rows, shares.num_computed)
        self._last_planned += 1
        self._in_flight.append(len(shares.rows))
        return Plan(
            step=self._last_planned,
            joins=joins,
            block_rows=pack(new_blocks.rows),
            block_indices=pack(new_blocks.indices),
            block_ids=pack(new_blocks.ids),
            rows=pack(shares.rows),
            num_tokens=pack(shares.num_tokens),
        )

    def mark_settled(self, result: Result) -> int:
        """Returns how many rows computed in that step."""
        if not self._in_flight or result.step != self._last_planned - len(self._in_flight) + 1:
            raise ValueError(f"result {result.step} does not answer the oldest plan in flight")
        self._max_in_flight = 2 if self.model.gap_seconds > WORTH_HIDING * result.seconds else 1
        return self._in_flight.popleft()

    def withdraw(self, sequence: Sequence) -> None:
        """Takes a sequence out of the queue, or out of the batch with its blocks freed at once."""
        if sequence.row is None:
            self.policy.remove(sequence)
        else:
            self.blocks.release(sequence.row)
            self.batch.leave(sequence.row)

    def _share_budget(self) -> Shares:
        rows = self.batch.rows
        num_tokens = gaps = self.batch.gaps(rows)
        budget = self.model.max_num_batched_tokens
        if np.add.reduce(gaps) > budget or np.count_nonzero(gaps) < len(rows):
            # Rows are in joining order, and one joins only when the budget covers all before it.
            # So at most the last is in the middle of a prompt, and never crowds out a decoding row.
            num_tokens = gaps - np.maximum(gaps.cumsum() - budget, 0)
            rows, num_tokens = rows[num_tokens > 0], num_tokens[num_tokens > 0]
        num_computed = self.batch.num_computed[rows] + num_tokens
        num_new_blocks = self.blocks.shortfall(rows, num_computed)
        spare_blocks = self.blocks.num_free - int(np.add.reduce(num_new_blocks))
        return Shares(rows, num_tokens, num_computed, num_new_blocks, spare_blocks)

    def _preempt(self) -> None:
        victim = self.policy.next_to_preempt(self.batch.sequences.values())
        self.withdraw(victim)
        self.policy.add(victim)
        self.num_preemptions += 1

    def _admit(self, shares: Shares, now: float) -> list[Join]:
        spare_tokens = self.model.max_num_batched_tokens - int(shares.num_tokens.sum())
        spare_blocks = shares.spare_blocks
        joins: list[Join] = []
        while spare_tokens > 0 and not self.batch.is_full:
            sequence = self.policy.next_to_join(now, len(self.batch.sequences))
            if sequence is None:
                break
            # Starting a prompt that cannot finish would only lead to its own preemption.
            spare_blocks -= self.blocks.blocks_for(sequence.num_tokens)
            headroom = HEADROOM * self.blocks.num_blocks if self.batch.sequences else 0
            if spare_blocks < headroom:
                break
            spare_tokens -= sequence.num_tokens
            self.policy.remove(sequence)
            joins.append(
                Join(
                    row=self.batch.join(sequence, self._last_planned + 1),
                    prompt=pack(sequence.request.prompt),
                    output=pack(sequence.output),
                    sampling=sequence.request.sampling,
                    choice_index=sequence.choice_index,
                )
            )
        return joins
