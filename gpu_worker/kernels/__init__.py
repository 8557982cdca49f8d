"""The operations that the model and the sampler are written against.

`reference` defines each one in plain torch. `gpu` and `cpu` replace them with fast kernels.
"""
