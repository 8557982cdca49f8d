"""Searches for the highest rate that meets the targets."""

import math
from dataclasses import dataclass

# The search ends once a rate that fails is at most this much above one that passes.
PRECISION = 1.1


@dataclass
class Sweep:
    """Doubles or halves until one rate passes and one fails, and then bisects."""

    first_rate: float
    passed: float | None = None
    failed: float | None = None

    def next_rate(self) -> float | None:
        if self.passed is None:
            return self.first_rate if self.failed is None else self.failed / 2
        if self.failed is None:
            return self.passed * 2
        is_precise = self.failed <= PRECISION * self.passed
        return None if is_precise else math.sqrt(self.passed * self.failed)

    def record(self, rate: float, has_passed: bool) -> None:
        if has_passed:
            self.passed = rate
        else:
            self.failed = rate
