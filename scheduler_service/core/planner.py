"""Decides each step for one worker: who is in the batch, and how many tokens each computes."""

import numpy as np

from chairlift.plan.v1.plan_pb2 import Join, ModelInfo, Plan, Result
from chairlift.wire import Column, pack
from scheduler_service.core.batch import Batch
from scheduler_service.core.blocks import BlockTables
from scheduler_service.core.policy import FirstCome
from scheduler_service.core.sequence import Sequence

# Planning a step ahead hides the gap between steps, and makes newcomers wait one more step. It is
# done only when the gap is at least this share of a step.
WORTH_HIDING = 0.01
# Newcomers leave this share of the pool for running sequences to grow into.
HEADROOM = 0.01


class Planner:
    def __init__(self, model: ModelInfo, policy: FirstCome) -> None:
        self.model = model
        self.policy = policy
        self.batch = Batch(model)
        self.blocks = BlockTables(model)
        self.num_preemptions = 0
        self._last_planned = 0
        self._last_settled = 0
        self._max_in_flight = 1

    @property
    def num_in_flight(self) -> int:
        return self._last_planned - self._last_settled

    def next_plan(self) -> Plan | None:
        """None when there is nothing to do until the next event."""
        if self.num_in_flight >= self._max_in_flight:
            return None
        rows, num_tokens, num_blocks = self._share_budget()
        while num_blocks.sum() > self.blocks.num_free:
            if self.num_in_flight:
                # That result may free blocks, and waiting means that no victim loses a token.
                return None
            self._preempt()
            rows, num_tokens, num_blocks = self._share_budget()
        joins = self._admit(
            self.model.max_num_batched_tokens - int(num_tokens.sum()),
            self.blocks.num_free - int(num_blocks.sum()),
        )
        if joins:
            rows, num_tokens, num_blocks = self._share_budget()
        if not len(rows):
            return None
        new_blocks = self.blocks.grow(rows, num_blocks)
        self.batch.advance(rows, num_tokens)
        self._last_planned += 1
        return Plan(
            step=self._last_planned,
            joins=joins,
            block_rows=pack(new_blocks.rows),
            block_indices=pack(new_blocks.indices),
            block_ids=pack(new_blocks.ids),
            rows=pack(rows),
            num_tokens=pack(num_tokens),
        )

    def mark_settled(self, result: Result) -> None:
        if not self.num_in_flight or result.step != self._last_settled + 1:
            raise ValueError(f"result {result.step} does not answer the oldest plan in flight")
        self._last_settled = result.step
        self._max_in_flight = 2 if self.model.gap_seconds > WORTH_HIDING * result.seconds else 1

    def withdraw(self, sequence: Sequence) -> None:
        """Takes a sequence out of the queue, or out of the batch with its blocks freed at once."""
        if sequence.row is None:
            self.policy.remove(sequence)
        else:
            self.blocks.release(sequence.row)
            self.batch.leave(sequence.row)

    def _share_budget(self) -> tuple[Column, Column, Column]:
        """The rows that compute, with the tokens and the new blocks that each takes."""
        rows = self.batch.rows
        gaps = self.batch.gaps(rows)
        # Rows are in joining order, and one joins only when the budget covers all before it. So
        # at most the last is in the middle of a prompt, and decoding rows are never crowded out.
        budget_left = self.model.max_num_batched_tokens - (gaps.cumsum() - gaps)
        num_tokens = np.minimum(gaps, budget_left)
        computing = num_tokens > 0
        rows, num_tokens = rows[computing], num_tokens[computing]
        num_blocks = self.blocks.shortfall(rows, self.batch.num_computed[rows] + num_tokens)
        return rows, num_tokens, num_blocks

    def _preempt(self) -> None:
        victim = self.policy.next_to_preempt(self.batch.sequences.values())
        self.withdraw(victim)
        self.policy.add(victim)
        self.num_preemptions += 1

    def _admit(self, spare_tokens: int, spare_blocks: int) -> list[Join]:
        joins: list[Join] = []
        while spare_tokens > 0 and not self.batch.is_full:
            sequence = self.policy.next_to_join()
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
