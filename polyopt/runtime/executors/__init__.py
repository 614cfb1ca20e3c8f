"""Run one update over many tensors."""
