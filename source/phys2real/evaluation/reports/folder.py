"""Running a grid into a folder: report.html, results.json, trials.csv and the trials to replay.

The report is one self-contained page with no scripts.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from phys2real.control.registry import DEFAULT_METHOD, find_method
from phys2real.control.scenarios import Scenario
from phys2real.core.files import write_json
from phys2real.core.reports import REPORT_FILE, as_svg, write_page
from phys2real.core.terminal import note
from phys2real.core.text import failures_shown
from phys2real.core.top_view import OBJECT_COLOURS
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import Evaluation, Grid, Spectate, run_grid
from phys2real.evaluation.reports import figures, listings
from phys2real.evaluation.reports.animations import PLAYBACK_SPEED, animation
from phys2real.evaluation.reports.failures import cause_in_words, failure_in_words
from phys2real.evaluation.reports.summary import COMPARISON_NOTE, summary_of
from phys2real.evaluation.storage import TRIALS_FILE, LogWriter, write_trials
from phys2real.evaluation.suite import SUITE_VERSION
from phys2real.evaluation.trials import Batch
from phys2real.runs.compatibility import departures
from phys2real.runs.objects import open_objects

RESULTS_FILE = "results.json"
FAILURES_SHOWN = 6
"""The most failed trials that the report animates for one scenario."""


def evaluate_into(
    folder: Path, grid: Grid, device: str, record: bool = False, spectate: Spectate | None = None
) -> Findings:
    """Run a grid, and write its report, its results and its replays.

    Args:
        folder: An existing, empty folder.
        grid: The experiments, as `planning` gives them.
        device: The torch device that the simulation runs on.
        record: Also write the push log of every trial.
        spectate: Lets a viewer watch the trials. Like `record`, it skips those of a sweep or an envelope.
    """
    standard = [experiment for experiment in grid if experiment.study == "standard"]
    runs = [run for experiment in standard for run in experiment.runs.values()]
    runs = [each for run in runs for each in open_objects(run).values() or [run]]
    for departure in dict.fromkeys(departure for run in runs for departure in departures(run)):
        note(f"Warning: {departure}")
    logs = LogWriter(folder, has_several_objects=len(standard) > 1)

    def on_batch(evaluation: Evaluation, batch: Batch) -> None:
        if record and evaluation.experiment.is_reported_in_full:
            logs.record(evaluation, batch)

    findings = Findings(
        run_grid(
            grid,
            device,
            on_batch,
            lambda each: spectate(each) if spectate and each.experiment.is_reported_in_full else nullcontext(),
        )
    )
    write_report(folder, findings)
    logs.write_replays(findings.evaluations)
    return findings


def write_report(folder: Path, findings: Findings) -> None:
    """Write report.html, results.json and trials.csv into an existing folder."""
    summary = summary_of(findings)
    if findings.suite:
        results = findings.to_json()
        template, values = "suite", _suite_page(findings)
    else:
        evaluations = [{"run": each.label} | each.to_json() for each in findings.evaluations]
        results = {"evaluations": evaluations} | findings.studies_to_json()
        template, values = "evaluation", _evaluation_page(findings)
    write_json(folder / RESULTS_FILE, {"summary": summary.text} | results)
    write_trials(folder, findings.evaluations)

    methods = dict.fromkeys(method for each in findings.evaluations for method in each.experiment.methods)
    has_comparisons = len(methods) > 1 or len(findings.evaluations[0].experiment.runs) > 1
    write_page(
        folder / REPORT_FILE,
        f"evaluation/reports/{template}.html.jinja",
        summary=summary,
        methods={name: find_method(name).summary for name in methods},
        comparison_note=COMPARISON_NOTE if has_comparisons else "",
        trials_file=TRIALS_FILE,
        **values,
    )


def _suite_page(findings: Findings) -> dict[str, Any]:
    return {
        "title": f"suite {SUITE_VERSION}",
        "run": findings.evaluations[0].label,
        "results": listings.suite_listing(findings.suite),
        "plot": figures.suite_plot(findings.suite),
    }


def _evaluation_page(findings: Findings) -> dict[str, Any]:
    evaluations = findings.evaluations
    objects = list(dict.fromkeys(each.subject for each in evaluations))
    runs = {each.shown_label: each.run for each in evaluations}
    swept_scenarios = evaluations[0].experiment.scenarios if findings.sweep else ()
    return {
        "title": objects[0] if len(objects) == 1 else f"{len(objects)} objects",
        "overviews": listings.overview_listings(findings),
        "envelope_curves": figures.envelope_curves(findings.envelope) if findings.envelope else None,
        "sweeps": [(scenario.name, figures.sweep_curves(findings.sweep, scenario)) for scenario in swept_scenarios],
        "sections": [
            (each, [_scenario_section(each, scenario) for scenario in each.experiment.scenarios])
            for each in evaluations
        ],
        "trainings": [(label, run.info, figures.learning_curves(run)) for label, run in runs.items()],
        "object_colours": OBJECT_COLOURS,
        "playback_speed": PLAYBACK_SPEED,
    }


@dataclass(frozen=True)
class _ScenarioSection:
    """The part of the report about one scenario. Plots are SVG files, and animations are inline SVG elements."""

    name: str
    prior_note: str
    results: list[listings.Listing]
    error_cdfs: bytes
    example_method: str
    example: str
    estimates: bytes | None
    """None for several objects."""
    has_obstacles: bool
    has_estimate: bool
    has_ensemble: bool
    failures: list[tuple[str, str]]
    """A caption and an animation for each failed trial that is shown."""
    failures_note: str


def _scenario_section(evaluation: Evaluation, scenario: Scenario) -> _ScenarioSection:
    method = DEFAULT_METHOD if DEFAULT_METHOD in evaluation.methods else evaluation.methods[-1]
    example = evaluation.episodes[scenario.name, method][evaluation.example]
    results = [result for result in evaluation.results if result.scenario == scenario.name]
    trials = sum(result.episodes for result in results)
    failures = _failures(evaluation, scenario)
    return _ScenarioSection(
        name=scenario.name,
        prior_note=f"The prior on the centre of mass is {scenario.prior}. Source: {scenario.prior_source}.",
        results=listings.scenario_listings(evaluation, scenario),
        error_cdfs=as_svg(figures.error_cdfs(evaluation, scenario)),
        example_method=method,
        example=animation(evaluation, (scenario.name, method), evaluation.example),
        estimates=None if evaluation.objects else figures.com_estimates(example, scenario, method),
        has_obstacles=bool(example.obstacles),
        has_estimate=evaluation.outcomes[scenario.name, method][evaluation.example].final_com is not None,
        has_ensemble=example.ensemble is not None,
        failures=failures,
        failures_note=failures_shown(trials - sum(result.successes for result in results), trials, len(failures)),
    )


def _failures(evaluation: Evaluation, scenario: Scenario) -> list[tuple[str, str]]:
    """The failed trials to show. The causes take turns, and within a cause the methods do, so every kind is seen."""
    by_cause: dict[str, dict[str, list[tuple[str, int]]]] = {}
    for method in reversed(evaluation.methods):
        for index in evaluation.episodes[scenario.name, method]:
            if cause := evaluation.outcomes[scenario.name, method][index].cause:
                by_cause.setdefault(cause, {}).setdefault(method, []).append((method, index))
    chosen = _in_turn([_in_turn(list(by_method.values())) for by_method in by_cause.values()])

    shown = []
    for method, index in chosen[:FAILURES_SHOWN]:
        key = scenario.name, method
        outcome = evaluation.outcomes[key][index]
        seconds = evaluation.episodes[key][index].t[-1]
        caption = f"Trial {index + 1} of {method} failed ({outcome.cause}). "
        if evaluation.objects:
            failure = outcome.detail or f"{failure_in_words(str(outcome.cause), outcome.culprit)}."
            caption += f"At {seconds:.1f} s: {failure}"
        else:
            caption += (
                f"{cause_in_words(str(outcome.cause)).capitalize()}. At {seconds:.1f} s it was "
                f"{100 * outcome.position_error:.1f} cm and {math.degrees(outcome.yaw_error):.0f}° from the goal."
            )
        shown.append((caption, animation(evaluation, key, index)))
    return shown


def _in_turn[Item](lists: list[list[Item]]) -> list[Item]:
    """The first item of each list, then the second of each, and so on."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]
