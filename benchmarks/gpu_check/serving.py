"""The speed of the whole server, as a client sees it."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from benchmarks.gpu_check import targets
from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.server import Lengths, Server, serve
from benchmarks.shapes import LLAMA_1B, LLAMA_8B
from gpu_worker.models.config import parse_config

ONE_STREAM: Lengths = [(32, 512)]
THROUGHPUT: Lengths = [(200, 200)] * 1024
# More than the batch holds, so that it is full for most of the run.
FP8_THROUGHPUT: Lengths = [(128, 128)] * 3072
SAMPLE_SECONDS = 0.1
# The share of a load, at each end, in which the batch is filling or draining.
RAMP = 0.15


def large_model(check: Check) -> None:
    with serve(check, LLAMA_8B) as server:
        check.record("Launch to first token, first start", server.launch_seconds, "s")
        server.settle()
        with check.attempt():
            measure(check, server, targets.ONE_STREAM, ONE_STREAM)
        with check.attempt():
            measure_under_watch(check, server, targets.THROUGHPUT, targets.BUSY)
    with serve(check, LLAMA_8B) as server:
        check.record(targets.LAUNCH, server.launch_seconds)


def large_model_in_fp8(check: Check) -> None:
    if not check.has_fp8:
        return
    with serve(check, LLAMA_8B, "--quantization", "fp8", "--kv-cache-dtype", "fp8") as server:
        server.settle()
        measure(check, server, targets.FP8_THROUGHPUT, FP8_THROUGHPUT, itemsize=1)
        measure(check, server, "One stream, fp8", ONE_STREAM, itemsize=1)


def small_model(check: Check) -> None:
    with serve(check, LLAMA_1B) as server:
        server.settle()
        measure(check, server, f"1B: {targets.ONE_STREAM}", ONE_STREAM)
        measure_under_watch(check, server, f"1B: {targets.THROUGHPUT}", f"1B: {targets.BUSY}")


def measure(check: Check, server: Server, name: str, lengths: Lengths, itemsize: int = 2) -> None:
    lengths = check.size(lengths, [(8, 8)] * min(len(lengths), 4))
    served = server.load(lengths)
    limit = served.output_tokens / least_seconds(check, server, lengths, itemsize)
    check.record(name, served.output_tokens_per_s, "tokens/s", limit)


def measure_under_watch(check: Check, server: Server, name: str, busy_name: str) -> None:
    """The driver's figure: the share of time in which any kernel is running."""
    samples = []
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(measure, check, server, name, THROUGHPUT)
        while not load.done():
            samples.append(psutil.cpu_percent() if check.toy else torch.cuda.utilization(0))
            time.sleep(SAMPLE_SECONDS)
        load.result()
    print(f"Busy, every {SAMPLE_SECONDS} s: {samples}")
    ramp = int(RAMP * len(samples))
    check.record(busy_name, statistics.fmean(samples[ramp : len(samples) - ramp]), "%", limit=100)


def least_seconds(check: Check, server: Server, lengths: Lengths, itemsize: int = 2) -> float:
    """The matmuls, bound by arithmetic or by reading the weights, and then reading the KV cache."""
    config = parse_config(server.config)
    in_layers, _ = config.count_parameters()
    in_head = config.vocab_size * config.hidden_size
    prompts, outputs = zip(*lengths, strict=True)
    # The matrix units take 8-bit numbers at twice the rate. The head stays in 16 bits.
    flops = in_layers * itemsize * (sum(prompts) + sum(outputs)) + 2 * in_head * sum(outputs)
    weight_bytes = max(outputs) * (in_layers * itemsize + 2 * in_head)
    token_size = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    kv_bytes = token_size * itemsize * sum(out * (prompt + out / 2) for prompt, out in lengths)
    matmul_seconds = max(flops / check.flops_per_second, weight_bytes / check.bytes_per_second)
    return float(matmul_seconds + kv_bytes / check.bytes_per_second)
