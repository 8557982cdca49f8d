"""Triton kernels. Nothing is imported here, so that the interpreter can be chosen first."""
