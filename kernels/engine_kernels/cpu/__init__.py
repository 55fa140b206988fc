"""The CPU backend: C kernels built on first use, and oneDNN for linear layers."""
