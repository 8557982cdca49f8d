"""Turns the flags that `chat` and `generate` share, and their input, into requests."""

import argparse
import io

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
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise CommandError(f"standard input is not UTF-8 text: {error}") from error
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""
