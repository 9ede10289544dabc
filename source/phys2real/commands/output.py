"""What the commands print on standard output."""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, cast

from rich.console import Console
from rich.table import Table

from phys2real.core.plugins import passing_on_output
from phys2real.core.processes import DEBUG, dropped
from phys2real.core.terminal import PrintableStream
from phys2real.core.text import one_line


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, for results alone.

    Meanwhile, what a user's own method or term prints or warns of goes to standard error, and what libraries do is
    dropped. With PHYS2REAL_DEBUG, all of it goes to standard error.
    """
    sys.stdout.flush()
    with (
        dropped(1) as original,
        os.fdopen(original, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as reserved,
        os.fdopen(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False) as nowhere,
        redirect_stdout(nowhere),
        # A progress bar replaces sys.stderr while it runs, so that lines appear above it.
        warnings.catch_warnings(action="default") if DEBUG else passing_on_output(lambda text: sys.stderr.write(text)),
    ):
        yield cast(TextIO, PrintableStream(reserved))


def print_json(stdout: TextIO, content: dict[str, Any]) -> None:
    """Print the one JSON object of --json."""
    print(json.dumps(content, allow_nan=False), file=stdout)


def print_answer(out: Console, text: str) -> None:
    """Print a command's opening sentences: wrapped on a terminal, and as one line in a file or a pipe."""
    out.print(one_line(text), style="bold", end="\n\n", soft_wrap=not out.is_terminal)


def print_table(out: Console, columns: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Print a table without borders.

    Args:
        out: The console to print on.
        columns: The headings.
        rows: The cells of each row.
        left: How many leading columns hold words, and are aligned left. The others hold numbers.
    """
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2 if out.width >= 90 else 1))
    for index, column in enumerate(columns):
        table.add_column(one_line(column), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(one_line, row))
    out.print(table)
    out.print()
