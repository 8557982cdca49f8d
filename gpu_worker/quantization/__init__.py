"""Linear layers that hold weights in fewer bits, and checkpoints that store them so."""
