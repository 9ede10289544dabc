"""Failures that the command line reports in one line, without a traceback."""

import threading

interrupted = threading.Event()
"""Set by Ctrl-C or SIGTERM. Some libraries swallow the exception, as USD's import does, so progress raises it again."""


class Phys2RealError(Exception):
    """A failure whose message names the cause and the remedy. Exit status 1."""


class InputError(Phys2RealError, ValueError):
    """Something that the user gave cannot be used. Exit status 2."""
