"""Keeping what native libraries print out of the user's terminal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DEBUG = bool(os.environ.get("PHYS2REAL_DEBUG"))
"""Whether to show tracebacks and all that libraries print."""
STDOUT = 1
STDERR = 2
"""The file descriptors of standard output and standard error."""


@contextmanager
def dropped(descriptor: int) -> Iterator[int]:
    """Drop what is written to a file descriptor, from Python or from C, and yield a copy that still gets through."""
    original = os.dup(descriptor)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(STDERR if DEBUG else nowhere.fileno(), descriptor)
    try:
        yield original
    finally:
        os.dup2(original, descriptor)
        os.close(original)


def start_warp_quietly() -> None:
    """Start Warp without its banner, the names of its modules, or its warning that there is no CUDA driver."""
    import warp

    if not DEBUG:
        warp.config.log_level = warp.LOG_WARNING
    with dropped(STDERR):
        warp.init()
