"""The loops, the figures and the sweep, with no server."""

import asyncio
import dataclasses
import time

import pytest

from chairlift.bench.benchmark import Plan, run_benchmark
from chairlift.bench.errors import BenchError
from chairlift.bench.load import Driver, Outcome, Run, Totals
from chairlift.bench.summary import Goals, Spread, spread_ms, summarize
from chairlift.bench.tables import verdict
from chairlift.bench.workload import WORKLOADS, Request

REQUEST = Request("a", 1)


class Gate:
    """Holds requests until `size` are in, and then lets all pass."""

    def __init__(self, size):
        self.size, self.inside, self.most = size, 0, 0
        self.open = asyncio.Event()

    async def totals(self):
        return None

    async def generate(self, request, outcome):
        self.inside += 1
        self.most = max(self.most, self.inside)
        if self.inside == self.size:
            self.open.set()
        await self.open.wait()
        await asyncio.sleep(0)
        outcome.chunks.append(time.perf_counter())
        self.inside -= 1


async def test_a_closed_loop_keeps_to_its_concurrency():
    gate = Gate(3)
    run = await Driver(gate).run([REQUEST] * 20, 3)
    assert (gate.most, len(run.outcomes)) == (3, 20)


async def test_an_open_loop_waits_for_no_reply_and_counts_from_the_schedule():
    arrivals = [0, 0.001, 0.002, 0.01]
    run = await Driver(Gate(4)).run([REQUEST] * 4, arrivals)
    assert sorted(each.due for each in run.outcomes) == [run.started + at for at in arrivals]


async def test_a_request_past_the_timeout_is_a_failure():
    run = await Driver(Gate(2), timeout=0.001).run([REQUEST])
    assert "--timeout" in run.outcomes[0].error


def test_percentiles_are_by_nearest_rank():
    assert spread_ms(range(200, 0, -1)) == Spread(100_000, 190_000, 198_000, 200_000)


def test_the_figures_of_a_run():
    outcomes = [
        Outcome(0, 5, [0.5, 0.625, 0.75], 1, prompt_tokens=10, cached_tokens=4, output_tokens=5),
        Outcome(1, 2, [3], 3, prompt_tokens=10, output_tokens=1),  # A late first token.
        Outcome(0, 2, [0.25, 1.25], 2, prompt_tokens=12, output_tokens=2),  # A slow second one.
        Outcome(0, 9, [0.1], 1, error="full"),
    ]
    run = Run(outcomes, 7, 0, 4, Totals(10, 50, 1, 8), Totals(30, 90, 4, 8))
    summary = summarize(run, Goals(), hourly_price=3.6)
    expected = {
        "completed": 3,
        "failed": 1,
        "unfinished": 7,
        "ended_short": 1,
        "first_error": "full",
        "cached_tokens": 4,
        "requests_per_s": 0.75,
        "output_tokens_per_s": 2,
        "total_tokens_per_s": 10,
        "goodput_per_s": 0.25,
        "good_share": 0.25,
        "ttft_ms": Spread(500, 2000, 2000, 2000),
        "tpot_ms": Spread(62.5, 1000, 1000, 1000),
        "gap_ms": Spread(125, 1000, 1000, 1000),
        "end_to_end_ms": Spread(2000, 2000, 2000, 2000),
        "batch_occupancy": 0.25,
        "worker_busy_share": 0.75,
        "cost_per_million_output_tokens": pytest.approx(500),
        "cost_per_million_total_tokens": pytest.approx(100),
    }
    assert {name: getattr(summary, name) for name in expected} == expected


class Simulated(Driver):
    """Takes no time. A closed loop makes 10 requests a second, and rates past `limit` fail."""

    vocab_size = None

    def __init__(self, limit):
        super().__init__(self)
        self.limit, self.prompts = limit, []

    async def run(self, requests, pace):
        self.prompts += [tuple(request.prompt) for request in requests]
        is_open = isinstance(pace, list)
        error = "full" if is_open and len(requests) / 20 > self.limit else None
        outcomes = [Outcome(0, 1, [0.1], 0.1, output_tokens=1, error=error) for _ in requests]
        return Run(outcomes, 0, 0, len(requests) / 10, None, None)


SWEEP = Plan(workload=WORKLOADS["single"], seed=0, sweep=True, sweep_runs=9)


@pytest.mark.parametrize("limit", [1.7, 9, 33])
async def test_a_sweep_closes_in_on_the_limit_and_repeats_no_prompt(limit):
    driver = Simulated(limit)
    report = await run_benchmark(driver, SWEEP)
    assert limit / 1.1 <= report.best.summary.rate <= limit < report.failing_rate
    assert len(set(driver.prompts)) == len(driver.prompts)


@pytest.mark.parametrize(("limit", "words"), [(0, "lowest tried was 5 "), (99, "may be higher")])
async def test_a_sweep_says_when_it_found_no_limit(limit, words):
    report = await run_benchmark(Simulated(limit), dataclasses.replace(SWEEP, sweep_runs=2))
    assert words in verdict(report)


async def test_a_run_too_large_for_memory_is_refused():
    plan = Plan(workload=dataclasses.replace(WORKLOADS["long"], count=100_000), seed=0)
    with pytest.raises(BenchError, match="at most 200,000,000"):
        await run_benchmark(Simulated(1), plan)
