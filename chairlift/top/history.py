"""Successive readings of one model's figures, and what changed between them."""

from collections import deque
from enum import Enum
from typing import NamedTuple

from chairlift.v1.inference_pb2 import ModelStats

MAX_READINGS = 1000  # More than a terminal has columns.
RATE_SECONDS = 3


class Phase(Enum):
    PREFILL = "prefill"
    DECODE = "decode"


class Rates(NamedTuple):
    output_tokens: float = 0  # A second.
    prompt_tokens: float = 0
    steps: float = 0
    busy_share: float = 0
    occupancy: float = 0


class History:
    def __init__(self) -> None:
        self.latest = ModelStats()
        # One entry for each reading, oldest first: what each taken seat was doing.
        self.columns: deque[dict[int, Phase]] = deque(maxlen=MAX_READINGS)
        self._recent: deque[tuple[float, ModelStats]] = deque()

    def add(self, now: float, stats: ModelStats) -> None:
        before = {seat.row: seat.serial for seat in self.latest.seats}
        self.columns.append(
            {
                # A prompt can begin and end between two readings, and a new occupant has had one.
                seat.row: Phase.PREFILL
                if seat.is_prefilling or (self.columns and before.get(seat.row) != seat.serial)
                else Phase.DECODE
                for seat in stats.seats
            }
        )
        if stats.steps_total < self.latest.steps_total:  # The server has restarted.
            self._recent.clear()
        self.latest = stats
        self._recent.append((now, stats))
        while len(self._recent) > 2 and now - self._recent[0][0] > RATE_SECONDS:
            self._recent.popleft()

    def rates(self) -> Rates:
        (start, old), (end, new) = self._recent[0], self._recent[-1]
        if end == start:
            return Rates()
        seconds, steps = end - start, new.steps_total - old.steps_total
        seats = new.seat_steps_total - old.seat_steps_total
        return Rates(
            output_tokens=(new.generation_tokens_total - old.generation_tokens_total) / seconds,
            prompt_tokens=(new.prompt_tokens_total - old.prompt_tokens_total) / seconds,
            steps=steps / seconds,
            # A step counts when it ends, so one that began earlier can take this past 1.
            busy_share=min(1, (new.busy_seconds_total - old.busy_seconds_total) / seconds),
            occupancy=seats / max(1, steps * new.max_num_seqs),
        )
