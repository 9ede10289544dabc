"""An evaluation's folder: one self-contained page with no scripts, the same figures as JSON, and every trial.

The suite's folder: tables and a plot on a page, the same figures as JSON, and every trial.

A simulated episode as the values of an animated SVG.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from phys2real.control.cases import Case
from phys2real.control.registry import DEFAULT_METHOD, find_method
from phys2real.core.episode import Episode
from phys2real.core.files import write_json
from phys2real.core.reports import REPORT_FILE, as_svg, pairs, view_box, write_page
from phys2real.core.text import failures_shown
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.outcomes import CAUSES, goals_in_force
from phys2real.evaluation.reports import figures, tables
from phys2real.evaluation.reports.figures import legend_label, method_colours
from phys2real.evaluation.reports.summary import COMPARISON_NOTE, summary_of
from phys2real.evaluation.reports.tables import suite_table
from phys2real.evaluation.storage import TRIALS_FILE, write_trials
from phys2real.evaluation.suite import SUITE_VERSION, SuiteRow
from phys2real.geometry.poses import to_base_frame
from phys2real.runs.run import Run

PLAYBACK_SPEED = 2
_PAUSE_SECONDS = 2.0
"""The last moment is held for this long, so that the ending can be seen before it starts again."""
_MOST_FRAMES = 300
_BORDER = 0.03


@dataclass(frozen=True)
class Animation:
    """Lists of points and angles, as SVG takes them. Points are in metres, in the robot's base frame."""

    view_box: str
    seconds: float
    workspace: str
    table: str
    obstacles: list[str]
    outline: str
    goal_outlines: list[str]
    com: list[float]
    positions: str
    degrees: str
    beliefs: str | None
    rod: str
    rod_trail: str
    rod_radius: float


def animate(episode: Episode, run: Run, shows_belief: bool) -> Animation:
    assert episode.true_pose is not None and episode.true_com is not None and episode.belief is not None
    period = run.settings.period
    last = len(episode.t) - 1
    stride = 1 + last // _MOST_FRAMES
    pause = round(_PAUSE_SECONDS / period)
    rows = np.arange(0, last + pause + 1, stride).clip(max=last)
    pose = episode.true_pose[rows]
    rod = episode.rod[rows]

    workspace = np.array(run.workspace.outline())
    shown = np.vstack([workspace, *(to_base_frame(run.obj.footprint, each) for each in pose)])
    goals = [goal[-1] for _, goal in goals_in_force(episode, run)]
    return Animation(
        view_box=view_box(shown, _BORDER),
        seconds=round(len(rows) * stride * period / PLAYBACK_SPEED, 2),
        workspace=pairs(workspace),
        table=pairs(run.settings.table) if run.settings.table else "",
        obstacles=list(map(pairs, episode.obstacles)),
        outline=pairs(run.obj.footprint),
        goal_outlines=[pairs(to_base_frame(run.obj.footprint, goal)) for goal in goals],
        com=episode.true_com.round(4).tolist(),
        positions=pairs(pose[:, :2], ";"),
        degrees=";".join(f"{yaw:.1f}" for yaw in np.degrees(np.unwrap(pose[:, 2]))),
        beliefs=pairs(episode.belief[rows, 0], ";") if shows_belief else None,
        rod=pairs(rod, ";"),
        rod_trail=pairs(rod),
        rod_radius=run.settings.pusher.radius,
    )


RESULTS_FILE = "results.json"
FAILURES_SHOWN = 6
"""The most failed trials that are animated for one case."""


@dataclass(frozen=True)
class _CaseSection:
    name: str
    prior_note: str
    tables: list[tables.Table]
    error_cdfs: bytes
    example_method: str
    example: Animation
    estimates: bytes
    has_students: bool
    failures: list[tuple[str, Animation]]
    """Captions and pictures."""
    failures_note: str
    """How many trials failed, and how many of them are shown."""


