"""What can be said of each framework without importing it."""
