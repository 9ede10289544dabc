"""Benchmarks of the run `any`, on objects and in a world that played no part in its training."""
