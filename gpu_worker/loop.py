"""The worker's loop: launch each plan as it comes, and answer each as its tokens come back."""

from collections import deque
from typing import NoReturn

from gpu_worker.link import Link
from gpu_worker.runner import Launched, Runner


def run_steps(link: Link, runner: Runner) -> NoReturn:
    in_flight: deque[Launched] = deque()
    while True:
        if in_flight and in_flight[0].download.is_done():
            link.send(runner.collect(in_flight.popleft()))
        # No call waits on both a socket and a GPU, so while a step runs this polls the two.
        elif plan := link.receive(wait=not in_flight):
            in_flight.append(runner.launch(plan))
        elif not in_flight and runner.forward.uncaptured:
            # Idle time goes to capturing a graph that is not yet needed.
            runner.forward.capture(runner.forward.uncaptured[0])
