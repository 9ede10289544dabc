"""The suite's folder: tables and a plot on a page, the same figures as JSON, and every trial."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from phys2real.control.registry import find_method
from phys2real.core.files import write_json
from phys2real.core.pages import REPORT_FILE, write_page
from phys2real.core.plots import as_svg
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.records import TRIALS_FILE, write_trials
from phys2real.evaluation.reports.evaluation import RESULTS_FILE
from phys2real.evaluation.reports.figures import legend_label, method_colours
from phys2real.evaluation.reports.summary import COMPARISON_NOTE, summary_of
from phys2real.evaluation.reports.tables import suite_table
from phys2real.evaluation.suite import SUITE_VERSION, SuiteRow


def suite_to_json(findings: Findings) -> dict[str, Any]:
    first = findings.evaluations[0]
    settings = {"suite_version": SUITE_VERSION, "run": first.run.name, "engine": first.engine, "seed": first.seed}
    return settings | {"simulated": True, "suite": [row.to_json() for row in findings.suite]}


def write_suite_report(folder: Path, findings: Findings) -> None:
    """Write the page, the figures as JSON and the table of every trial into `folder`, which exists."""
    summary = summary_of(findings)
    write_json(folder / RESULTS_FILE, {"summary": summary.text} | suite_to_json(findings))
    write_trials(folder, findings.evaluations)
    write_page(
        folder / REPORT_FILE,
        "evaluation/reports/suite.html.jinja",
        f"suite {SUITE_VERSION}",
        run=findings.evaluations[0].run.name,
        methods={row.method: find_method(row.method).summary for row in findings.suite},
        summary=summary,
        comparison_note=COMPARISON_NOTE,
        results=suite_table(findings.suite),
        plot=suite_plot(findings.suite),
        trials_file=TRIALS_FILE,
    )


def suite_plot(rows: Sequence[SuiteRow]) -> bytes:
    """For each task and method: success, and the time against the reference's, with their 95% intervals."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    colours = method_colours(list(dict.fromkeys(row.method for row in rows)))
    shifts = dict(zip(colours, np.linspace(-0.5, 0.5, len(colours) + 2)[1:], strict=False))
    figure = Figure(figsize=(10, 1.2 + len(tasks) * max(0.4, 0.1 * len(colours))), layout="constrained")
    success, time = figure.subplots(1, 2, sharey=True)
    for row in rows:
        place = tasks.index(row.task) + shifts[row.method]
        style: dict[str, Any] = {"fmt": "o", "ms": 3.5, "lw": 1, "color": colours[row.method]}
        if row.result is not None:
            rate, low, high = np.multiply(100, (row.result.success_rate, *row.result.success_interval))
            success.errorbar(
                rate, place, xerr=np.abs([[rate - low], [high - rate]]), label=legend_label(row.method), **style
            )
        if row.pairing is not None and row.pairing.time is not None:
            ratio, _, high = row.pairing.time
            time.errorbar(100 * (ratio - 1), place, xerr=100 * (high - ratio), **style)
    for axes in (success, time):
        for index in range(0, len(tasks), 2):
            axes.axhspan(index - 0.5, index + 0.5, color="#f4f5f6", zorder=0)
    reference = next((row.reference for row in rows if row.reference), "the reference")
    success.set(xlabel="success [%]", xlim=(-2, 102), yticks=range(len(tasks)), yticklabels=tasks)
    success.set_ylim(len(tasks) - 0.5, -0.5)
    time.axvline(0, color="#999999", lw=1, zorder=1)
    time.set_xscale("symlog", linthresh=25)
    time.set_xticks(ticks := [-50, -25, -10, 0, 10, 25, 50, 100, 200], map(str, ticks))
    time.set_xlabel(f"time relative to {reference} [%]", parse_math=False)
    return as_svg(figure)
