"""Chairlift against transformers' padded batches, on the same skewed lengths."""

import math
import random
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check import targets
from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.report import number
from benchmarks.gpu_check.server import Lengths, serve
from benchmarks.gpu_check.serving import least_seconds
from benchmarks.gpu_check.timing import DTYPE
from benchmarks.shapes import LLAMA_8B

BATCH_SIZE = 64
MEAN_PROMPT, MEAN_OUTPUT = 200, 128
# The load is one batch's lengths this many times over. Static batches run one after another and
# would all take as long, so only one is timed.
REPEATS = 16


def run(check: Check) -> None:
    batch = skewed_lengths(*check.size((BATCH_SIZE, MEAN_PROMPT, MEAN_OUTPUT), (4, 8, 4)))
    lengths = [*batch] * check.size(REPEATS, 2)
    with serve(check, LLAMA_8B) as server:
        server.settle()
        served = server.load(lengths)
    rate = served.output_tokens_per_s
    limit = served.output_tokens / least_seconds(check, server, lengths)
    check.record("Skewed lengths, bf16", rate, "tokens/s", limit)
    static = static_rate(check, server.config, batch)
    baseline = f"transformers {number(static)} tokens/s, batch {len(batch)}"
    check.record(targets.AGAINST_STATIC, rate / static, "", limit / static, baseline)


def skewed_lengths(count: int, mean_prompt: int, mean_output: int) -> Lengths:
    """Evenly spaced quantiles of two exponential distributions, paired at random."""
    quantiles = [-math.log((place + 0.5) / count) for place in range(count)]
    shuffled = random.Random(0).sample(quantiles, count)
    return [
        (math.ceil(mean_prompt * first), math.ceil(mean_output * second))
        for first, second in zip(quantiles, shuffled, strict=True)
    ]


def static_rate(check: Check, config: dict[str, Any], batch: Lengths) -> float:
    """Wanted tokens a second. Every row is padded to the longest prompt and the longest output."""
    # cuDNN builds a plan for each new length, which would slow the baseline at every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device(check.device):
        shape = AutoConfig.for_model(**config, eos_token_id=None, bos_token_id=None)
        model = AutoModelForCausalLM.from_config(shape, dtype=DTYPE).eval()  # type: ignore[no-untyped-call]
    prompts, outputs = zip(*batch, strict=True)
    width = max(prompts)
    token_ids = torch.randint(config["vocab_size"], (len(batch), width), device=check.device)
    mask = (torch.arange(width) >= width - torch.tensor(prompts)[:, None]).long().to(check.device)

    def generate(num_tokens: int) -> float:
        started = time.perf_counter()
        rows = model.generate(
            token_ids, attention_mask=mask, max_new_tokens=num_tokens, do_sample=False
        ).cpu()
        assert rows.shape[1] == width + num_tokens
        return time.perf_counter() - started

    generate(2)
    return float(sum(outputs) / generate(max(outputs)))
