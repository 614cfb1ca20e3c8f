"""References other than the native classes."""
