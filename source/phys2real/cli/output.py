"""What the commands print on standard output."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table

from phys2real.quiet import dropped


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and meanwhile drop what libraries print to it."""
    sys.stdout.flush()
    with (
        dropped(1) as original,
        os.fdopen(original, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as reserved,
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
