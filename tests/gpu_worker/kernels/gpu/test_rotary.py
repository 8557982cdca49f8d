import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_worker.kernels.gpu.kernels import TritonKernels
from gpu_worker.kernels.inputs import KVCache
from gpu_worker.kernels.reference import Kernels
from tests.gpu_worker.kernels.gpu.cases import CAN_CACHE_FLOAT8, DEVICE, DTYPES, Case, assert_close


def make_inputs(case, normed=False):
    step, cache = case.build()
    qkv = case.random((case.group + 2) * case.kv_heads * case.head_dim)
    return qkv, case.rotary(normed), cache, step


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    case=st.builds(
        Case,
        sequences=st.lists(
            st.tuples(st.integers(0, 50), st.integers(1, 3)), min_size=1, max_size=2
        ),
        kv_heads=st.integers(1, 3),
        group=st.sampled_from([1, 3, 4, 7, 8]),
        head_dim=st.sampled_from([8, 16, 64, 80, 96, 128, 256]),
        block_size=st.sampled_from([16, 1, 5, 32]),
        padding_tokens=st.integers(0, 2),
        dtype=st.sampled_from(DTYPES),
        float8=st.booleans() if CAN_CACHE_FLOAT8 else st.just(False),
    ),
    normed=st.booleans(),
)
def test_equals_its_twin(case, normed):
    qkv, rotary, cache, step = make_inputs(case, normed)
    # The twin computes in float32, and a padding token's NaN would show against these sevens.
    twin_cache = KVCache(*(pool.float().fill_(7) for pool in cache))
    cache = KVCache(*(pool.to(cache.keys.dtype, copy=True) for pool in twin_cache))
    expected = Kernels(DEVICE, case.dtype).rotate_and_store(qkv, rotary, twin_cache, step)
    actual = TritonKernels(DEVICE, case.dtype).rotate_and_store(qkv, rotary, cache, step)
    assert actual.dtype == case.dtype
    assert_close(actual[: case.live_tokens], expected[: case.live_tokens], case.dtype)
    assert_close(cache.keys, twin_cache.keys, cache.keys.dtype)
    if case.float8 and DEVICE.type == "cuda":  # Some GPUs round twice, by way of float16.
        assert_close(cache.values, twin_cache.values, cache.values.dtype)
    else:
        assert torch.equal(cache.values.float(), twin_cache.values.to(cache.values.dtype).float())


@pytest.mark.skipif(not CAN_CACHE_FLOAT8, reason="float8 needs sm_89")
@pytest.mark.parametrize("kind", [TritonKernels, Kernels])
def test_a_float8_cache_saturates(kind):
    case = Case([(0, 1)], kv_heads=1, dtype=torch.bfloat16, float8=True)
    qkv, rotary, cache, step = make_inputs(case)
    qkv[0, -2:] = torch.tensor([1e4, -1e4])
    kernels = kind(DEVICE, case.dtype, torch.float8_e4m3fn)
    assert kernels.make_cache(1, 16, 1, 64).values.dtype == cache.values.dtype
    kernels.rotate_and_store(qkv, rotary, cache, step)
    assert cache.values.float()[1, 0, 0, -2:].tolist() == [448, -448]


def test_a_pool_of_more_than_two_billion_elements():
    case = Case([(0, 2)], dtype=torch.float16)
    qkv, rotary, small, step = make_inputs(case)
    kernels = TritonKernels(DEVICE, case.dtype)
    # Pages that are never touched take no memory on a CPU.
    skipped = 2**31 // small.keys[0].numel()
    pool = small.keys.new_empty(skipped + 3, *small.keys.shape[1:])
    large = KVCache(pool[:-1], pool[1:])
    moved = dataclasses.replace(step, slots=step.slots + skipped * case.block_size)
    kernels.rotate_and_store(qkv, rotary, small, step)
    kernels.rotate_and_store(qkv, rotary, large, moved)
    for far, near in zip(large, small, strict=True):
        assert torch.equal(far[-1, :, :2], near[-1, :, :2])
