"""The fused engine for NVIDIA GPUs. docs/accelerators.md says what of it has run on one.

Tensors that share a rule and a type take one launch on the framework's current stream, whatever
their groups, learning rates and counts. A rule with reductions takes one for each pass, and for
each distinct shape if it reads shapes. Shared state takes one more pass, whose sums the host waits
for. Accesses are 16 bytes wide where a tensor is dense and aligned, in any order of axes.
"""
