"""The int8 linear layer in plain torch."""

import torch
import torch.nn.functional as F

from gpu_worker.kernels.cpu import dots


def int8_twin(x, weight, bias):
    """With AVX2's instruction, weights are scaled so that a pair's sum is in range too."""
    hadamard = torch.ones(1, 1)
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)

    def rounded(rows, bound_pairs=False):
        blocks = F.pad(rows.float(), (0, -rows.shape[1] % 64)).unflatten(1, (-1, 64))
        rotated = (blocks @ hadamard).flatten(1)
        pairs = rotated.unflatten(1, (-1, 2)).sum(2) * bound_pairs
        scales = (torch.cat([rotated, pairs], 1).abs().amax(1, keepdim=True).double() / 127).float()
        return (rotated * scales.reciprocal().nan_to_num(posinf=0)).round().double() * scales / 8

    weight = rounded(weight, dots.INTEGER_DOT.sums_pairs_in_16_bits)
    return (rounded(x) @ weight.T + bias).float()


def whole_numbers(*shape):
    """Their rotation is exact in any order, so the twin rounds to the very same codes."""
    return torch.randint(-999, 1000, shape).float()
