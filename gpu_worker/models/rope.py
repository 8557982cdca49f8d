"""Rotary position embeddings: the table of angles for each way of stretching the context."""

import math

import torch
from torch import Tensor

from gpu_worker.models.config import ModelConfig, Rope


def context_limit(config: ModelConfig) -> int:
    rope = config.rope_parameters
    if rope.rope_type == "yarn" and rope.factor:
        # Qwen's long-context recipe adds YaRN and leaves max_position_embeddings as it was.
        stretched = int(rope.factor * rope.original_max_position_embeddings)
        return max(stretched, config.max_position_embeddings)
    return config.max_position_embeddings


def cos_sin_table(config: ModelConfig, num_positions: int) -> Tensor:
    """[num_positions, head_dim] in float32: the cosines, then the sines."""
    rope = config.rope_parameters
    factor = rope.factor or config.max_position_embeddings / rope.original_max_position_embeddings
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1 / rope.rope_theta**exponents
    amplitude = 1.0
    if rope.rope_type == "linear":
        frequencies /= factor
    elif rope.rope_type == "llama3":
        frequencies = _blend(frequencies, factor, _llama3_stretch(frequencies, rope))
    elif rope.rope_type == "yarn":
        frequencies = _blend(frequencies, factor, _yarn_stretch(config.head_dim, rope))
        amplitude = rope.attention_factor or _yarn_amplitude(factor, rope)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def _blend(frequencies: Tensor, factor: float, stretch: Tensor) -> Tensor:
    """Slows each frequency by `factor` where `stretch` is 1, and leaves it where that is 0."""
    return torch.lerp(frequencies, frequencies / factor, stretch.clamp(0, 1))


def _llama3_stretch(frequencies: Tensor, rope: Rope) -> Tensor:
    turns: Tensor = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
    few, many = rope.low_freq_factor, rope.high_freq_factor
    return (many - turns) / max(many - few, 1e-6)


def _yarn_stretch(head_dim: int, rope: Rope) -> Tensor:
    def pair_making(turns: float) -> float:
        """Which pair of dimensions turns this often over the trained context."""
        wavelength = rope.original_max_position_embeddings / turns
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    first, last = pair_making(rope.beta_fast), pair_making(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return (torch.arange(head_dim // 2) - first) / (last - first or 0.001)


def _yarn_amplitude(factor: float, rope: Rope) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
