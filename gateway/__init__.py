"""The gateway: protocols in, token ids out, and text back."""
