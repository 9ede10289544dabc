"""The terminal: notes and progress on standard error, and questions to the operator."""

import sys
import termios
import time
from datetime import timedelta
from typing import Any, TextIO

from rich import progress
from rich.console import Console
from rich.text import Text

from phys2real.core.errors import interrupted
from phys2real.core.text import printable

PLAIN_PROGRESS_SECONDS = 20.0
"""The time between lines of progress where there is no terminal."""


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


class PrintableStream:
    """A text stream that lets no control character through, so that a user's name cannot command the terminal."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return self.stream.write(printable(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def console(file: TextIO | None = None) -> Console:
    """A console on `file`, or on standard error. Names and paths are printed as they are, never read as markup."""
    if isinstance(file, PrintableStream):  # the console cleans the text itself, and its styles must get through
        file = file.stream
    width = None if (file or sys.stderr).isatty() else 120
    return _Console(file=file, stderr=file is None, markup=False, emoji=False, highlight=False, width=width)


def note(message: str) -> None:
    """Print a message on standard error."""
    console().print(message, soft_wrap=True)


class Progress:
    """A bar for each piece of work on a terminal; elsewhere, such as in a log file, a plain line now and then."""

    def __init__(self, brief: bool = False) -> None:
        """`brief` is for work that is usually over in seconds: its bar leaves no trace, nor a line unless it lasts."""
        self._brief = brief
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console(),
            disable=not sys.stderr.isatty(),
            transient=brief,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._ids: dict[str, progress.TaskID] = {}
        self._printed_at = time.monotonic()

    def __enter__(self) -> "Progress":
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def show(self, name: str, done: int, total: int, status: str = "") -> None:
        """Report the progress of one piece of work. A pending Ctrl-C is raised here.

        Args:
            name: The work's name. Each name gets its own bar.
            done: The number of steps that are finished.
            total: The number of steps in all.
            status: A few words to show beside the count.
        """
        if interrupted.is_set():
            raise KeyboardInterrupt
        name = printable(name)
        is_new = name not in self._ids
        if is_new:
            self._ids[name] = self._bars.add_task(name, total=total, completed=done, status=printable(status))
        task = self._bars.tasks[self._ids[name]]
        if not is_new and task.completed == done == total:
            return
        self._bars.update(task.id, completed=done, status=printable(status))

        is_milestone = (is_new or done == total) and not self._brief
        is_overdue = time.monotonic() - self._printed_at > PLAIN_PROGRESS_SECONDS
        if self._bars.disable and (is_milestone or is_overdue):
            parts = [f"{name} {done}/{total}"]
            if status:
                parts.append(status)
            if task.time_remaining:
                parts.append(f"{timedelta(seconds=round(task.time_remaining))} left")
            note("  ".join(parts))
            self._printed_at = time.monotonic()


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
