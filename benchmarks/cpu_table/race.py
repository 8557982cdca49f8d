"""One engine's turn. Peers' environments import this, so it needs only the standard library."""

from collections.abc import Sequence

from chairlift.bench.errors import BenchError
from chairlift.bench.load import Driver, Target
from chairlift.bench.summary import Goals, summarize
from chairlift.bench.workload import WORKLOADS, Filler, Workload, parse_length

WARM_UP = "4/4/uniform:32:128/uniform:8:32"

Speeds = dict[str, float]  # Output tokens a second, by workload.


def parse_workload(text: str) -> Workload:
    match text.split("/"):
        case [name] if name in WORKLOADS:
            return WORKLOADS[name]
        case [count, at_once, prompt, output, *shared] if len(shared) <= 1:
            lengths = parse_length(prompt), parse_length(output)
            work = Workload(int(count), int(at_once), *lengths, *map(int, shared))
            if work.count > 0 and work.concurrency > 0 and work.shared_prefix >= 0:
                return work
    raise ValueError(f"must be {', '.join(WORKLOADS)} or COUNT/AT_ONCE/PROMPT/OUTPUT[/PREFIX]")


async def race(target: Target, workloads: Sequence[str]) -> Speeds:
    """Every engine gets the same prompts, so each turn needs a new process with an empty cache."""
    await _speed(target, WARM_UP, seed="warm-up")
    return {name: await _speed(target, name, seed=name) for name in workloads}


async def _speed(target: Target, name: str, seed: str) -> float:
    work = parse_workload(name)
    requests = Filler(seed).requests(work.lengths(work.count), work.shared_prefix)
    summary = summarize(await Driver(target).run(requests, work.concurrency), Goals())
    if summary.failed or summary.ended_short:
        raise BenchError(f"{name}: {summary.first_error or 'a reply ended early'}")
    return summary.output_tokens_per_s
