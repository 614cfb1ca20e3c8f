"""The engine for any device: a program as operations of the framework, on many tensors at once."""
