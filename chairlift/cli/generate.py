"""`chairlift generate`: runs prompts together, and prints the replies in the prompts' order."""

import argparse
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing

from chairlift.cli.arguments import ClientSettings
from chairlift.cli.connection import Connection
from chairlift.cli.prompts import build_start, decode_input
from chairlift.cli.terminal import CommandError, print_error, print_text
from chairlift.flags import read_settings
from chairlift.v1 import inference_pb2 as api


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.prompts.count("-") > 1:
        parser.error("standard input holds one prompt, so - can be given once")
    if arguments.raw and arguments.system is not None:
        parser.error("--system needs the chat template, which --raw leaves out")
    with Connection(read_settings(ClientSettings, parser, arguments).address) as connection:
        model = connection.find_model(arguments.model)
        raw = arguments.raw or not connection.has_chat_template(model)
        if raw and arguments.system is not None:
            raise CommandError(f"--system needs a chat template, and {model} has none")
        starts = []
        for position, prompt in enumerate(arguments.prompts, 1):
            text = decode_input(sys.stdin.buffer.read()) if prompt == "-" else prompt
            if not text:
                raise CommandError(f"prompt {position} is empty")
            messages = [api.Message(role="user", content=text)]
            starts.append(build_start(arguments, text if raw else messages))
        with closing(connection.generate(starts)) as events:
            return print_replies(in_order(events), len(starts))


def in_order(events: Iterable[api.Event]) -> Iterator[api.Event]:
    """Passes the first unfinished generation's events on as they come, and holds the others."""
    held: defaultdict[int, deque[api.Event]] = defaultdict(deque)
    current = 0
    for arrival in events:
        held[int(arrival.id)].append(arrival)
        while held[current]:
            event = held[current].popleft()
            yield event
            if event.WhichOneof("end"):
                del held[current]
                current += 1


def print_replies(events: Iterable[api.Event], count: int) -> int:
    num_finished = 0
    for event in events:
        print_text(event.text)
        if event.WhichOneof("end"):
            position = int(event.id) + 1
            print_text("\n" if position == count else "\n\n")
            num_finished += event.HasField("finish")
            if event.HasField("error"):
                print_error(f"prompt {position}: {event.error.message}")
    return 0 if num_finished == count else 1
