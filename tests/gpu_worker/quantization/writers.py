"""Rounds a matrix, and packs it as each library does. Each gives its tensors and what they mean."""

import torch

FLOAT8 = torch.float8_e4m3fn


def pack(fields, bits=4):
    """Along each row, with the first field in the lowest bits of its word."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(1, (-1, len(shifts))) << shifts).sum(-1).int()


def round_groups(weight, bits, group_size, symmetric, reorder=False):
    inputs = weight.shape[1]
    places = torch.randperm(inputs) if reorder else torch.arange(inputs)
    groups = places // (group_size if group_size > 0 else inputs)
    peaks = [weight[:, groups == group].abs().amax(1) for group in range(groups.max() + 1)]
    scales = (torch.stack(peaks, 1) / 2 ** (bits - 1)).half()
    zeros = torch.randint(2**bits, scales.shape)
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return values, scales, zeros, groups.int(), (values - zeros[:, groups]) * scales[:, groups]


def awq(weight, group_size=32):
    values, scales, zeros, _, meaning = round_groups(weight, 4, group_size, False)

    def interleave(fields):
        return pack(fields.t().unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    tensors = {"qweight": interleave(values), "qzeros": interleave(zeros), "scales": scales.t()}
    return tensors, meaning


def gptq(weight, group_size=32, version=1, reorder=False):
    values, scales, zeros, groups, meaning = round_groups(weight, 4, group_size, False, reorder)
    tensors = {
        "qweight": pack(values).t(),
        "qzeros": pack((zeros.t() - int(version == 1)) % 16),
        "scales": scales.t(),
        "g_idx": groups,
        "bias": torch.zeros(len(weight)),
    }
    return tensors, meaning


def packed(weight, bits=4, group_size=32, symmetric=True, reorder=False, pack_zeros=True):
    values, scales, zeros, groups, meaning = round_groups(
        weight, bits, group_size, symmetric, reorder
    )
    tensors = {
        "weight_packed": pack(values, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        signed = (zeros - 2 ** (bits - 1)).char()
        tensors["weight_zero_point"] = pack(zeros.t(), bits).t() if pack_zeros else signed
    return tensors | ({"weight_g_idx": groups} if reorder else {}), meaning


def int8(weight, group_size=-1, symmetric=True):
    values, scales, zeros, _, meaning = round_groups(weight, 8, group_size, symmetric)
    tensors = {"weight": (values - 128).char(), "weight_scale": scales}
    return tensors | ({} if symmetric else {"weight_zero_point": (zeros - 128).char()}), meaning


def fp8(weight, block=None, name="weight_scale"):
    height, width = block or weight.shape
    bands = weight.abs().split(height)
    scales = torch.tensor([[b.max() / 448 for b in band.split(width, 1)] for band in bands])
    spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(FLOAT8)
    tensors = {"weight": values, name: scales if block else scales[0, 0]}
    return tensors | {"input_scale": torch.tensor(0.1)}, values.float() * spread
