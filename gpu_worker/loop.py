"""The worker's loop: launch each plan as it comes, and answer each as its tokens come back."""

from collections import deque
from typing import NoReturn

from gpu_worker.link import Link
from gpu_worker.runner import Launched, Runner

# After this long with nothing to do, the time goes to capturing a graph that is not yet needed.
IDLE_MS = 20


def run_steps(link: Link, runner: Runner) -> NoReturn:
    in_flight: deque[Launched] = deque()
    while True:
        if in_flight and in_flight[0].download.is_done():
            link.send(runner.collect(in_flight.popleft()))
            continue
        # No call waits on both a socket and a GPU, so while a step runs this polls the two.
        wait_ms = 0 if in_flight else IDLE_MS if runner.forward.uncaptured else None
        if plan := link.receive(wait_ms):
            in_flight.append(runner.launch(plan))
        elif not in_flight and runner.forward.uncaptured:
            runner.forward.capture(runner.forward.uncaptured[0])
