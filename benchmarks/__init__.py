"""Measurements of speed. Run each from the repository's root."""
