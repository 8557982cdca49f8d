"""One step: a plan is launched, and later its tokens are collected."""

import time
from typing import NamedTuple

import numpy as np

from chairlift.plan.v1.plan_pb2 import ModelInfo, Plan, Result
from chairlift.wire import Column, pack
from gpu_worker.device import Device, Download
from gpu_worker.forward import Forward
from gpu_worker.logprobs import compute_logprobs, read_logprobs
from gpu_worker.models.decoder import Decoder
from gpu_worker.rows import Rows, StepColumns
from gpu_worker.sampler import Sampler


class Launched(NamedTuple):
    step: int
    time: float
    rows: Column  # Those that draw a token.
    num_logprobs: Column  # For each of them, or -1.
    download: Download  # The tokens, and then what `compute_logprobs` gave.


class Runner:
    def __init__(
        self, decoder: Decoder, model: ModelInfo, device: Device, use_graphs: bool
    ) -> None:
        self.model = model
        self.decoder = decoder
        self.device = device
        self._rows = Rows(model)
        self._sampler = Sampler(model.max_num_seqs, model.vocab_size, device)
        self.forward = Forward(decoder, model, device, self._sampler.tables, use_graphs)
        self._last_collected = 0.0

    def follow(self, plan: Plan) -> StepColumns[Column]:
        """Brings the rows up to date, and says what the step must compute."""
        self._sampler.join(plan.joins)
        return self._rows.apply(plan)

    def launch(self, plan: Plan) -> Launched:
        """Queues the step's work on the device, and does not wait for it."""
        started = time.perf_counter()
        columns = self.follow(plan)
        staged = self.forward.stage(columns)
        self.forward.run_decoder(staged)
        rows = columns.sampled_rows
        num_logprobs = self._sampler.num_logprobs[rows]
        outputs = []
        if np.count_nonzero(num_logprobs >= 0):
            token_ids, logits = self.forward.draw_with_logits(staged, len(rows))
            outputs = [token_ids, *compute_logprobs(logits, token_ids, num_logprobs, self.device)]
        elif len(rows):
            outputs = [self.forward.draw(staged, len(rows))]
        return Launched(plan.step, started, rows, num_logprobs, self.device.download(outputs))

    def collect(self, launched: Launched) -> Result:
        """Call in the order of launching, once the download is done."""
        now = time.perf_counter()
        seconds = now - max(launched.time, self._last_collected)
        self._last_collected = now
        token_ids, *logprobs = [t.numpy() for t in launched.download.tensors] or [np.empty(0)]
        return Result(
            step=launched.step,
            rows=pack(launched.rows),
            token_ids=pack(token_ids),
            logprobs=read_logprobs(logprobs, launched.num_logprobs),
            seconds=seconds,
        )

    def run(self, plan: Plan) -> Result:
        launched = self.launch(plan)
        while not launched.download.is_done():
            pass
        return self.collect(launched)
