"""Private tensor kernels behind one contract. They know devices and layouts, never models or methods."""
