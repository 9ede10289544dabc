"""Notes and progress, on standard error."""

import sys
import time
from datetime import timedelta
from typing import TextIO

from rich import progress
from rich.console import Console

from phys2real.errors import interrupted

PLAIN_PROGRESS_SECONDS = 20.0


def console(file: TextIO | None = None) -> Console:
    """On `file`, or on standard error. Names and paths are printed as they are, never read as markup."""
    width = None if (file or sys.stderr).isatty() else 120
    return Console(file=file, stderr=file is None, markup=False, emoji=False, highlight=False, width=width)


def note(message: str) -> None:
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
        if interrupted.is_set():
            raise KeyboardInterrupt
        is_new = name not in self._ids
        if is_new:
            self._ids[name] = self._bars.add_task(name, total=total, completed=done, status=status)
        elif self._bars.tasks[self._ids[name]].completed == done == total:
            return
        self._bars.update(self._ids[name], completed=done, status=status)

        due = (
            (is_new or done == total) and not self._brief
        ) or time.monotonic() - self._printed_at > PLAIN_PROGRESS_SECONDS
        if self._bars.disable and due:
            remaining = self._bars.tasks[self._ids[name]].time_remaining
            left = f"{timedelta(seconds=round(remaining))} left" if remaining else ""
            note("  ".join(filter(None, [f"{name} {done}/{total}", status, left])))
            self._printed_at = time.monotonic()
