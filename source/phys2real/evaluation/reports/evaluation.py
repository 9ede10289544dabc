"""An evaluation's folder: one self-contained page with no scripts, the same figures as JSON, and every trial."""

import math
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from phys2real.control.cases import Case
from phys2real.control.registry import DEFAULT_METHOD, find_method
from phys2real.core.episode import Episode
from phys2real.core.files import write_json
from phys2real.core.pages import REPORT_FILE, write_page
from phys2real.core.plots import as_svg
from phys2real.core.text import failures_shown
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.outcomes import CAUSES
from phys2real.evaluation.records import TRIALS_FILE, write_trials
from phys2real.evaluation.reports import figures, tables
from phys2real.evaluation.reports.animation import PLAYBACK_SPEED, Animation, animate
from phys2real.evaluation.reports.summary import COMPARISON_NOTE, summary_of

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
