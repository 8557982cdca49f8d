"""Who goes next. A policy sees sequences and the time, and nothing of blocks or plans."""
