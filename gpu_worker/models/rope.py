"""Rotary position embeddings: the table of angles for each way of stretching the context."""

import math
from typing import Any

import torch
from torch import Tensor

from chairlift.errors import StartupError
from gpu_worker.models.config import ModelConfig

Parameters = dict[str, Any]


def context_limit(config: ModelConfig) -> int:
    rope = config.rope_parameters
    if rope["rope_type"] == "yarn" and "factor" in rope:
        # Qwen's long-context recipe adds YaRN and leaves max_position_embeddings as it was.
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        return max(stretched, config.max_position_embeddings)
    return config.max_position_embeddings


def cos_sin_table(config: ModelConfig, num_positions: int) -> Tensor:
    """[num_positions, head_dim] in float32: the cosines, then the sines."""
    rope = config.rope_parameters
    kind = rope["rope_type"]
    if rope.get("partial_rotary_factor", 1) != 1 or any(isinstance(v, dict) for v in rope.values()):
        raise StartupError("partial_rotary_factor and per-layer rope_parameters are not supported")
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1 / rope["rope_theta"] ** exponents
    amplitude = 1.0
    try:
        if kind == "linear":
            frequencies /= rope["factor"]
        elif kind == "llama3":
            frequencies = _blend(frequencies, rope["factor"], _llama3_stretch(frequencies, rope))
        elif kind == "yarn":
            trained_len = rope["original_max_position_embeddings"]
            factor = rope.get("factor", config.max_position_embeddings / trained_len)
            frequencies = _blend(frequencies, factor, _yarn_stretch(config.head_dim, rope))
            amplitude = _yarn_amplitude(factor, rope)
        # Dynamic scaling begins only past max_position_embeddings, which is our limit.
        elif kind not in ("default", "dynamic"):
            raise StartupError(
                f"rope_type {kind!r} is not supported; these are: default, dynamic, linear, "
                "llama3, yarn"
            )
    except KeyError as error:
        raise StartupError(f"rope_type {kind!r} needs {error} in config.json") from error
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def _blend(frequencies: Tensor, factor: float, stretch: Tensor) -> Tensor:
    """Slows each frequency by `factor` where `stretch` is 1, and leaves it where that is 0."""
    return torch.lerp(frequencies, frequencies / factor, stretch.clamp(0, 1))


def _llama3_stretch(frequencies: Tensor, rope: Parameters) -> Tensor:
    turns: Tensor = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    few, many = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
    return (many - turns) / max(many - few, 1e-6)


def _yarn_stretch(head_dim: int, rope: Parameters) -> Tensor:
    def pair_making(turns: float) -> float:
        """Which pair of dimensions turns this often over the trained context."""
        wavelength = rope["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_making(rope.get("beta_fast") or 32), pair_making(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return (torch.arange(head_dim // 2) - first) / (last - first or 0.001)


def _yarn_amplitude(factor: float, rope: Parameters) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
