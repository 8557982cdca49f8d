"""Log probabilities of drawn tokens and of prompts, from the logits before any sampling setting."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy.typing as npt
import torch
from torch import Tensor

from chairlift.plan.v1.plan_pb2 import Logprobs


class Ask(NamedTuple):
    """Whom the rows of one `compute_logprobs` call are for."""

    prompt_row: int | None  # None for the step's new tokens.
    indices: Sequence[int]  # Positions in that prompt, or places among the new tokens.
    counts: Sequence[int]  # How many alternatives each wants.


def compute_logprobs(logits: Tensor, token_ids: Tensor, ask: Ask) -> list[Tensor]:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = token_ids.clamp_min(0).long()[:, None]  # A failed row's token is -1.
    return [logprobs.gather(1, chosen), *logprobs.topk(min(max(ask.counts), logits.shape[1]))]


def read_logprobs(ask: Ask, arrays: Iterator[npt.NDArray[Any]]) -> Iterable[Logprobs]:
    """Takes from `arrays` the three that `compute_logprobs` gave for `ask`."""
    columns = [next(arrays).tolist() for _ in range(3)]
    return [
        Logprobs(
            index=index,
            logprob=chosen[0],
            top_token_ids=top_ids[:count],
            top_logprobs=top_logprobs[:count],
        )
        for index, count, chosen, top_logprobs, top_ids in zip(
            ask.indices, ask.counts, *columns, strict=True
        )
    ]
