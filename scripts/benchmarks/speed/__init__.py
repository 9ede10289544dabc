"""The measurements of `benchmarks.training`. It runs each in a process of its own."""
