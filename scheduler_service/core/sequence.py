"""What the scheduler knows about a request, and about each of its choices."""

from dataclasses import dataclass, field

import numpy as np

from chairlift.plan.v1.plan_pb2 import Sampling
from chairlift.wire import Column


@dataclass(eq=False, slots=True)
class Request:
    gateway: int
    model: str
    prompt: Column
    max_tokens: int
    stop_token_ids: frozenset[int]
    sampling: Sampling


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    id: int  # Unique within its gateway.
    choice_index: int
    arrival: int  # Counts up across the server.
    # As of the last time that it left the batch. While it has a row, the batch holds the output.
    output: Column = field(default_factory=lambda: np.empty(0, np.int32))
    row: int | None = None
    paused: bool = False

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt) + len(self.output)
