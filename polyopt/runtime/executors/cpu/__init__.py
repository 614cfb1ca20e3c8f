"""The fused engine for host memory."""
