"""What the scheduler knows about a request, and about each of its choices."""

from dataclasses import dataclass, field

import numpy as np

from chairlift.plan.v1.plan_pb2 import Sampling
from chairlift.wire import Column

# A priority, and a number that counts arrivals across the server. Lower goes first.
Rank = tuple[int, int]


@dataclass(eq=False, slots=True)
class Request:
    gateway: int
    model: str
    prompt: Column
    max_tokens: int
    stop_token_ids: frozenset[int]
    sampling: Sampling
    arrival_time: float


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    id: int  # Unique within its gateway.
    choice_index: int
    rank: Rank
    # As of the last time that it left the batch. While it has a row, the batch holds the output.
    output: Column = field(default_factory=lambda: np.empty(0, np.int32))
    row: int | None = None
    paused: bool = False
    first_token_time: float = 0

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt) + len(self.output)
