"""The fused engine for NVIDIA GPUs. docs/accelerators.md says what of it has run on one."""
