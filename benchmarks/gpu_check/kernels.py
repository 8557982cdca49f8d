"""The fused kernels, sampling and fp8 linears, on one row and on a full batch."""

import functools
from collections.abc import Callable

import torch

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.report import number
from benchmarks.gpu_check.steps import make_step
from benchmarks.gpu_check.timing import DTYPE, model_config, random, seconds_of, triton_kernels
from chairlift.plan.v1.plan_pb2 import Join, Sampling
from gpu_worker.device import Device
from gpu_worker.kernels.inputs import Rotary
from gpu_worker.kernels.reference import Kernels, MakeLinear
from gpu_worker.models.rope import cos_sin_table
from gpu_worker.quantization.fp8 import fp8_linears
from gpu_worker.sampler import Sampler

MICRO = 1e-6
CONTEXT = 32
SAMPLINGS = {
    "greedy": Sampling(temperature=0, top_p=1, repetition_penalty=1),
    "temperature": Sampling(temperature=0.8, top_p=1, repetition_penalty=1),
    "top-p": Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1),
    "all settings": Sampling(
        temperature=0.8, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.1
    ),
}

Work = Callable[[], object]


def run(check: Check) -> None:
    for rows in (1, check.size(1024, 2)):
        bench = Bench(check, rows)
        for measure in (bench.rowwise, bench.rotary, bench.sampling, bench.linears):
            with check.attempt():
                measure()


class Bench:
    def __init__(self, check: Check, rows: int) -> None:
        self._check, self._rows = check, rows
        self._config = model_config(check)
        self._kernels = triton_kernels(check)

    def rowwise(self) -> None:
        kernels, twins = self._kernels, Kernels(self._kernels.device, DTYPE)
        x, residual = (self._random(self._config.hidden_size) for _ in range(2))
        inputs = x, residual, torch.ones_like(x[0]), self._config.rms_norm_eps
        ours, twin = (functools.partial(each.add_norm, *inputs) for each in (kernels, twins))
        self._time("Add and RMSNorm", ours, 4 * x.nbytes, ("torch", twin))
        wide = self._random(2 * self._config.intermediate_size)
        ours, twin = (functools.partial(each.gate, wide) for each in (kernels, twins))
        self._time("Gated activation", ours, 1.5 * wide.nbytes, ("torch", twin))

    def rotary(self) -> None:
        config = self._config
        step, cache = make_step(self._check, self._kernels, [(1, CONTEXT)] * self._rows)
        cos_sin = cos_sin_table(config, CONTEXT).to(self._check.device)
        rotary = Rotary(config.num_attention_heads, cos_sin, None, None, config.rms_norm_eps)
        heads = config.num_attention_heads + 2 * config.num_key_value_heads
        qkv = self._random(heads * config.head_dim)
        work = functools.partial(self._kernels.rotate_and_store, qkv, rotary, cache, step)
        self._time("Rotary and KV write", work, 2 * qkv.nbytes)

    def sampling(self) -> None:
        logits = 3 * self._random(self._config.vocab_size)
        rows = torch.arange(self._rows, dtype=torch.int32, device=self._check.device)
        sampler = Sampler(self._rows, self._config.vocab_size, Device(self._check.device))
        work = functools.partial(self._kernels.sample, logits, rows, rows, sampler.tables)
        for name, sampling in SAMPLINGS.items():
            sampler.join([Join(row=row, sampling=sampling) for row in range(self._rows)])
            baseline = ("argmax", functools.partial(logits.argmax, 1)) if name == "greedy" else None
            self._time(f"Sampling, {name}", work, logits.nbytes, baseline)

    def linears(self) -> None:
        """A layer's four together, whose weights are too large to stay in the GPU's cache."""
        if not self._check.has_fp8:
            return
        config = self._config
        hidden, wide = config.hidden_size, config.intermediate_size
        qkv = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
        shapes = [(qkv, hidden), (hidden, hidden), (2 * wide, hidden), (hidden, wide)]
        weights = [random(self._check, *shape) for shape in shapes]
        inputs = [self._random(weight.shape[1]) for weight in weights]

        def layer(make_linear: MakeLinear) -> Work:
            linears = [make_linear(weight, None) for weight in weights]
            return lambda: [linear(x) for linear, x in zip(linears, inputs, strict=True)]

        size = sum(weight.numel() for weight in weights)
        ours, plain = layer(fp8_linears(self._kernels)), layer(self._kernels.make_linear)
        # Two operations for each weight and row, at twice the rate of bfloat16.
        self._time("A layer's linears, fp8", ours, size, ("bf16", plain), size * self._rows)

    def _random(self, width: int) -> torch.Tensor:
        return random(self._check, self._rows, width)

    def _time(
        self,
        name: str,
        work: Work,
        num_bytes: float,
        baseline: tuple[str, Work] | None = None,
        flops: float = 0,
    ) -> None:
        check = self._check
        seconds = seconds_of(check, work)
        least = max(num_bytes / check.bytes_per_second, flops / check.flops_per_second)
        other = (
            f"{baseline[0]} {number(seconds_of(check, baseline[1]) / MICRO)}" if baseline else ""
        )
        check.record(f"{name}, batch {self._rows:,}", seconds / MICRO, "us", least / MICRO, other)
