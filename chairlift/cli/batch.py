"""`chairlift batch`: runs a file of requests against a server, or resumes it."""

import argparse
import asyncio
import sqlite3
import sys
from contextlib import closing

from tqdm import tqdm

from chairlift.batch.backlog import Backlog, Request
from chairlift.batch.errors import JobError
from chairlift.batch.lines import read_lines
from chairlift.batch.output import Error, Output, Response, open_output
from chairlift.batch.sender import Sender
from chairlift.batch.settings import BatchSettings
from chairlift.cli.terminal import CommandError, print_error
from chairlift.flags import read_settings

FINISHED_WITH_ERRORS = 3


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    settings = read_settings(BatchSettings, parser, arguments)
    try:
        with (
            closing(Backlog(read_lines(arguments.input))) as backlog,
            open_output(arguments.output, arguments.input, backlog) as output,
        ):
            work_through(settings, backlog, output)
    except JobError as error:
        raise CommandError(str(error)) from error
    except OSError as error:
        raise CommandError(f"{error.filename or arguments.output}: {error.strerror}") from error
    except sqlite3.OperationalError as error:
        raise CommandError(f"cannot keep a copy of the input in TMPDIR: {error}") from error
    return FINISHED_WITH_ERRORS if output.num_errors else 0


def work_through(settings: BatchSettings, backlog: Backlog, output: Output) -> None:
    num_earlier = output.num_records
    # `disable=None` shows it on a terminal alone.
    bar = tqdm(total=backlog.total, initial=num_earlier, unit=" requests", disable=None)

    def record(request: Request, response: Response | None, error: Error | None) -> None:
        output.write(request, response, error)
        bar.set_postfix_str(f"{output.num_errors} failed", refresh=False)
        bar.update()

    try:
        asyncio.run(Sender(settings, backlog, record).run())
    finally:
        bar.close()
        if first := output.first_error:
            print_error(f"the first failure is on line {first.line}: {first.message}")
        summary = f"{output.num_records - output.num_errors} succeeded, {output.num_errors} failed"
        if num_earlier:
            summary += f" ({num_earlier} from earlier runs)"
        if num_left := backlog.total - output.num_records:
            summary += f", {num_left} left: run the same command again to resume"
        print(summary, file=sys.stderr)
