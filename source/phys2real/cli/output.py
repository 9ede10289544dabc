"""What the commands show: results on standard output, progress and notes on standard error."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO

from rich import progress
from rich.console import Console
from rich.table import Table

from phys2real.cli.main import interrupted
from phys2real.quiet import dropped

if TYPE_CHECKING:
    from phys2real.evaluation.evaluation import Evaluation

PLAIN_PROGRESS_SECONDS = 20.0


def console(file: TextIO | None = None) -> Console:
    """On `file`, or on standard error. Names and paths are printed as they are, never read as markup."""
    width = None if (file or sys.stderr).isatty() else 120
    return Console(file=file, stderr=file is None, markup=False, emoji=False, highlight=False, width=width)


def note(message: str) -> None:
    console().print(message, soft_wrap=True)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and meanwhile drop what libraries print to it."""
    sys.stdout.flush()
    with (
        dropped(1) as original,
        os.fdopen(original, "w", encoding="utf-8", closefd=False) as reserved,
        os.fdopen(1, "w", encoding="utf-8", closefd=False) as nowhere,
        redirect_stdout(nowhere),
    ):
        yield reserved


def print_json(stdout: TextIO, content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False), file=stdout)


def print_table(out: Console, columns: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns hold words, and the rest figures."""
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2 if out.width >= 90 else 1))
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*row)
    out.print(table)
    out.print()


def print_evaluation(stdout: TextIO, evaluation: "Evaluation") -> None:
    from phys2real.evaluation.evaluation import COLUMNS, COMPARISON_COLUMNS, LEGEND

    out = console(stdout)
    out.print(evaluation.title, style="bold", end="\n\n")
    for case, prior_note in zip(evaluation.cases, evaluation.prior_notes(), strict=True):
        out.print(prior_note)
        # Two tables for each case, with headings on two lines, fit 80 columns.
        for columns, rows in ((COLUMNS, evaluation.table()), (COMPARISON_COLUMNS, evaluation.comparison())):
            headings = [column.replace(" ", "\n", 1) for column in columns[1:]]
            print_table(out, headings, (row for name, *row in rows if name == case.name))
    out.print(LEGEND, style="dim", end="\n\n")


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
