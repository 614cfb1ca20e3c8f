"""What the adapters share for live objects: drop-ins, `export` and `restore`."""
