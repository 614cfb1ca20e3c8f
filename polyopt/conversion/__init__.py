"""Read a framework's own checkpoint files, and write another's."""
