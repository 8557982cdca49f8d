"""The load client. One gRPC stream carries every request, so a step's tokens are one message."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import grpc
import numpy as np

from chairlift.v1 import inference_pb2 as api
from chairlift.v1.inference_pb2_grpc import InferenceStub

# For each request, the tokens in its prompt and in its output.
Lengths = Sequence[tuple[int, int]]

# No two loads have the same prompts, so none is helped by a cache.
_seeds = itertools.count()


class Served(NamedTuple):
    output_tokens: int
    seconds: float
    first_token_seconds: float

    @property
    def rate(self) -> float:
        return self.output_tokens / self.seconds


def send_load(address: str, vocab_size: int, lengths: Lengths) -> Served:
    """Sends all the requests at once, greedy and streamed, and waits for every token."""
    draw = np.random.default_rng(next(_seeds)).integers
    starts = (
        api.Start(
            token_ids=draw(vocab_size, size=prompt).tolist(),
            max_tokens=output,
            ignore_eos=True,
            sampling=api.Sampling(temperature=0),
        )
        for prompt, output in lengths
    )
    requests = [api.GenerateRequest(id=str(i), start=start) for i, start in enumerate(starts)]
    tokens, first_token_seconds = 0, 0.0
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        started = time.perf_counter()
        for response in InferenceStub(channel).Generate(iter(requests)):
            seconds = time.perf_counter() - started
            first_token_seconds = first_token_seconds or seconds
            for event in response.events:
                if event.HasField("error"):
                    raise RuntimeError(f"request {event.id} failed: {event.error.message}")
                tokens += len(event.token_ids)
    expected = sum(output for _, output in lengths)
    assert tokens == expected, f"{tokens} tokens came, and {expected} were asked for"
    return Served(tokens, seconds, first_token_seconds)
