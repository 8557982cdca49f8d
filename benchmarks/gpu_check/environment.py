"""Versions, the device, and the two rates that limit everything else."""

import os
import platform
from importlib.metadata import version

import torch

from benchmarks.gpu_check.check import BANDWIDTH, MATMUL_RATE, TERA, Check
from benchmarks.gpu_check.timing import random, seconds_of

PACKAGES = ("torch", "triton", "transformers", "grpcio", "protobuf")


def run(check: Check) -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    check.record("Versions", f"Python {platform.python_version()}, {versions}")
    check.record("Host", f"{platform.platform()}, {os.cpu_count()} cores")
    check.record("Device", "Triton's interpreter" if check.toy else describe_gpu())

    source = random(check, check.size(1 << 30, 1 << 20))
    target = torch.empty_like(source)
    seconds = seconds_of(check, lambda: target.copy_(source))
    check.record(BANDWIDTH, (source.nbytes + target.nbytes) / seconds / TERA, "TB/s")

    side = check.size(8192, 128)
    left, right = random(check, side, side), random(check, side, side)
    seconds = seconds_of(check, lambda: left @ right.T)
    check.record(MATMUL_RATE, 2 * side**3 / seconds / TERA, "TFLOP/s")


def describe_gpu() -> str:
    gpu = torch.cuda.get_device_properties(0)
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
        f"{gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    )
