"""Keeping what native libraries print out of the user's terminal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DEBUG = bool(os.environ.get("PHYS2REAL_DEBUG"))


@contextmanager
def dropped(descriptor: int) -> Iterator[int]:
    """Drop what is written to a file descriptor, from Python or from C, and yield a copy that still gets through."""
    original = os.dup(descriptor)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(2 if DEBUG else nowhere.fileno(), descriptor)
    try:
        yield original
    finally:
        os.dup2(original, descriptor)
        os.close(original)


def start_warp_quietly() -> None:
    """Warp prints a banner and each module's name, and warns of the missing CUDA driver where there is no GPU."""
    import warp

    if not DEBUG:
        warp.config.log_level = warp.LOG_WARNING
    with dropped(2):
        warp.init()
