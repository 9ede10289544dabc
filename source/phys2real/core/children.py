"""Starting a helper process, and the pipes that it talks through."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from phys2real.core.quiet import DEBUG

EXIT_SECONDS = 10.0
"""A child that has not exited this long after its block ends is killed."""


@contextmanager
def child(module: str, *pipes: Connection, **variables: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `module`, handing `pipes` over to it. It must exit by itself once their other ends are closed.

    It has its own session, so Ctrl-C and Ctrl-Z at the terminal reach only this process, and the child can react.
    `variables` are added to its environment.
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
