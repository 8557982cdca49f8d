"""What every role shares: the protocols, settings and logging, and the command line."""
