"""The load generator behind `chairlift bench`. docs/bench.md shows it used as a library."""
