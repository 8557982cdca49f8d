"""How large the KV pool can be."""

import torch

from chairlift.errors import StartupError
from chairlift.plan.v1.plan_pb2 import ModelInfo
from chairlift.settings import WorkerSettings
from gpu_worker.host import free_memory
from gpu_worker.models.decoder import Decoder

# A host's memory has other users, so the pool takes this share of what is free.
HOST_SHARE = 1 / 3


def count_blocks(settings: WorkerSettings, model: ModelInfo, decoder: Decoder) -> int:
    config, device = decoder.config, decoder.kernels.device
    block = decoder.kernels.make_cache(
        1, model.block_size, config.num_key_value_heads, config.head_dim
    )
    block_bytes = config.num_hidden_layers * sum(pool.nbytes for pool in block)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        default = free - int((1 - settings.gpu_memory_utilization) * total)
    else:
        free = free_memory()
        default = int(HOST_SHARE * free)
    if settings.kv_cache_tokens is None:
        # Every row at full length can use no more than this.
        most_useful = model.max_num_seqs * -(-model.max_model_len // model.block_size)
        num_blocks = max(1, min(default // block_bytes, most_useful))
    else:
        num_blocks = -(-settings.kv_cache_tokens // model.block_size)
    if num_blocks * block_bytes > free:
        raise StartupError(
            f"a KV pool of {num_blocks * model.block_size} tokens needs "
            f"{num_blocks * block_bytes >> 20} MiB, and {free >> 20} MiB is free: "
            "lower --kv-cache-tokens or serve a smaller model"
        )
    return num_blocks
