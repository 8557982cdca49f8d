import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_worker.kernels.gpu.kernels import TritonKernels
from gpu_worker.kernels.reference import Kernels
from tests.gpu_worker.kernels.gpu.cases import CAN_CACHE_FLOAT8, DEVICE, DTYPES, Case, assert_close

quick = settings(max_examples=20, derandomize=True, deadline=None, database=None)
cases = st.builds(
    lambda tokens, dtype: Case([(0, tokens)], dtype=dtype),
    st.sampled_from([3, 1, 0]),
    st.sampled_from(DTYPES),
)
widths = st.integers(1, 2100) | st.sampled_from([576, 4096, 14336])


@quick
@given(cases, widths, st.booleans())
def test_add_norm_equals_its_twin(case, width, adds):
    x = case.random(width) if adds else None
    residual, weight = case.random(width), case.weights(width)
    twin_residual = residual.clone()
    expected = Kernels(DEVICE, case.dtype).add_norm(x, twin_residual, weight, 0.1)
    actual = TritonKernels(DEVICE, case.dtype).add_norm(x, residual, weight, 0.1)
    assert actual.dtype == case.dtype
    assert_close(actual, expected, case.dtype)
    assert torch.equal(residual, twin_residual)


def test_squares_too_large_for_float16_are_normalized():
    residual = torch.full((1, 64), 3e4, dtype=torch.float16, device=DEVICE)
    ones = torch.ones_like(residual[0])
    assert TritonKernels(DEVICE, torch.float16).add_norm(None, residual, ones, 0.0)[0].equal(ones)


@quick
@given(cases, widths)
def test_gate_equals_its_twin(case, width):
    gate_up = 5 * case.random(2 * width)
    actual = TritonKernels(DEVICE, case.dtype).gate(gate_up)
    assert actual.dtype == case.dtype
    assert_close(actual, Kernels(DEVICE, case.dtype).gate(gate_up), case.dtype)


@pytest.mark.skipif(not CAN_CACHE_FLOAT8, reason="float8 needs sm_89")
@quick
@given(cases, widths, st.sampled_from([1, 1e-3, 1e3, 0]))
def test_quantize_equals_its_twin(case, width, size):
    x = size * case.random(width)
    rows, scales = TritonKernels(DEVICE, case.dtype).quantize(x)
    twin_rows, twin_scales = Kernels(DEVICE, case.dtype).quantize(x)
    assert torch.equal(scales, twin_scales)
    # Some GPUs round twice, by way of float16.
    steps = (rows.view(torch.int8).int() - twin_rows.view(torch.int8)).abs()
    assert (steps <= (DEVICE.type == "cuda")).all()
    torch.testing.assert_close(rows.float() * scales, x.float(), rtol=0.07, atol=1e-4 * size)
