"""The measurements of `benchmark.py`. It runs each in a process of its own."""
