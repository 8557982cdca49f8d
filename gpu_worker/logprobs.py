"""Log probabilities of drawn tokens, from the logits before any sampling setting.

`counts` has an entry for each row of logits: how many alternatives it wants, or -1 for no report.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from chairlift.plan.v1.plan_pb2 import Logprobs
from chairlift.wire import Column
from gpu_worker.device import Device


def compute_logprobs(
    logits: Tensor, token_ids: Tensor, counts: Column, device: Device
) -> list[Tensor]:
    most = int(counts.max())
    wanted = device.upload(np.flatnonzero(counts >= 0).astype(np.int32))
    logprobs = logits.index_select(0, wanted).log_softmax(-1, dtype=torch.float32)
    # A failed row's token is -1.
    chosen = token_ids.index_select(0, wanted).clamp_min(0).long()[:, None]
    return [logprobs.gather(1, chosen), *logprobs.topk(min(most, logits.shape[1]))]


def read_logprobs(computed: list[npt.NDArray[Any]], counts: Column) -> list[Logprobs]:
    if not computed:
        return []
    indices = np.flatnonzero(counts >= 0).tolist()
    return [
        Logprobs(
            index=index,
            logprob=chosen[0],
            top_token_ids=top_ids[: counts[index]],
            top_logprobs=top_logprobs[: counts[index]],
        )
        for index, chosen, top_logprobs, top_ids in zip(
            indices, *(array.tolist() for array in computed), strict=True
        )
    ]
