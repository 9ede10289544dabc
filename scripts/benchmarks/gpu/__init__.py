"""The parts of `scripts/check_gpu`. Each runs in a process of its own, and raises `Failed` if it finds a fault."""
