"""Compiles Llama-3.1-8B's launches for an H100 and prints what came of them, as JSON.

A process either interprets kernels or compiles them, so test_offline.py runs this in another.
"""

import json

import torch

from gpu_worker.kernels.gpu.kernels import WARM_UP_SHAPES, TritonKernels
from gpu_worker.kernels.gpu.offline import use_stand_in
from gpu_worker.kernels.inputs import Rotary, Step

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
META = torch.device("meta")  # Reading a meta tensor on the host raises.


def launch(kernels, tokens, sequences, table_width=512, window=0):
    sizes = [tokens, tokens, sequences + 1, sequences, sequences]
    columns = torch.empty(sum(sizes), dtype=torch.int32, device=META).split(sizes)
    step = Step(*columns, columns[0].new_empty(sequences, table_width))
    cache = kernels.make_cache(100_000, 16, KV_HEADS, HEAD_DIM)
    qkv = cache.keys.new_empty(tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
    rotary = Rotary(HEADS, torch.empty(8192, HEAD_DIM, device=META), None, None, 1e-5)
    kernels.attend(kernels.rotate_and_store(qkv, rotary, cache, step), cache, step, window)


def main():
    binaries = use_stand_in(90)
    kernels = TritonKernels(META, torch.bfloat16)
    for tokens, sequences in WARM_UP_SHAPES:
        launch(kernels, tokens, sequences)
    warm = [
        {"name": binary.name, "spilled_bytes": binary.spilled_bytes, "sass": binary.sass}
        for binary in binaries
    ]
    for tokens in (1, 2, 7, 16, 33, 64, 256, 1000, 8192):
        for sequences in (1, 3, 16, 256, 1024):
            launch(kernels, tokens, sequences, table_width=tokens, window=sequences - 1)
    print(json.dumps({"warm": warm, "later": [binary.name for binary in binaries[len(warm) :]]}))


if __name__ == "__main__":
    main()
