"""The CPU's kernels, and its incremental tensors."""
