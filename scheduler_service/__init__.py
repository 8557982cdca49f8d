"""The scheduler: owns request state and KV block tables, and plans every step."""
