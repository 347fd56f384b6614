"""Watch a float model run, and work out its multipliers and static scales. The results are plain data."""
