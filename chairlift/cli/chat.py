"""`chairlift chat`: a conversation, a line a turn."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from chairlift.cli.arguments import ClientSettings
from chairlift.cli.connection import Connection
from chairlift.cli.prompts import build_start, decode_input
from chairlift.cli.terminal import CommandError, one_line, print_error, print_text
from chairlift.flags import read_settings
from chairlift.v1 import inference_pb2 as api

HINT = "Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves."


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    with Connection(read_settings(ClientSettings, parser, arguments).address) as connection:
        model = connection.find_model(arguments.model)
        if not connection.has_chat_template(model):
            raise CommandError(
                f"{model} has no chat template: use `chairlift generate`, "
                "or serve it with --chat-template"
            )
        interactive = sys.stdin.isatty()
        if interactive:
            print(f"Chatting with {one_line(model)}.\n{HINT}")
        history: list[api.Message] = []
        for line in typed_lines() if interactive else sys.stdin.buffer:
            try:
                text = decode_input(line).strip()
                if text == "/exit":
                    break
                if text == "/clear":
                    history.clear()
                elif text:
                    question = api.Message(role="user", content=text)
                    reply = stream_reply(connection, build_start(arguments, [*history, question]))
                    if reply:
                        history += [question, api.Message(role="assistant", content=reply)]
            except CommandError as error:
                if not interactive:
                    raise
                print_error(str(error))
    return 0


def typed_lines() -> Iterator[bytes]:
    with suppress(ImportError):  # Python can be built without it.
        importlib.import_module("readline")  # Gives input() editing keys and a history.
    while True:
        print()
        try:
            yield input("> ").encode(errors="surrogateescape")
        except KeyboardInterrupt:
            # One that was meant for a reply can come just too late, and must not lose the chat.
            print("\n(Ctrl-D leaves)")
        except EOFError:
            print()
            return


def stream_reply(connection: Connection, start: api.Start) -> str:
    """Prints the reply as it comes. Returns it, or as much as came before Ctrl-C."""
    pieces = []
    try:
        with closing(connection.generate([start])) as events:
            for event in events:
                pieces.append(event.text)
                print_text(event.text)
                if event.HasField("error"):
                    raise CommandError(event.error.message)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        if any(pieces):
            print_text("\n")
    return "".join(pieces)
