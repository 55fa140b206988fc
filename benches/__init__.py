"""Benchmarks. Run them from a checkout, on an otherwise idle machine."""
