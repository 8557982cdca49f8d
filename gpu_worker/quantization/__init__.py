"""Stand-ins for `Kernels.make_linear` that hold weights in fewer bits."""
