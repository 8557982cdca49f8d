"""The `chairlift` command. It starts roles with `python -m`, and imports none of them."""

import importlib
import io
import os
import signal
import sys

from chairlift.cli.arguments import build_parser
from chairlift.cli.roles import ROLE_MODULES, become_role
from chairlift.cli.terminal import CommandError, print_error


def main() -> int:
    if len(sys.argv) > 1 and sys.argv[1] in ROLE_MODULES:
        become_role(sys.argv[1], sys.argv[2:])
    arguments = build_parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported late, so that no command waits for another's libraries.
        command = importlib.import_module(f"chairlift.cli.{arguments.command}")
        status: int = command.run(arguments.parser, arguments)
    except CommandError as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
