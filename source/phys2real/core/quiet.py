"""Keeping what native libraries print out of the user's terminal."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DEBUG = bool(os.environ.get("PHYS2REAL_DEBUG"))
"""Whether to show tracebacks and all that libraries print."""
STDOUT = 1
STDERR = 2
"""The file descriptors of standard output and standard error."""
_lock = threading.Lock()
_hidden: defaultdict[int, list[int]] = defaultdict(list)
"""For each descriptor, a copy of what it was at the start of each `dropped` block that is still open."""


@contextmanager
def dropped(descriptor: int) -> Iterator[int]:
    """Drop what is written to a file descriptor, from Python or from C, and yield a copy that still gets through.

    All threads share a descriptor, and their blocks may end in any order. The last one to end puts it back.
    """
    with _lock, Path(os.devnull).open("w") as nowhere:
        original = os.dup(descriptor)
        _hidden[descriptor].append(os.dup(descriptor))
        os.dup2(STDERR if DEBUG else nowhere.fileno(), descriptor)
    try:
        yield original
    finally:
        with _lock:
            latest = _hidden[descriptor].pop()
            os.dup2(latest, descriptor)
        os.close(latest)
        os.close(original)


def start_warp_quietly() -> None:
    """Start Warp without its banner, the names of its modules, or its warning that there is no CUDA driver."""
    import warp

    if not DEBUG:
        warp.config.log_level = warp.LOG_WARNING
    with dropped(STDERR):
        warp.init()
