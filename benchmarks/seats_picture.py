"""Draws docs/seats.svg: the same requests under static and continuous batching, from real servers.

python -m benchmarks.seats_picture
"""

import itertools
import random
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.server import SMOL, serving
from chairlift import Client

NUM_SEATS, NUM_REQUESTS = 8, 32
POLL_SECONDS = 0.02
LEFT, PLOT_WIDTH, ROW_HEIGHT, PANEL_HEIGHT = 16, 768, 14, 160
COLOURS = {True: "#e8833a", False: "#3b86c4"}


class Span(NamedTuple):
    row: int
    is_prefilling: bool
    start: float
    end: float


def trace(batching: str) -> list[Span]:
    flags = [f"--batching={batching}", f"--max-num-seqs={NUM_SEATS}", "--log-level=error"]
    with serving(SMOL, *flags) as server, Client(server.grpc_address) as client:
        rng = random.Random(0)
        started = time.monotonic()
        generations = [
            client.generate(
                rng.choices(range(1000, 30_000), k=rng.randint(24, 96)),
                max_tokens=min(250, 4 + round(rng.expovariate(1 / 55))),
                ignore_eos=True,
            )
            for _ in range(NUM_REQUESTS)
        ]
        readings = []
        while True:
            time.sleep(POLL_SECONDS)
            (stats,) = client.stats()
            readings.append((time.monotonic() - started, {seat.row: seat for seat in stats.seats}))
            if stats.steps_total and not stats.seats and not stats.num_requests_waiting:
                break
        for generation in generations:
            generation.result()
    spans = []
    for row in range(NUM_SEATS):
        intervals = [(seats.get(row), a, b) for (a, seats), (b, _) in itertools.pairwise(readings)]
        for seat, run in itertools.groupby(intervals, key=lambda interval: interval[0]):
            times = [time for _, *both in run for time in both]
            if seat is not None:
                spans.append(Span(row, seat.is_prefilling, times[0], times[-1]))
    return spans


def panel(title: str, spans: list[Span], top: int, scale: float) -> list[str]:
    end = max(span.end for span in spans)
    shapes = [f'<text x="{LEFT}" y="{top + 18}"><tspan font-weight="bold">{title}</tspan>: ']
    shapes[0] += f"all done in {end:.1f} s</text>"
    backdrop = [(row, 0.0, end, "#e9edf1") for row in range(NUM_SEATS)]
    bars = [(span.row, span.start, span.end, COLOURS[span.is_prefilling]) for span in spans]
    for row, start, stop, colour in backdrop + bars:
        shapes.append(
            f'<rect x="{LEFT + start * scale:.1f}" y="{top + 28 + row * ROW_HEIGHT}" '
            f'width="{(stop - start) * scale:.1f}" height="{ROW_HEIGHT - 3}" fill="{colour}"/>'
        )
    return shapes


def main() -> None:
    traces = {name: trace(name) for name in ("static", "continuous")}
    scale = PLOT_WIDTH / max(span.end for spans in traces.values() for span in spans)
    width, height = 2 * LEFT + PLOT_WIDTH, 2 * PANEL_HEIGHT + 20
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for index, (name, spans) in enumerate(traces.items()):
        shapes += panel(f"{name.title()} batching", spans, index * PANEL_HEIGHT, scale)
    shapes.append(
        f'<text x="{LEFT}" y="{height - 14}" fill="#555">{NUM_REQUESTS} requests on {NUM_SEATS} '
        f'seats, one a line. <tspan fill="{COLOURS[True]}">Orange is a prompt</tspan>, '
        f'<tspan fill="{COLOURS[False]}">blue is output</tspan>, and grey is an empty seat.</text>'
    )
    root = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
    style = 'font-family="sans-serif" font-size="14"'
    picture = "\n".join([f"<svg {root} {style}>", *shapes, "</svg>\n"])
    (Path(__file__).parents[1] / "docs/seats.svg").write_text(picture)


if __name__ == "__main__":
    main()
