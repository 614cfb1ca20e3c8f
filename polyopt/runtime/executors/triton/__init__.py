"""The Triton engine. docs/accelerators.md says what of it has run where."""
