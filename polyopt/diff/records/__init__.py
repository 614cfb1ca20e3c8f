"""A record of a run's first steps: its format, and writing one from a live run."""
