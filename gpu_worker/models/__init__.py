"""Reading checkpoints, and the decoder that runs them."""
