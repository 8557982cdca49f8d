"""Rounds rows to int8, with one scale each, after a Hadamard rotation of every 64 values.

A few huge activations would otherwise set a row's scale, and leave the rest no precision. Rotating
both sides of a matmul spreads them out, and leaves the product as it was, times ROTATION_WIDTH.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_worker.kernels.cpu.scalars import largest
from gpu_worker.kernels.cpu.threads import share

ROTATION_WIDTH = 64
LARGEST_CODE = 127


def quantize(arguments: Any, count: int, task: int, num_tasks: int) -> None:
    """`codes` is as wide as `x`, padded to whole rotations. Each code has `offset` added.

    With `bound_pairs`, each even code and the next add up to at most 128 either way.
    """
    x, codes, scales, offset, bound_pairs = arguments[0]
    width = codes.shape[1]
    rotated, sizes = np.empty(width, np.float32), np.empty(width, np.float32)
    for row in range(*share(count, task, num_tasks)):
        for index in range(x.shape[1]):
            rotated[index] = x[row, index]
        rotated[x.shape[1] :] = 0
        for start in range(0, width, ROTATION_WIDTH):
            _rotate(rotated[start:])
        for index in range(width):
            sizes[index] = abs(rotated[index])
        if bound_pairs:
            for index in range(0, width, 2):
                sizes[index] = max(sizes[index], abs(rotated[index] + rotated[index + 1]))
        # A NaN goes into the scale, and from there into every output of its row.
        scales[row] = largest(sizes) / LARGEST_CODE
        inverse = np.float32(1) / scales[row] if scales[row] > 1e-30 else np.float32(0)
        for index in range(width):
            codes[row, index] = np.int32(np.rint(rotated[index] * inverse)) + offset


@intrinsic
def _rotate(_typing: Any, values: Any) -> Any:
    """The fast Walsh-Hadamard transform of the first ROTATION_WIDTH values, in place."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        floats = ir.VectorType(ir.FloatType(), ROTATION_WIDTH)
        ints = ir.VectorType(ir.IntType(32), ROTATION_WIDTH)
        data = context.make_array(values)(context, builder, arguments[0]).data
        pointer = builder.bitcast(data, floats.as_pointer())
        vector = builder.load(pointer, align=4)
        places = range(ROTATION_WIDTH)
        for bit in (1 << stage for stage in range(ROTATION_WIDTH.bit_length() - 1)):
            partner = builder.shuffle_vector(vector, vector, ints([i ^ bit for i in places]))
            signs = floats([-1.0 if i & bit else 1.0 for i in places])
            signed = builder.fmul(vector, signs, flags=["contract"])
            vector = builder.fadd(signed, partner, flags=["contract"])
        builder.store(vector, pointer, align=4)

    return types.void(values), generate
