"""Turns the flags that `chat` and `generate` share, and their input, into requests."""

import argparse

from chairlift.cli.arguments import SAMPLING_FLAGS
from chairlift.cli.terminal import CommandError
from chairlift.v1 import inference_pb2 as api


def build_start(arguments: argparse.Namespace, prompt: str | list[api.Message]) -> api.Start:
    start = api.Start(
        model=arguments.model,
        max_tokens=arguments.max_tokens,
        stop=arguments.stop,
        sampling=api.Sampling(**{name: getattr(arguments, name) for name in SAMPLING_FLAGS}),
    )
    if isinstance(prompt, str):
        start.text = prompt
        return start
    if arguments.system is not None:
        start.messages.add(role="system", content=arguments.system)
    start.messages.extend(prompt)
    return start


def decode_input(data: bytes) -> str:
    """The same text, whichever byte order mark and line ends an editor has given it."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").strip("\r\n")
    except UnicodeDecodeError as error:
        raise CommandError(f"standard input is not UTF-8 text: {error}") from error
