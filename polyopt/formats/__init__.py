"""The frameworks' files as plain Python trees, and back. Nothing here knows what a tree means."""
