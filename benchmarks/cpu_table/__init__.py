"""`make cpu-table`: Chairlift, other CPU engines and this machine's limits, in one table."""
