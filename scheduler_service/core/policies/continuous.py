"""Continuous batching: the head of the queue joins whenever there is room."""

import heapq
from collections.abc import Iterable

from scheduler_service.core.sequence import Rank, Sequence


class Continuous:
    """A queue by priority and then arrival. A sequence that returns to it gets its old place."""

    def __init__(self) -> None:
        self.waiting: dict[Rank, Sequence] = {}
        # A heap. Removing from the middle is slow, so entries outlive their sequences.
        self._ranks: list[Rank] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.rank] = sequence
        heapq.heappush(self._ranks, sequence.rank)

    def remove(self, sequence: Sequence) -> None:
        del self.waiting[sequence.rank]
        if len(self._ranks) > 2 * len(self.waiting):
            self._ranks = sorted(self.waiting)

    def next_to_join(self, now: float, num_running: int) -> Sequence | None:
        while self._ranks and self._ranks[0] not in self.waiting:
            heapq.heappop(self._ranks)
        return self.waiting[self._ranks[0]] if self._ranks else None

    def next_to_preempt(self, running: Iterable[Sequence]) -> Sequence:
        # Sparing the first in rank guarantees that something always finishes.
        return max(running, key=lambda sequence: sequence.rank)

    def wake_time(self) -> float | None:
        """When `next_to_join` may change its answer with no other event, if ever."""
        return None
