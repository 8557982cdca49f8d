"""Each row's sampling settings and state, and the log probabilities of what is drawn."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chairlift.plan.v1.plan_pb2 import Join, Logprobs
from chairlift.wire import MAX_LOGIT_BIASES, Column, pack, unpack
from gpu_worker.kernels.inputs import SamplingTables

# Below this temperature, dividing the logits only amplifies their rounding.
MIN_TEMPERATURE = 1e-5
MIN_LOGPROB = -9999.0  # JSON has no infinity.
FLOAT_SETTINGS = (
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
)  # fmt: skip


class Sampler:
    def __init__(self, num_rows: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        # Settings are edited on the host, and go to the device together.
        self._floats = np.zeros((len(FLOAT_SETTINGS), num_rows), np.float32)
        self._ints = np.zeros((2, num_rows), np.int32)
        self._seeds = np.zeros((num_rows, 2), np.int32)
        self._mirrors = [
            (host, torch.tensor(host, device=device))
            for host in (self._floats, self._ints, self._seeds)
        ]
        floats, ints, seeds = (tensor for _, tensor in self._mirrors)
        self._num_logprobs = np.full(num_rows, -1)
        self.tables = SamplingTables(
            **dict(zip(FLOAT_SETTINGS, floats, strict=True)),
            top_k=ints[0],
            num_biases=ints[1],
            seeds=seeds,
            bias_token_ids=ints.new_empty(num_rows, MAX_LOGIT_BIASES),
            bias_values=floats.new_empty(num_rows, MAX_LOGIT_BIASES),
            token_counts=ints.new_empty(num_rows, vocab_size),
            last_token_ids=ints.new_zeros(num_rows),
        )

    def join(self, joins: Sequence[Join]) -> None:
        for join in joins:
            self._set_row(join)
        if joins:
            for host, tensor in self._mirrors:
                tensor.copy_(torch.from_numpy(host))

    def logprobs(self, logits: Tensor, token_ids: Tensor, rows: Column) -> list[Logprobs]:
        """For those of `rows` that asked, from the logits before any sampling setting."""
        counts = self._num_logprobs[rows]
        indices = np.flatnonzero(counts >= 0)
        if not len(indices):
            return []
        wanted = torch.from_numpy(indices).to(self._device)
        logprobs = logits[wanted].float().log_softmax(-1).clamp_min(MIN_LOGPROB)
        chosen = logprobs.gather(1, token_ids[wanted, None].clamp_min(0).long())[:, 0].tolist()
        top_logprobs, top_ids = logprobs.topk(min(int(counts.max()), self._vocab_size))
        return [
            Logprobs(
                index=index,
                logprob=chosen[place],
                top_token_ids=top_ids[place, : counts[index]].tolist(),
                top_logprobs=top_logprobs[place, : counts[index]].tolist(),
            )
            for place, index in enumerate(indices.tolist())
        ]

    def _set_row(self, join: Join) -> None:
        row, sampling, tables = join.row, join.sampling, self.tables
        self._floats[:, row] = [getattr(sampling, name) for name in FLOAT_SETTINGS]
        # These leave only the likeliest token, and greedy settles a tie the same each time.
        if (
            sampling.temperature < MIN_TEMPERATURE
            or sampling.top_k == 1
            or sampling.top_p <= 1 / self._vocab_size
        ):
            self._floats[FLOAT_SETTINGS.index("temperature"), row] = 0
        self._ints[:, row] = min(sampling.top_k, self._vocab_size), len(sampling.logit_bias)
        identity = pack([sampling.seed, join.choice_index], "<i8")
        self._seeds[row] = unpack(hashlib.blake2b(identity, digest_size=8).digest())
        self._num_logprobs[row] = sampling.logprobs if sampling.HasField("logprobs") else -1
        if sampling.logit_bias:
            token_ids, values = zip(*sampling.logit_bias.items(), strict=True)
            tables.bias_token_ids[row, : len(values)] = torch.tensor(token_ids)
            tables.bias_values[row, : len(values)] = torch.tensor(values)
        if (
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        ):
            counts = 2 * np.bincount(unpack(join.output), minlength=self._vocab_size)
            counts[unpack(join.prompt)] += 1
            tables.token_counts[row] = torch.from_numpy(counts)
