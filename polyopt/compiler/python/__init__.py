"""Print an update as straight-line Python, for a framework's graph compiler."""
