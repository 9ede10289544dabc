"""Printing what `train` and `eval` measured."""

from typing import TextIO

from phys2real.commands.output import print_answer, print_table
from phys2real.core.terminal import console
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.reports.summary import summary_of


def print_findings(stdout: TextIO, findings: Findings) -> None:
    """Print the answer and its one table. Everything else is in the report."""
    summary = summary_of(findings)
    table = summary.listing
    out = console(stdout)
    print_answer(out, summary.text)
    if table.title:
        out.print(f"{table.title}:")
    print_table(out, table.columns, table.rows, table.words)
    if table.legend:
        out.print(table.legend, style="dim")
