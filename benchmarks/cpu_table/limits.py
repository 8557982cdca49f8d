"""The most output tokens a second that a machine's memory and arithmetic allow on a workload."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from chairlift.bench.workload import Workload
from gpu_worker.models.config import ModelConfig

# Weights and the cache can be kept in 16 bits even where the arithmetic is in float32.
FLOAT_BYTES = 2


class Rates(NamedTuple):
    """Bytes read and operations done in a second. A multiply-add is two operations."""

    bandwidth: float
    floats: float
    int8: float


class Step(NamedTuple):
    tokens: int  # Through the layers.
    sampled: int  # Through the head.
    pairs: int  # Of a query and a key that it sees.
    context: int  # Tokens whose keys and values are touched.


def ideal_steps(workload: Workload) -> Iterator[Step]:
    """A free seat is filled at once, and a prompt takes one step.

    A shared prefix is computed once in all, and read once in a step.
    """
    prefix = workload.shared_prefix
    waiting = deque(workload.lengths(workload.count))
    running: list[tuple[int, int, int]] = []  # Tokens cached, tokens in this step, output left.
    cached_prefix = 0
    while waiting or running:
        while waiting and len(running) < workload.concurrency:
            prompt, output = waiting.popleft()
            running.append((cached_prefix, prefix - cached_prefix + prompt, output))
            cached_prefix = prefix
        yield Step(
            tokens=sum(new for _, new, _ in running),
            sampled=len(running),
            pairs=sum(new * old + new * (new + 1) // 2 for old, new, _ in running),
            context=prefix + sum(old + new - prefix for old, new, _ in running),
        )
        running = [(old + new, 1, left - 1) for old, new, left in running if left > 1]


def limit(config: ModelConfig, workload: Workload, rates: Rates, int8: bool) -> float:
    """Each step takes the longer of its arithmetic and its reading. Attention is never int8."""
    in_layers, _ = config.count_parameters()
    in_head = config.vocab_size * config.hidden_size
    matmul_rate, weight_bytes = (rates.int8, 1) if int8 else (rates.floats, FLOAT_BYTES)
    # Keys and values, over all layers.
    head_numbers = 2 * config.num_hidden_layers * config.head_dim
    seconds, output_tokens = 0.0, 0
    for step in ideal_steps(workload):
        matmuls = 2 * (step.tokens * in_layers + step.sampled * in_head) / matmul_rate
        attention = 2 * step.pairs * config.num_attention_heads * head_numbers / rates.floats
        cache = step.context * config.num_key_value_heads * head_numbers * FLOAT_BYTES
        reading = ((in_layers + in_head) * weight_bytes + cache) / rates.bandwidth
        seconds += max(matmuls + attention, reading)
        output_tokens += step.sampled
    return output_tokens / seconds
