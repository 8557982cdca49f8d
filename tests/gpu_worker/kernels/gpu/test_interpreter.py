import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="kernels run on the GPU")


@triton.jit
def copy(source, target, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    tl.store(target + places, tl.load(source + places).to(target.dtype.element_ty))


@triton.jit
def double(values):
    tl.store(values, tl.load(values) + tl.load(values))


@pytest.mark.parametrize(("source", "target"), [(7, 8), (8, 7)], ids=["load", "store"])
def test_one_element_too_far_is_caught(source, target):
    with pytest.raises(InterpreterError, match="outside the tensors"):
        copy[(1,)](torch.zeros(16)[:source], torch.zeros(16)[:target], 8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_casts_round_to_nearest(dtype):
    source = torch.linspace(-3, 3, 1024)
    target = torch.empty(1024, dtype=dtype)
    copy[(1,)](source, target, 1024)
    assert torch.equal(target.float(), source.to(dtype).float())


def test_bfloat16_arithmetic_is_refused():
    with pytest.raises(InterpreterError, match="cast to float32"):
        double[(1,)](torch.ones(1, dtype=torch.bfloat16))
