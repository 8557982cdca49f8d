import pytest
import torch
import torch.nn.functional as F

from chairlift.errors import StartupError
from gpu_worker.kernels.reference import Kernels
from gpu_worker.quantization.fp8 import fp8_linears, has_fp8_linears

HAS_GPU = torch.cuda.is_available() and has_fp8_linears(
    Kernels(torch.device("cuda"), torch.bfloat16).arch
)
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_stays_close_to_the_exact_product_whatever_the_size_of_a_row(tokens, has_bias):
    torch.manual_seed(0)
    channel_sizes, token_sizes = torch.logspace(-4, 4, 48), torch.logspace(0, 6, tokens)[:, None]
    weight = torch.randn(48, 256) * channel_sizes[:, None] / 16
    bias = torch.randn(48) * channel_sizes if has_bias else None
    x = (torch.randn(tokens, 256) * token_sizes).bfloat16()
    actual = fp8_linears(Kernels(DEVICE, torch.bfloat16))(weight, bias)(x.to(DEVICE))
    assert actual.dtype == torch.bfloat16
    errors = (actual.cpu() - F.linear(x.float(), weight, bias)) / channel_sizes / token_sizes
    assert (errors.abs() < 0.2).all()


def test_rows_of_zeros_give_zeros():
    linear = fp8_linears(Kernels(DEVICE, torch.bfloat16))(torch.zeros(16, 16), None)
    assert not linear(torch.zeros(2, 16, dtype=torch.bfloat16, device=DEVICE)).any()


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_call_keeps_to_the_rules_of_cuda(monkeypatch, tokens):
    real = torch._scaled_mm

    def checked(a, b, scale_a, scale_b, bias, **options):
        assert a.dtype == b.dtype == torch.float8_e4m3fn
        assert (a.stride(), b.stride()) == ((64, 1), (1, 64))
        assert scale_a.dtype == scale_b.dtype == torch.float32
        assert (scale_a.shape, scale_a.stride()) == ((tokens, 1), (1, 1))
        assert (scale_b.shape, scale_b.stride()) == ((1, 32), (32, 1))
        assert bias.dtype == options["out_dtype"] == torch.bfloat16
        return real(a, b, scale_a, scale_b, bias, **options)

    monkeypatch.setattr(torch, "_scaled_mm", checked)
    make_linear = fp8_linears(Kernels(torch.device("meta"), torch.bfloat16))
    linear = make_linear(torch.ones(64, 32).t(), torch.ones(32))
    assert linear(torch.empty(tokens, 64, dtype=torch.bfloat16, device="meta")).shape == (
        tokens,
        32,
    )


@pytest.mark.parametrize("shape", [(24, 32), (32, 24)])
def test_odd_sizes_are_refused(shape):
    with pytest.raises(StartupError, match=f"--quantization fp8.*{shape[0]} x {shape[1]}"):
        fp8_linears(Kernels(DEVICE, torch.bfloat16))(torch.ones(shape), None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types_are_refused(dtype):
    with pytest.raises(StartupError, match=r"--quantization fp8.*--dtype bfloat16"):
        fp8_linears(Kernels(DEVICE, dtype))


def test_an_older_gpu_is_refused_without_triton_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(StartupError, match=r"--quantization fp8.*sm_89.*sm_86"):
        fp8_linears(Kernels(torch.device("cuda"), torch.bfloat16))


def test_a_torch_whose_matmul_can_hang_sm_89_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0+cu130"))
    with pytest.raises(StartupError, match=r"needs torch 2\.12 or later on sm_89"):
        fp8_linears(Kernels(torch.device("cuda"), torch.bfloat16))
