"""Metrics. Each compares an output with one reference, and gives a value from 0 to 1."""
