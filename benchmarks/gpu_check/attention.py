"""Attention's speed at the large model's shape. Each case is first compared with the torch twin."""

import functools

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check import targets
from benchmarks.gpu_check.check import TERA, Check
from benchmarks.gpu_check.report import number
from benchmarks.gpu_check.steps import Batch, make_step
from benchmarks.gpu_check.timing import model_config, random, seconds_of, triton_kernels
from gpu_worker.kernels.reference import FLOAT8, Kernels

# Rounding to bfloat16 alone gives about 0.003.
TOLERANCE = 0.02
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}

DECODE: Batch = [(1, 4096)] * 64
PREFILL: Batch = [(4096, 4096)]
MIXED: Batch = [(1, 300)] * 512 + [(200, 200)] * 16
MEMORY_BOUND: dict[str, Batch] = {
    targets.DECODE: DECODE,
    "Decode attention, batch 50, context 4,096": [(1, 4096)] * 50,
    "Decode attention, batch 1, context 32,768": [(1, 32_768)],
    "Decode attention, batch 1,024, context 300": [(1, 300)] * 1024,
    "Decode attention, 255 of 512 and 1 of 65,536": [(1, 512)] * 255 + [(1, 65_536)],
    "Mixed attention, 512 decodes and 16 prompts": MIXED,
}


class Case:
    def __init__(self, check: Check, batch: Batch, cache_dtype: torch.dtype | None = None) -> None:
        if check.toy:
            batch = [(min(count, 64), 64) for count, _ in (batch[0], *batch[1:][-1:])]
        config = model_config(check)
        self._check = check
        self._kernels = triton_kernels(check, cache_dtype)
        step, cache = make_step(check, self._kernels, batch)
        queries = random(check, len(step.positions), config.num_attention_heads, config.head_dim)
        self.queries = queries
        self._attend = functools.partial(self._kernels.attend, queries, cache, step, 0)
        self._expected = Kernels.attend(self._kernels, queries, cache, step, 0).float()
        token_bytes = sum(pool[0, :, 0].nbytes for pool in cache)
        self.num_bytes = token_bytes * sum(context for _, context in batch) + 2 * queries.nbytes
        pairs = sum(count * (context - (count - 1) / 2) for count, context in batch)
        self.flops = 4 * pairs * queries[0].numel()

    def seconds(self) -> float:
        error = float((self._attend() - self._expected).norm() / self._expected.norm())
        assert error < TOLERANCE, f"attention differs from its twin by {error:.3g}"
        return seconds_of(self._check, self._attend)


def run(check: Check) -> None:
    with check.attempt():
        measure_prefill(check)
    for name, batch in MEMORY_BOUND.items():
        with check.attempt():
            measure_bandwidth(check, name, Case(check, batch))
    if check.has_fp8:
        with check.attempt():
            measure_bandwidth(check, f"{targets.DECODE}, fp8", Case(check, DECODE, FLOAT8))


def measure_bandwidth(check: Check, name: str, case: Case) -> None:
    rate = case.num_bytes / case.seconds()
    check.record(name, rate / TERA, "TB/s", limit=check.bytes_per_second / TERA)


def measure_prefill(check: Check) -> None:
    case = Case(check, PREFILL)
    rate = case.flops / case.seconds() / TERA
    limit = check.flops_per_second / TERA
    check.record("Prefill attention, 4,096 tokens", rate, "TFLOP/s", limit)
    seconds, backend = min(time_sdpa(check, case.queries))
    best = case.flops / seconds / TERA
    baseline = f"{backend} {number(best)} TFLOP/s"
    check.record(targets.PREFILL, 100 * rate / best, limit=100 * limit / best, baseline=baseline)


def time_sdpa(check: Check, queries: torch.Tensor) -> list[tuple[float, str]]:
    """Each backend on unpaged keys, with KV heads shared and repeated: not all take both."""
    tokens, heads, head_dim = queries.shape
    queries = queries.transpose(0, 1)[None].contiguous()
    timings = []
    for kv_heads in (model_config(check).num_key_value_heads, heads):
        keys, values = random(check, 2, 1, kv_heads, tokens, head_dim)
        causal = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        work = functools.partial(causal, queries, keys, values, enable_gqa=kv_heads < heads)
        for name, backend in BACKENDS.items():
            try:
                with sdpa_kernel(backend):
                    timings.append((seconds_of(check, work), name))
                print(f"SDPA {name}, {kv_heads} KV heads: {timings[-1][0] * 1e6:.0f} us")
            except RuntimeError as error:
                print(f"SDPA {name}, {kv_heads} KV heads: {error}")
    return timings
