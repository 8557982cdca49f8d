"""Medians, ratios and limits, as Markdown."""

from collections.abc import Iterable, Iterator
from statistics import median

from benchmarks.cpu_table.race import Speeds
from chairlift.bench.tables import number

OURS = "Chairlift"

Rounds = dict[str, list[Speeds]]  # By engine.


def markdown(workloads: list[str], limits: dict[str, Speeds], rounds: dict[str, Rounds]) -> str:
    """`limits` and `rounds` are by precision."""
    rows = [["Precision", "Output tokens/s", *(f"`{name}`" for name in workloads)]]
    rows += [["---", "---", *["---:"] * len(workloads)]]
    for precision, limit in limits.items():
        block = _rows(workloads, limit, rounds.get(precision, {}))
        rows += [[precision, label, *cells] for label, cells in block]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _rows(names: list[str], limit: Speeds, rounds: Rounds) -> Iterator[tuple[str, Iterable[str]]]:
    medians = {
        engine: {name: median(turn[name] for turn in turns) for name in names}
        for engine, turns in rounds.items()
    }
    for engine, speeds in medians.items():
        yield engine, [number(speeds[name]) for name in names]
    ours = medians.pop(OURS, None)
    if ours and medians:
        best = {name: max(peer[name] for peer in medians.values()) for name in names}
        yield "Times the best peer", [f"{ours[name] / best[name]:.2f}" for name in names]
    yield "Limit", [number(limit[name]) for name in names]
    if ours:
        yield "Share of the limit", [f"{ours[name] / limit[name]:.0%}" for name in names]
