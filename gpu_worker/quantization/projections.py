"""Makes one linear layer from projections that share an input, however each is stored."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from chairlift.errors import StartupError
from gpu_worker.kernels.reference import Kernels, Linear, MakeLinear
from gpu_worker.models.config import ModelConfig
from gpu_worker.models.weights import Weights
from gpu_worker.quantization.fp8 import SIZE_MULTIPLE, has_fp8_linears, scaled_linear
from gpu_worker.quantization.int4 import MAX_GROUP, int4_linear
from gpu_worker.quantization.layouts import Quantized, read_quantized
from gpu_worker.quantization.schemes import Format

# A 4-bit group's scale and zero point take at most this.
GROUP_BYTES = 5


class Projections:
    def __init__(self, config: ModelConfig, layer: int, role: str) -> None:
        self.inputs, sizes = config.projections()[role]
        self.sizes = {f"model.layers.{layer}.{name}": size for name, size in sizes.items()}
        self.formats = {name: config.format_of(name) for name in self.sizes}
        self._has_bias = config.has_bias(next(iter(sizes)))

    @property
    def has_int4(self) -> bool:
        return any(map(_is_int4, self.formats.values()))

    def stays_float8(self, kernels: Kernels) -> bool:
        """Whether the GPU's float8 matmul can take the weights just as they are."""
        return (
            all(f and f.layout == "fp8" and not f.block[1] for f in self.formats.values())
            and kernels.device.type != "cpu"
            and kernels.dtype == torch.bfloat16
            and has_fp8_linears(kernels.arch)
            and not (self.inputs % SIZE_MULTIPLE or sum(self.sizes.values()) % SIZE_MULTIPLE)
        )

    def count_bytes(self, kernels: Kernels, plain_itemsize: int) -> float:
        """`plain_itemsize` is what a weight takes once it has been through `make_linear`."""
        if not self.has_int4:
            itemsize = 1 if self.stays_float8(kernels) else plain_itemsize
            return itemsize * self.inputs * sum(self.sizes.values())
        itemsizes = (
            1 / 2 + GROUP_BYTES / min(form.block[1] or self.inputs, MAX_GROUP)
            if form and _is_int4(form)
            else kernels.dtype.itemsize
            for form in self.formats.values()
        )
        return self.inputs * sum(a * b for a, b in zip(itemsizes, self.sizes.values(), strict=True))

    def load(self, weights: Weights, kernels: Kernels, make_linear: MakeLinear) -> Linear:
        parts = [self._read(weights, name) for name in self.sizes]
        bias = self._read_bias(weights)
        if self.has_int4:
            linear = _side_by_side(list(self._products(parts, kernels)), bias, kernels)
        elif self.stays_float8(kernels):
            whole = _stack([part for part in parts if isinstance(part, Quantized)])
            linear = scaled_linear(kernels, whole.values, whole.scales, bias)
        else:
            return make_linear(torch.cat([_widen(part, kernels.dtype) for part in parts]), bias)
        return kernels.adopt_linear(linear, sum(self.sizes.values()))

    def _read(self, weights: Weights, name: str) -> Quantized | Tensor:
        if form := self.formats[name]:
            return read_quantized(weights, name, form, self.sizes[name], self.inputs)
        return weights.take(f"{name}.weight", self.sizes[name], self.inputs)

    def _read_bias(self, weights: Weights) -> Tensor | None:
        biases = {f"{name}.bias": size for name, size in self.sizes.items()}
        if self._has_bias:
            return torch.cat([weights.take(name, size) for name, size in biases.items()])
        # Some releases of GPTQ's tools write zeros for each bias that the model lacks.
        for name, size in biases.items() if self.has_int4 else ():
            if weights.shape_of(name) and weights.take(name, size).any():
                raise StartupError(f"{name} is not zero, and config.json implies no such bias")
        return None

    def _products(self, parts: list[Quantized | Tensor], kernels: Kernels) -> Iterator[Linear]:
        """One for all the parts if they group their inputs alike, or else one for each."""
        narrow = [
            part if isinstance(part, Quantized) and _is_int4(form) else None
            for part, form in zip(parts, self.formats.values(), strict=True)
        ]
        if all(part and narrow[0] and _group_alike(part, narrow[0]) for part in narrow):
            yield int4_linear(kernels, _stack([part for part in narrow if part]))
            return
        for part, matrix in zip(parts, narrow, strict=True):
            if matrix:
                yield int4_linear(kernels, matrix)
            else:
                yield _plain_product(_widen(part, kernels.dtype).to(kernels.dtype, copy=True))


def all_projections(config: ModelConfig) -> list[Projections]:
    layers, roles = range(config.num_hidden_layers), config.projections()
    return [Projections(config, layer, role) for layer in layers for role in roles]


def _is_int4(form: Format | None) -> bool:
    return form is not None and form.bits == 4


def _group_alike(a: Quantized, b: Quantized) -> bool:
    if a.order is None or b.order is None:
        return a.group_size == b.group_size and a.order is b.order
    return a.group_size == b.group_size and a.order.equal(b.order)


def _stack(parts: list[Quantized]) -> Quantized:
    return parts[0]._replace(
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat([part.zeros for part in parts]),
    )


def _widen(part: Quantized | Tensor, dtype: torch.dtype) -> Tensor:
    return part.widen(dtype) if isinstance(part, Quantized) else part


def _plain_product(weight: Tensor) -> Linear:
    return lambda x: F.linear(x, weight.to(x.dtype))


def _side_by_side(products: list[Linear], bias: Tensor | None, kernels: Kernels) -> Linear:
    bias = None if bias is None else bias.to(kernels.activation_dtype)

    def linear(x: Tensor) -> Tensor:
        outputs = [product(x) for product in products]
        out = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        return out if bias is None else out.add_(bias)

    return linear
