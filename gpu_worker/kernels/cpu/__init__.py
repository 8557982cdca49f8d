"""Numba kernels. Activations are float32; weights and the KV cache can be 16 bits wide."""
