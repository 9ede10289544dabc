"""Failures that the command line reports in one line, without a traceback."""


class Phys2RealError(Exception):
    """A failure whose message names the cause and the remedy. Exit status 1."""


class InputError(Phys2RealError, ValueError):
    """Something that the user gave cannot be used. Exit status 2."""
