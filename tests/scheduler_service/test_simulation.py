import pytest

from scheduler_service.core.blocks import BlockTables
from tests.support.simulation import simulate


def test_every_output_is_exact_and_no_block_leaks():
    seen = simulate(100_000)
    branches = ["preempted", "planned ahead", "refused", "stopped", "reached max_tokens"]
    branches += ["continuous", "dynamic", "static"]
    branches += [f"{a}, step in flight" for a in ("cancel", "pause", "resume", "gateway lost")]
    assert [branch for branch in branches if seen[branch] < 20] == []


def share_a_block(grow):
    def planted(self, rows, counts):
        new = grow(self, rows, counts)
        new.ids[1:2] = new.ids[:1]
        return new

    return planted


def misplace_a_block(grow):
    def planted(self, rows, counts):
        new = grow(self, rows, counts)
        new.indices[new.indices == 3] = 2
        return new

    return planted


def keep_the_last_block(release):
    def planted(self, row):
        self._num_held[row] = max(0, self._num_held[row] - 1)
        release(self, row)

    return planted


def free_a_neighbours_block(release):
    def planted(self, row):
        if self._num_held[row] and self._num_held[row - 1]:
            self._tables[0, row] = self._tables[0, row - 1]
        release(self, row)

    return planted


@pytest.mark.parametrize(
    ("method", "plant", "symptom"),
    [
        ("grow", share_a_block, "wrong token"),
        ("grow", misplace_a_block, "wrong token"),
        ("release", keep_the_last_block, "a block leaked"),
        ("release", free_a_neighbours_block, "wrong token"),
    ],
)
def test_a_planted_block_table_bug_is_caught(monkeypatch, method, plant, symptom):
    monkeypatch.setattr(BlockTables, method, plant(getattr(BlockTables, method)))
    with pytest.raises(AssertionError, match=symptom):
        simulate(3_000)
