"""A function for each native bug. It fails once the framework mends the bug."""
