"""The machine that a benchmark runs on."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def describe_cpu() -> str:
    """The number of cores that this process may use, and their model."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if "model name" in line]
    model = models[0] if models else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {model}"


@contextmanager
def on_one_core() -> Iterator[None]:
    """Keep the calling thread on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
