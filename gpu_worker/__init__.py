"""The worker: weights, KV memory, the forward pass and sampling."""
