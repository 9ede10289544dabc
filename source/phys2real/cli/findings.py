"""Printing what `train` and `eval` measured."""

from typing import TextIO

from rich.console import Console

from phys2real.cli.output import print_table
from phys2real.evaluation.findings import Findings
from phys2real.reports.tables import Table, case_tables, legend, prior_note, suite_table, summary_tables
from phys2real.terminal import console


def print_findings(stdout: TextIO, findings: Findings) -> None:
    out = console(stdout)
    if findings.suite:
        _print_summary(out, suite_table(findings.suite))
        return
    for evaluation in findings.evaluations:
        out.print(evaluation.title, style="bold", end="\n\n")
        for case in evaluation.cases:
            out.print(prior_note(case))
            for table in case_tables(evaluation, case):
                headings = [column.replace(" ", "\n", 1) for column in table.columns]  # to fit 80 columns
                print_table(out, headings, table.rows, table.words)
    out.print(legend(findings.evaluations[0]), style="dim", end="\n\n")
    for table in summary_tables(findings):
        _print_summary(out, table)


def _print_summary(out: Console, table: Table) -> None:
    out.print(table.title, style="bold")
    print_table(out, table.columns, table.rows, table.words)
    if table.legend:
        out.print(table.legend, style="dim", end="\n\n")
