"""Tensor kernels behind one contract. They know devices and cache layouts, never models or methods."""
