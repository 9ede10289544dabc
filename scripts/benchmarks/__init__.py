"""The benchmarks that `scripts/benchmark.py` runs, and the code that supports them."""