def write_report(folder: Path, findings: Findings) -> None:
    """Write the page, the figures as JSON and the table of every trial into `folder`, which exists."""
    evaluations = findings.evaluations
    first = evaluations[0]
    summary = summary_of(findings)
    figures_of_each = [{"run": each.label or each.run.name} | each.to_json() for each in evaluations]
    write_json(
        folder / RESULTS_FILE, {"summary": summary.text, "evaluations": figures_of_each, **findings.extras_to_json()}
    )
    write_trials(folder, evaluations)

    methods = dict.fromkeys(method for evaluation in evaluations for method in evaluation.methods)
    runs = {evaluation.label: evaluation.run for evaluation in evaluations}
    names = list(dict.fromkeys(evaluation.run.obj.name for evaluation in evaluations))
    pushed = names[0] if len(names) == 1 else f"{len(names)} objects"
    write_page(
        folder / REPORT_FILE,
        "evaluation/reports/evaluation.html.jinja",
        pushed,
        object_name=pushed,
        methods={name: find_method(name).summary for name in methods},
        summary=summary,
        comparison_note=COMPARISON_NOTE if len(methods) > 1 or len(runs) > 1 else "",
        overviews=tables.overview_tables(findings),
        envelope_curves=figures.envelope_curves(findings.envelope) if findings.envelope else None,
        sections=[
            (evaluation, [_case_section(evaluation, case) for case in evaluation.cases]) for evaluation in evaluations
        ],
        sweeps=[(case.name, figures.sweep_curves(findings.sweep, case)) for case in first.cases if findings.sweep],
        trainings=[(label, run.info, figures.learning_curves(run)) for label, run in runs.items()],
        playback_speed=PLAYBACK_SPEED,
        trials_file=TRIALS_FILE,
    )


def _case_section(evaluation: Evaluation, case: Case) -> _CaseSection:
    method = DEFAULT_METHOD if DEFAULT_METHOD in evaluation.methods else evaluation.methods[-1]
    example = evaluation.examples[case.name, method]
    results = [result for result in evaluation.results if result.scenario == case.name]
    trials = sum(result.episodes for result in results)
    failures = _failures(evaluation, case)
    return _CaseSection(
        name=case.name,
        prior_note=tables.prior_note(case),
        tables=tables.case_tables(evaluation, case),
        error_cdfs=as_svg(figures.error_cdfs(evaluation, case)),
        example_method=method,
        example=_animate(evaluation, case, method, example),
        estimates=figures.com_estimates(example, case, method),
        has_students=example.ensemble is not None,
        failures=failures,
        failures_note=failures_shown(trials - sum(result.successes for result in results), trials, len(failures)),
    )


def _animate(evaluation: Evaluation, case: Case, method: str, episode: Episode) -> Animation:
    has_estimate = evaluation.outcomes[case.name, method][0].final_com is not None
    return animate(episode, evaluation.run, shows_belief=has_estimate)


def _failures(evaluation: Evaluation, case: Case) -> list[tuple[str, Animation]]:
    """The causes take turns, and within a cause the methods do, so that every kind of failure is seen."""
    by_cause: dict[str, dict[str, list[tuple[str, int]]]] = {}
    for method in reversed(evaluation.methods):
        for index in evaluation.failures[case.name, method]:
            cause = str(evaluation.outcomes[case.name, method][index].cause)
            by_cause.setdefault(cause, {}).setdefault(method, []).append((method, index))
    chosen = _in_turn([_in_turn(list(by_method.values())) for by_method in by_cause.values()])

    shown = []
    for method, index in chosen[:FAILURES_SHOWN]:
        episode = evaluation.failures[case.name, method][index]
        outcome = evaluation.outcomes[case.name, method][index]
        caption = (
            f"Trial {index + 1} of {method} failed ({outcome.cause}). "
            f"{CAUSES.get(str(outcome.cause), 'the engine ended it').capitalize()}. "
            f"At {episode.t[-1]:.1f} s it was {100 * outcome.position_error:.1f} cm and "
            f"{math.degrees(outcome.yaw_error):.0f}° from the goal."
        )
        shown.append((caption, _animate(evaluation, case, method, episode)))
    return shown


def _in_turn[Item](lists: list[list[Item]]) -> list[Item]:
    """The first item of each list, then the second of each, and so on."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]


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
