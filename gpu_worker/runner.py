"""One step: a plan goes in, and the tokens that it draws come out."""

import time

import numpy as np
import torch

from chairlift.plan.v1.plan_pb2 import ModelInfo, Plan, Result
from chairlift.wire import pack
from gpu_worker.kernels.inputs import Step
from gpu_worker.models.decoder import Decoder
from gpu_worker.rows import Rows
from gpu_worker.sampler import Sampler


class Runner:
    def __init__(self, decoder: Decoder, model: ModelInfo) -> None:
        self.model = model
        self._decoder = decoder
        self._kernels = kernels = decoder.kernels
        config = decoder.config
        self._rows = Rows(model)
        self._sampler = Sampler(model.max_num_seqs, model.vocab_size, kernels.device)
        self._block_tables = torch.zeros(
            self._rows.table_shape, dtype=torch.int32, device=kernels.device
        )
        shape = model.num_blocks, model.block_size, config.num_key_value_heads, config.head_dim
        self._caches = [kernels.make_cache(*shape) for _ in decoder.layers]

    @torch.inference_mode()
    def run(self, plan: Plan) -> Result:
        started = time.perf_counter()
        self._sampler.join(plan.joins)
        columns = self._rows.apply(plan)
        tensors = (torch.from_numpy(c.astype(np.int32)).to(self._kernels.device) for c in columns)
        (
            token_ids, positions, slots, query_starts, context_lens, rows,
            sampled_tokens, sampled_rows, sampled_positions, table_cells, table_values,
        ) = tensors  # fmt: skip
        self._block_tables.view(-1)[table_cells] = table_values
        step = Step(positions, slots, query_starts, context_lens, rows, self._block_tables)
        tables = self._sampler.tables
        latest = tables.last_token_ids.index_select(0, (~token_ids).clamp_min(0))
        token_ids = torch.where(token_ids < 0, latest, token_ids)
        logits = self._decoder.forward(token_ids, step, self._caches, sampled_tokens)
        drawn = self._kernels.sample(logits, sampled_rows, sampled_positions, tables)
        return Result(
            step=plan.step,
            rows=pack(columns.sampled_rows),
            token_ids=pack(drawn.cpu().numpy()),
            logprobs=self._sampler.logprobs(logits, drawn, columns.sampled_rows),
            seconds=time.perf_counter() - started,
        )
