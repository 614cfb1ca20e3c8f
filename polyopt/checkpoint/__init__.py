"""A training run in no framework's terms, and its file."""
