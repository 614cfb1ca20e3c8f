"""What stepping and stored state both need to know of a rule and its arrays."""
