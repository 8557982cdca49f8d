"""Static and dynamic batching, for comparison with continuous batching on the same kernels.

Both run a batch until its last sequence ends, and let nobody take a seat meanwhile. They differ in
how long they wait for it to fill.
"""

import heapq

from scheduler_service.core.policies.continuous import Continuous
from scheduler_service.core.sequence import Rank, Sequence


class WholeBatches(Continuous):
    wait_seconds: float

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size = batch_size
        # The current batch. Its prompts can take several steps to join, and can be preempted.
        self._members: list[Rank] = []
        self._free_since = 0.0
        self._start_time: float | None = None

    def next_to_join(self, now: float, num_running: int) -> Sequence | None:
        self._start_time = None
        member = next((rank for rank in self._members if rank in self.waiting), None)
        if member is not None:
            return self.waiting[member]
        if num_running or not self.waiting:
            return None
        if self._members:
            self._members, self._free_since = [], now
        if len(self.waiting) < self._batch_size:
            # Time behind the last batch does not count, or its last client would miss this one.
            oldest = min(sequence.request.arrival_time for sequence in self.waiting.values())
            due = max(oldest, self._free_since) + self.wait_seconds
            if now < due:
                self._start_time = due
                return None
        self._members = heapq.nsmallest(self._batch_size, self.waiting)
        return self.waiting[self._members[0]]

    def wake_time(self) -> float | None:
        return self._start_time if self.waiting else None


class Static(WholeBatches):
    """Starts when the batch is full. The wait only keeps a last few from waiting for ever."""

    wait_seconds = 5.0


class Dynamic(WholeBatches):
    """Starts with whoever has arrived within a short window."""

    wait_seconds = 0.02
