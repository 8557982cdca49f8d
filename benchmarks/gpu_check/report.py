"""The report, as text and as JSON."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.check import Figure, read_figures
from benchmarks.gpu_check.targets import TARGETS

HEADINGS = ("Measure", "Figure", "Unit", "Target", "Met", "Limit", "Baseline")
ALIGNMENTS = "<><><><"
CAPTION = "Targets and published baselines are for one H100. Limits are from this device's rates."
TOY_CAPTION = "TOY SIZE, on the CPU: these figures show only that the check runs."


class Row(NamedTuple):
    measure: str
    figure: float | None
    unit: str
    target: float | None
    met: bool | None
    limit: float | None
    baseline: str


def write_report(out: Path, outcomes: dict[str, str], toy: bool) -> str:
    figures = read_figures(out)
    facts = {
        name: figure.value for name, figure in figures.items() if isinstance(figure.value, str)
    }
    # The targets come last, where they are seen first, and are listed even if nothing was measured.
    names = [name for name in figures if name not in facts and name not in TARGETS] + [*TARGETS]
    rows = [_row(name, figures.get(name), toy) for name in names]
    content = {"toy": toy, "stages": outcomes, "facts": facts, "rows": [r._asdict() for r in rows]}
    (out / "report.json").write_text(json.dumps(content, indent=2) + "\n")
    stages = "; ".join(f"{name} {outcome}" for name, outcome in outcomes.items())
    lines = [f"{name}: {fact}" for name, fact in (facts | {"Stages": stages}).items()]
    text = "\n".join([*lines, "", TOY_CAPTION if toy else CAPTION, *_table(rows)])
    (out / "report.txt").write_text(text + "\n")
    return text


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _row(name: str, figure: Figure | None, toy: bool) -> Row:
    target = TARGETS.get(name)
    if figure is None:
        assert target is not None
        return Row(name, None, target.unit, target.value, None, None, target.published)
    row = Row(name, float(figure.value), figure.unit, None, None, figure.limit, figure.baseline)
    if target is None:
        return row
    return row._replace(
        unit=target.unit,
        target=target.value,
        met=None if toy else target.is_met(float(figure.value)),
        baseline=figure.baseline or target.published,
    )


def _table(rows: list[Row]) -> list[str]:
    cells = [HEADINGS] + [
        (
            row.measure,
            number(row.figure) or "not measured",
            row.unit,
            number(row.target),
            {True: "yes", False: "NO", None: ""}[row.met],
            number(row.limit),
            row.baseline,
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(
        f"{{:{side}{width}}}" for side, width in zip(ALIGNMENTS, widths, strict=True)
    )
    return [layout.format(*line).rstrip() for line in cells]
