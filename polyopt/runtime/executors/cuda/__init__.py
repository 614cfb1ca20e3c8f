"""The fused engine for NVIDIA GPUs. docs/cuda.md says what of it has run on one."""
