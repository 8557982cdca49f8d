"""Pure logic: events go in, plans and outputs come out."""
