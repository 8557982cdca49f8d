"""Checks for instructions that this processor may lack. Each needs a process of its own.

`emulate N` runs the layouts of dot-product instruction N on plain arithmetic.
`compile` prints the machine code of the real kernels, for the features that Numba is told of.
"""

import sys

import torch

from gpu_worker.kernels.cpu import calls, dots, program
from gpu_worker.kernels.cpu.kernels import CpuKernels
from gpu_worker.kernels.cpu.linear import Bfloat16Linear, Int8Linear
from tests.support.int8 import int8_twin, whole_numbers

torch.manual_seed(0)
x, weight, bias = torch.randn(23, 200), torch.randn(50, 200), torch.randn(50)
kernels = CpuKernels(torch.device("cpu"), torch.float32)

if sys.argv[1] == "emulate":
    dots.INTEGER_DOT = dots.INTEGER_DOTS[int(sys.argv[2])]._replace(instruction=None)
    dots.BFLOAT16_DOT = dots.BFLOAT16_DOT._replace(instruction=None)
    operands = whole_numbers(*x.shape), whole_numbers(*weight.shape), bias
    actual = Int8Linear(kernels, *operands[1:])(operands[0])
    torch.testing.assert_close(actual, int8_twin(*operands), rtol=1e-6, atol=1)
    expected = x.bfloat16().float() @ weight.bfloat16().float().T + bias
    torch.testing.assert_close(
        Bfloat16Linear(kernels, weight, bias)(x), expected, rtol=0, atol=1e-4
    )
else:
    compile_cached = calls.compile_cached

    def compile_and_print(*arguments):
        compiled = compile_cached(*arguments)
        print(compiled._library.get_asm_str())
        return compiled

    calls.compile_cached = compile_and_print
    program.run_calls = lambda *_: None
    torch.empty = torch.zeros  # Nothing runs, so nothing fills them.
    Int8Linear(kernels, weight, bias)(x)
    if dots.BFLOAT16_DOT.feature in sys.argv[2]:
        Bfloat16Linear(kernels, weight, bias)(x)
