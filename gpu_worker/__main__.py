import contextlib
import gc

import structlog

from chairlift.role import run_role
from chairlift.settings import WorkerSettings
from gpu_worker.link import Link


def work(settings: WorkerSettings) -> None:
    # Imported here so that --help and a mistyped flag do not wait for torch.
    from gpu_worker.loading import load_runner
    from gpu_worker.loop import run_steps

    runner = load_runner(settings)
    gc.freeze()  # Collections in the step loop then skip all that torch has imported.
    log = structlog.get_logger()
    while True:
        log.info("dialling the scheduler", address=settings.scheduler_address.for_workers)
        with contextlib.closing(Link(settings.scheduler_address, runner.model)) as link:
            try:
                run_steps(link, runner)
            except ConnectionError as error:
                log.warning("lost the scheduler", cause=str(error))


run_role("worker", WorkerSettings, work)
