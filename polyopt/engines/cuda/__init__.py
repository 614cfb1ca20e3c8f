"""The fused engine for NVIDIA GPUs. It is compiled and emulated, but has not run on one yet."""
