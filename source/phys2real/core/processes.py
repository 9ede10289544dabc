"""Processes and threads: silencing native libraries, starting a child process, and sharing work among the cores."""

import os
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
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


EXIT_SECONDS = 10.0
"""A child that has not exited this long after its block ends is killed."""


@contextmanager
def child(module: str, *pipes: Connection, **variables: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a Python `module` as a child process, and hand `pipes` over to it. `variables` are added to its environment.

    The child must exit by itself once the other ends of its pipes are closed. It has its own session, so Ctrl-C and
    Ctrl-Z at the terminal reach only this process, and the child can react.
    """
    descriptors = [pipe.fileno() for pipe in pipes]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors)],
        env=os.environ | variables,
        pass_fds=descriptors,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if DEBUG else subprocess.DEVNULL,
    )
    for pipe in pipes:
        pipe.close()
    try:
        yield process
    finally:
        try:
            process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def inherited_pipes() -> list[Connection]:
    """The pipes that `child` handed over to this process, in the same order."""
    return [Connection(int(descriptor)) for descriptor in sys.argv[1:]]


MAX_THREADS = 8
"""The most threads that `map_on_cores` starts. The work in this package gains little from more."""


def map_on_cores[Piece, Result](function: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """The function's result for each piece. It gains where the function spends its time in a native library.

    A single piece runs in the caller's thread, so a controller beside the arm starts none.

    The pieces may share NumPy arrays that they only read, an onnxruntime session, and a Warp kernel that is loaded
    already. They must share no shapely geometry and no trimesh mesh, since even reading those fills their caches.
    """
    threads = min(len(pieces), len(os.sched_getaffinity(0)), MAX_THREADS)
    if threads <= 1:
        return list(map(function, pieces))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, pieces))
