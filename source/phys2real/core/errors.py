"""Failures that the command line reports in one line, without a traceback."""

import threading

interrupted = threading.Event()
"""Set by Ctrl-C or SIGTERM. Some libraries swallow the exception, as USD's import does, so progress raises it again."""


class Phys2RealError(Exception):
    """A failure whose message names the cause and the remedy. Exit status 1."""


class InputError(Phys2RealError, ValueError):
    """Something that the user gave cannot be used. Exit status 2."""


class DiskFullError(Phys2RealError, OSError):
    """There is no space for a file or folder. It takes `OSError`'s arguments: errno, strerror and filename."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename} ({self.strerror}). Free some disk space, or write to another disk."
