import pytest

from tests.support.oracle import assert_greedy, random_prompts
from tests.support.server import Server
from tests.support.streams import Stream, greedy

pytest.importorskip("triton")


def test_the_triton_kernels_give_transformers_tokens_through_the_whole_stack(tiny):
    flags = ["--device=cpu", "--kernels=triton", "--dtype=float32", "--max-num-batched-tokens=16"]
    prompts = random_prompts([3, 30, 17])
    with Server(tiny.folder, *flags) as server, Stream(server.stub) as stream:
        for id, prompt in zip("abc", prompts, strict=True):
            stream.start(id, greedy(8, token_ids=prompt))
        for id in "abc":
            stream.wait_for_end(id)
    assert_greedy(tiny.oracle, prompts, [stream.token_ids[id] for id in "abc"], 8)
