"""Print kernels, and the runtime that drives them, as LLVM IR."""
