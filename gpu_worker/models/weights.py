"""Where a model's tensors come from: safetensors files, or a random generator."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chairlift.errors import StartupError
from chairlift.model_files import ModelFiles

INDEX = "model.safetensors.index.json"
PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor: ...

    def unused(self) -> list[str]: ...


class Checkpoint:
    """Reads one tensor at a time, so that the whole model is never in the host's memory."""

    def __init__(self, files: ModelFiles, device: torch.device) -> None:
        self._device = device
        # Where there is an index, it decides: folders often hold stray files beside the shards.
        shard_of: dict[str, str] = files.read_json(INDEX).get("weight_map", {})
        names = sorted(set(shard_of.values())) or ["model.safetensors"]
        self._paths: dict[str, Path] = {}
        for shard, path in zip(names, files.require(*names), strict=True):
            try:
                with _open(path) as file:
                    tensors = file.keys()
            except SafetensorError as error:
                raise StartupError(f"{path} is damaged or cut short: {error}") from error
            self._paths |= {name: path for name in tensors if shard_of.get(name, shard) == shard}

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"the checkpoint has no tensor {name}")
        # Each opening is its own mapping, whose pages are given back when the tensor is dropped.
        with _open(self._paths.pop(name)) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has shape {list(tensor.shape)}, and config.json implies {list(shape)}"
            )
        if tensor.dtype not in PLAIN_TYPES:
            raise StartupError(f"{name} is {tensor.dtype}; quantized weights are not supported")
        return tensor.to(self._device)

    def unused(self) -> list[str]:
        return list(self._paths)


class RandomWeights:
    """The right shapes with meaningless values, for benchmarks."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        torch.manual_seed(0)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        # This scale keeps activations near 1 from layer to layer.
        bound = (3 / shape[-1]) ** 0.5
        return tensor.fill_(1) if "norm" in name else tensor.uniform_(-bound, bound)

    def unused(self) -> list[str]:
        return []


def _open(path: Path) -> Any:
    return safe_open(str(path), framework="pt")
