"""The geometry of the page's plots. Their size does not grow with the run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from chairlift.bench.benchmark import Report
from chairlift.bench.load import Outcome, Run
from chairlift.bench.summary import Goals, Summary

# The area inside the axes. The template adds the margins.
WIDTH, HEIGHT = 440, 200
MOST_MARKS = 200
TIME_BINS = 40

Point = tuple[float, float]
Item = TypeVar("Item")


class Series(NamedTuple):
    name: str
    style: str  # The template's CSS classes.
    strokes: Sequence[Sequence[Point]]


class Axis:
    """From 0 to a round number."""

    def __init__(self, most: float) -> None:
        most = most or 1
        power = 10 ** math.floor(math.log10(most / 5))
        step = next(power * m for m in (1, 2, 5, 10) if most <= 6 * power * m)
        self.ticks = [step * place for place in range(math.ceil(most / step) + 1)]

    def share(self, value: float) -> float:
        return float(value / self.ticks[-1])


@dataclass
class Plot:
    title: str
    x_label: str
    series: list[Series]
    stroke_width: float = 2.0

    def __post_init__(self) -> None:
        self.series = [series for series in self.series if any(series.strokes)]
        points = [point for s in self.series for stroke in s.strokes for point in stroke]
        self._x = Axis(max((x for x, _ in points), default=0))
        self._y = Axis(max((y for _, y in points), default=0))
        self.x_ticks = [(self.place((tick, 0))[0], f"{tick:,.10g}") for tick in self._x.ticks]
        self.y_ticks = [(self.place((0, tick))[1], f"{tick:,.10g}") for tick in self._y.ticks]

    def place(self, point: Point) -> Point:
        x, y = point
        return round(WIDTH * self._x.share(x), 1), round(HEIGHT * (1 - self._y.share(y)), 1)

    def path(self, series: Series) -> str:
        return "".join(
            "M" + "L".join("{} {}".format(*self.place(point)) for point in stroke)
            for stroke in series.strokes
        )


def run_plots(run: Run, goals: Goals) -> list[Plot]:
    done = [outcome for outcome in run.outcomes if outcome.error is None]
    tpots = [outcome.tpot for outcome in done if outcome.tpot is not None]
    return [
        _timeline(run),
        _throughput(run, done),
        _distribution("Time to first token", [each.ttft for each in done], goals.ttft_slo_ms),
        _distribution("Time per output token", tpots, goals.tpot_slo_ms),
    ]


def sweep_plots(report: Report) -> list[Plot]:
    summaries = [each.summary for each in report.runs if not each.summary.unfinished]
    by_rate = sorted(((s.rate, s) for s in summaries if s.rate), key=lambda pair: pair[0])
    if not by_rate:
        return []

    def line(name: str, style: str, read: Callable[[Summary], float | None]) -> Series:
        points = [(rate, y) for rate, summary in by_rate if (y := read(summary)) is not None]
        return Series(name, f"{style} dotted", [points])

    def target(y: float) -> Series:
        return Series("target", "target", [[(0, y), (by_rate[-1][0], y)]])

    goals = report.plan.goals
    plots = {
        "Requests a second": [
            line("completed", "first", lambda s: s.requests_per_s),
            line("on target (goodput)", "main", lambda s: s.goodput_per_s),
        ],
        "Requests on target, %": [
            line("share", "main", lambda s: 100 * s.good_share),
            target(100 * report.plan.attainment),
        ],
        "Time to first token, ms": [
            line("p95", "first", lambda s: s.ttft_ms.p95 if s.ttft_ms else None),
            line("median", "main", lambda s: s.ttft_ms.median if s.ttft_ms else None),
            target(goals.ttft_slo_ms),
        ],
        "Time per output token, ms": [
            line("p95", "first", lambda s: s.tpot_ms.p95 if s.tpot_ms else None),
            line("median", "main", lambda s: s.tpot_ms.median if s.tpot_ms else None),
            target(goals.tpot_slo_ms),
        ],
    }
    return [Plot(title, "requests offered a second", series) for title, series in plots.items()]


def _thinned(items: Sequence[Item]) -> Sequence[Item]:
    """Evenly spaced, with both ends."""
    if len(items) <= MOST_MARKS:
        return items
    return [items[place * (len(items) - 1) // (MOST_MARKS - 1)] for place in range(MOST_MARKS)]


def _timeline(run: Run) -> Plot:
    rows = _thinned(list(enumerate(sorted(run.outcomes, key=lambda each: each.due), 1)))

    def bar(row: int, *times: float) -> list[Point]:
        return [(time - run.started, row) for time in times]

    done = [(row, each) for row, each in rows if each.error is None]
    series = [
        Series("to first token", "first", [bar(row, e.due, e.chunks[0]) for row, e in done]),
        Series("generating", "main", [bar(row, e.chunks[0], e.ended) for row, e in done]),
        Series("failed", "failed", [bar(r, e.due, e.ended) for r, e in rows if e.error]),
    ]
    width = min(max(0.7 * HEIGHT / max(len(rows), 1), 1), 8)
    return Plot("Requests, in order of arrival", "seconds", series, round(width, 1))


def _throughput(run: Run, done: list[Outcome]) -> Plot:
    bin_seconds = run.seconds / TIME_BINS
    rates = [0.0] * TIME_BINS
    for outcome in done:
        share = outcome.output_tokens / len(outcome.chunks) / bin_seconds
        for time in outcome.chunks:
            rates[min(int((time - run.started) / bin_seconds), TIME_BINS - 1)] += share
    steps = [((at + side) * bin_seconds, rate) for at, rate in enumerate(rates) for side in (0, 1)]
    mean = sum(rates) / TIME_BINS
    series = [
        Series("over time", "main area", [[(0, 0), *steps, (run.seconds, 0)]]),
        Series("mean", "target", [[(0, mean), (run.seconds, mean)]]),
    ]
    return Plot("Output tokens a second", "seconds", series)


def _distribution(title: str, seconds: list[float], target_ms: float) -> Plot:
    ranked = _thinned(list(enumerate(sorted(seconds), 1)))
    points = [(1000 * value, 100 * rank / len(seconds)) for rank, value in ranked]
    series = [Series("completed requests", "main", [points and [(points[0][0], 0), *points]])]
    # A distant target would squeeze the curve against the axis.
    if points and target_ms < 3 * points[-1][0]:
        series.append(Series("target", "target", [[(target_ms, 0), (target_ms, 100)]]))
    return Plot(f"{title}, % within", "milliseconds", series)
