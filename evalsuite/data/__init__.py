"""Reading local files and fetching the benchmarks."""
