"""From settings to a runner: the device, the types, the weights and the limits."""

import time
from typing import NamedTuple

import structlog
import torch

from chairlift.errors import StartupError
from chairlift.model_files import ModelFiles
from chairlift.plan.v1.plan_pb2 import Join, ModelInfo, Plan, Sampling
from chairlift.settings import WorkerSettings
from chairlift.wire import pack
from gpu_worker.kernels.reference import Kernels
from gpu_worker.memory import count_blocks
from gpu_worker.models.config import ModelConfig, parse_config
from gpu_worker.models.decoder import Decoder
from gpu_worker.models.rope import context_limit
from gpu_worker.models.weights import Checkpoint, RandomWeights, Weights
from gpu_worker.runner import Runner

log = structlog.get_logger()


class Limits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int


DEFAULT_LIMITS = {
    # A CPU is at full speed by 256 tokens, and a longer step only stalls the running streams.
    "cpu": Limits(max_num_seqs=64, max_num_batched_tokens=256, block_size=32),
    "cuda": Limits(max_num_seqs=256, max_num_batched_tokens=8192, block_size=16),
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_runner(settings: WorkerSettings) -> Runner:
    started = time.perf_counter()
    device = _choose_device(settings.device)
    files = ModelFiles.locate(settings.model, settings.revision)
    config = parse_config(files.read_json("config.json"))
    kernels = _make_kernels(settings.kernels, device, _choose_dtype(settings.dtype, config, device))
    defaults = DEFAULT_LIMITS[device.type]
    model = ModelInfo(
        name=settings.served_model_name or settings.model,
        source=files.source,
        revision=files.revision,
        vocab_size=config.vocab_size,
        max_model_len=_choose_max_model_len(settings.max_model_len, config),
        max_num_seqs=settings.max_num_seqs or defaults.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or defaults.max_num_batched_tokens,
        block_size=settings.block_size or defaults.block_size,
    )
    log.info("loading", model=model.name, device=device.type, dtype=str(kernels.dtype))
    weights: Weights = (
        RandomWeights(device, kernels.dtype)
        if settings.load_format == "dummy"
        else Checkpoint(files)
    )
    decoder = Decoder(config, weights, kernels, model.max_model_len)
    model.num_blocks = count_blocks(settings, model, decoder)
    runner = Runner(decoder, model)
    log.info("warming up", note="the first start compiles kernels, and later ones reuse them")
    _warm_up(runner)
    log.info(
        "loaded",
        seconds=round(time.perf_counter() - started, 1),
        max_model_len=model.max_model_len,
        kv_cache_tokens=model.num_blocks * model.block_size,
    )
    return runner


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} sees no GPU")
    return torch.device("cuda", torch.cuda.current_device())


def _choose_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    stored = DTYPES.get(config.dtype, torch.float32)
    # A GPU's matrix units are many times faster on 16 bits.
    return torch.bfloat16 if device.type == "cuda" and stored == torch.float32 else stored


def _choose_max_model_len(asked: int | None, config: ModelConfig) -> int:
    limit = context_limit(config)
    if asked is not None and asked > limit:
        raise StartupError(f"--max-model-len {asked} is past the model's context of {limit} tokens")
    return asked or limit


def _make_kernels(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    # Each compiler is slow to import, and only one is needed.
    if name == "torch":
        return Kernels(device, dtype)
    if device.type == "cpu":
        if name == "auto":
            from gpu_worker.kernels.cpu.kernels import CpuKernels

            return CpuKernels(device, dtype)
        from gpu_worker.kernels.gpu.interpreter import use_interpreter

        use_interpreter()
    from gpu_worker.kernels.gpu.kernels import TritonKernels

    return TritonKernels(device, dtype)


def _warm_up(runner: Runner) -> None:
    """One token through every kernel, so that no request waits for a compiler."""
    zero = pack([0])
    join = Join(prompt=zero, sampling=Sampling(repetition_penalty=1))
    runner.run(
        Plan(
            joins=[join],
            block_rows=zero,
            block_indices=zero,
            block_ids=zero,
            rows=zero,
            num_tokens=pack([1]),
        )
    )
