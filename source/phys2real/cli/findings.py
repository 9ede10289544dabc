"""Printing what `train` and `eval` measured."""

from typing import TextIO

from phys2real.cli.output import print_table
from phys2real.evaluation.findings import Findings
from phys2real.reports.tables import case_tables, legend, prior_note, summary_tables
from phys2real.terminal import console


def print_findings(stdout: TextIO, findings: Findings) -> None:
    out = console(stdout)
    for evaluation in findings.evaluations:
        out.print(evaluation.title, style="bold", end="\n\n")
        for case in evaluation.cases:
            out.print(prior_note(case))
            for table in case_tables(evaluation, case):
                headings = [column.replace(" ", "\n", 1) for column in table.columns]  # to fit 80 columns
                print_table(out, headings, table.rows, table.words)
    out.print(legend(findings.evaluations[0]), style="dim", end="\n\n")
    for table in summary_tables(findings):
        out.print(table.title, style="bold")
        print_table(out, table.columns, table.rows, table.words)
        if table.legend:
            out.print(table.legend, style="dim", end="\n\n")
