"""Find where two runs part, and why."""
