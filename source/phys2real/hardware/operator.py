"""Asking the person beside the arm."""

import sys
import termios

from phys2real.core.terminal import console

MAX_ANSWER_LENGTH = 1000


def at_terminal() -> bool:
    """Whether answers come from a keyboard, and not from a pipe or a file."""
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> str | None:
    """The operator's answer, or None if there is nobody to answer. Keys pressed before the question do not count."""
    if sys.stdin is None:
        return None
    if at_terminal():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    console().print(question, end=" " if at_terminal() else "\n", soft_wrap=True)
    line = sys.stdin.readline(MAX_ANSWER_LENGTH)
    if not line:
        return None
    return line.encode(errors="replace").decode().strip()  # bytes that are not text could not be stored
