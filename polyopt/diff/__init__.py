"""Find where two runs diverge, and why. `runs.diff` is the entry point."""
