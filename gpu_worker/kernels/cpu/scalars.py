"""Float operations that vectorize, where Numba's own would become library calls."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_worker.kernels.cpu.compiler import Array, helper

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
# ln 2 in two parts, the first short enough that a whole multiple of it is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Results below e^-60 become 0, so that no later product is a subnormal, which is slow.
_LOWEST_POWER, _HIGHEST_POWER = -60.0, 88.0


@intrinsic
def exp(_typing: Any, _x: Any) -> Any:
    """e^x to about one part in four million: a power of two, times a series for the rest."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        (given,) = arguments
        too_high = builder.fcmp_ordered(">", given, _FLOAT(_HIGHEST_POWER))
        x = builder.select(too_high, _FLOAT(_HIGHEST_POWER), given)
        round_to_even = builder.module.declare_intrinsic("llvm.rint", [_FLOAT], _UNARY)
        twos = builder.call(round_to_even, [builder.fmul(x, _FLOAT(1 / math.log(2)))])
        rest = multiply_add(twos, _FLOAT(-_LN2_LOW), multiply_add(twos, _FLOAT(-_LN2_HIGH), x))
        series = _FLOAT(1 / math.factorial(6))
        for degree in reversed(range(6)):
            series = multiply_add(series, rest, _FLOAT(1 / math.factorial(degree)))
        exponent = builder.shl(builder.add(builder.fptosi(twos, _INT), _INT(127)), _INT(23))
        result = builder.fmul(series, builder.bitcast(exponent, _FLOAT))
        too_low = builder.fcmp_ordered("<", given, _FLOAT(_LOWEST_POWER))
        return builder.select(too_low, _FLOAT(0), result)

    return types.float32(types.float32), generate


_UNARY = ir.FunctionType(_FLOAT, [_FLOAT])


def _larger(name: str, *flags: str) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        binary = ir.FunctionType(_FLOAT, [_FLOAT, _FLOAT])
        maximum = builder.module.declare_intrinsic(name, [_FLOAT], binary)
        return builder.call(maximum, arguments, fastmath=flags)

    return intrinsic(lambda _typing, a, b: (types.float32(a, b), generate))


_maximum, _quick_maximum = _larger("llvm.maximum"), _larger("llvm.maxnum", "nnan", "nsz")


@helper
def largest(values: Array) -> np.float32:
    """The largest value, or NaN if there is one."""
    best = np.float32(-np.inf)
    for index in range(len(values)):
        best = _maximum(best, values[index])
    return best


@helper
def largest_number(values: Array) -> np.float32:
    """As `largest`, several times faster, and with any answer if there is a NaN."""
    best = np.float32(-np.inf)
    for index in range(len(values)):
        best = _quick_maximum(best, values[index])
    return best


@intrinsic
def narrow(_typing: Any, _value: Any, like: Any) -> Any:
    """A float32, rounded to the type that the array `like` stores."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value, short = arguments[0], ir.IntType(16)
        if like.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(value, ir.HalfType()), short)
        if like.dtype == types.uint16:
            bits = builder.bitcast(value, _INT)
            is_odd = builder.and_(builder.lshr(bits, _INT(16)), _INT(1))
            rounded = builder.add(bits, builder.add(is_odd, _INT(0x7FFF)))
            return builder.trunc(builder.lshr(rounded, _INT(16)), short)
        return value

    return like.dtype(types.float32, like), generate
