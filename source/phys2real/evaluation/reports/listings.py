"""The results of an evaluation as rows and columns of text, for its report. `summary` has the terminal's listing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from phys2real.control.registry import DEFAULT_METHOD
from phys2real.control.scenarios import Scenario
from phys2real.core.episode import TOUCHED
from phys2real.core.text import listed
from phys2real.evaluation.findings import (
    ENVELOPE_SUCCESS,
    EnvelopeCurve,
    Findings,
    PooledObjects,
    PooledSeeds,
    RunPairing,
    SuiteRow,
)
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.outcomes import CONTACTS
from phys2real.evaluation.reports.failures import cause_in_words, failures_by_object
from phys2real.evaluation.statistics import NOTABLE_TIME, Pairing, Ratio, Result
from phys2real.geometry.offsets import describe as describe_offset
from phys2real.task.settings import Tolerances

type Row = tuple[str, ...]

ARRANGING_TIME = "Time runs until they all are there for good, or to the time limit."
_PAIRING_COLUMNS = ("Trials gained", "Trials lost", "Change in time", "Verdict")
_VERDICT = f"A verdict needs p < 0.05 on those counts (McNemar's test), or a change in time beyond {NOTABLE_TIME:.0%}."


@dataclass(frozen=True)
class Listing:
    """Rows and columns of text, which a report or the terminal shows with a title above and a legend below."""

    columns: Row
    rows: list[Row]
    title: str = ""
    legend: str = ""
    words: int = 1
    """The number of leading columns that hold words, and are aligned left. The others hold numbers."""


def interval_of(bounds: tuple[float, float], digits: int = 1) -> str:
    """The interval of a rate, such as "86.2-100.0%"."""
    low, high = bounds
    return f"{100 * low:.{digits}f}-{100 * high:.{digits}f}%"


def _shares(shares: tuple[float, float] | None) -> str:
    return "-" if shares is None else f"{shares[0]:.0%}, {shares[1]:.0%}"


def percent_change(ratio: Ratio | None, digits: int = 1) -> str:
    """A ratio and its interval as a change in percent, such as "-11.0 ± 3.2%". No ratio gives a dash."""
    if ratio is None:
        return "-"
    middle, _, high = ratio
    return f"{100 * (middle - 1):+z.{digits}f} ± {100 * (high - middle):.{digits}f}%"


def _time(mean: float, interval: tuple[float, float] | None) -> str:
    return f"{mean:.1f} s" if interval is None else f"{mean:.1f} ± {interval[1] - mean:.1f} s"


def count_of(result: Result) -> str:
    """The successes and the trials, such as "23/24"."""
    return f"{result.successes}/{result.episodes}"


def lead_method(methods: Sequence[str]) -> str:
    """The method that the summary compares the others with."""
    return DEFAULT_METHOD if DEFAULT_METHOD in methods else methods[0]


def correction_note(findings: Findings) -> str:
    """A caution about the comparison with a parent run if the fine-tuned run corrects a calibration offset."""
    correction = findings.evaluations[0].run.settings.twin.correction
    if not any(correction):
        return ""
    return (
        f"The new run subtracts {describe_offset(correction)} from every pose, also in the default world, which has no "
        "offset. Once the cell is calibrated again, go back to the old run, or fit a new twin."
    )


def scenario_listings(evaluation: Evaluation, scenario: Scenario) -> list[Listing]:
    """The listings of one scenario: success, time, the estimate of the centre of mass, and the causes of failure."""
    results = [result for result in evaluation.results if result.scenario == scenario.name]
    if evaluation.objects:
        return [
            each for each in (_listed_objects(evaluation), *_arrangement_listings(evaluation, results)) if each.rows
        ]
    estimating = [result for result in results if result.final_com_error]
    listings = [
        _success_listing(results, evaluation.run.settings.tolerances),
        _time_listing(results, lead_method(evaluation.methods)),
    ]
    has_ensemble = any(each.ensemble is not None for kept in evaluation.episodes.values() for each in kept.values())
    listings += [_estimation_listing(estimating, has_ensemble), _failure_listing(results)]
    return [listing for listing in listings if listing.rows]


def _arrangement_listings(evaluation: Evaluation, results: Sequence[Result]) -> list[Listing]:
    success = _success_listing(results, evaluation.run.settings.tolerances)
    time = _time_listing(results, lead_method(evaluation.methods))
    failures: list[Row] = [
        (result.method, name or "-", f"{cause}: {cause_in_words(cause)}", str(count))
        for result in results
        for cause, name, count in failures_by_object(result)
    ]
    return [
        replace(
            success,
            legend="Every object must be within the tolerance, or wholly in its region. The error is that of the "
            "object that ended farthest from its goal. The interval is Wilson's.",
        ),
        Listing(
            (*time.columns, "Mean moves", "Trials with a bump"),
            [(*row, f"{each.moves:.1f}", str(each.bumps)) for row, each in zip(time.rows, results, strict=True)],
            "Time and moves",
            "Time until every object was at its goal for good, ± its 95% interval. A trial that failed counts with its "
            "whole time limit. A move pushes one object to its goal, to a parking place, or off a neighbour. A bump "
            "moves another object by accident. That is no failure if the object ends where it belongs.",
        ),
        Listing(("Method", "Object", "Cause", "Trials"), failures, "Causes of failure", words=3),
    ]


def _listed_objects(evaluation: Evaluation) -> Listing:
    """The start, the goal and the prior of each of the task's `[[objects]]`."""

    def in_words(pose: Sequence[float], without_yaw: str) -> str:
        yaw = f"{math.degrees(pose[2]):z.0f}°" if len(pose) == 3 else without_yaw
        return f"({100 * pose[0]:z.1f}, {100 * pose[1]:z.1f}) cm, {yaw}"

    rows: list[Row] = []
    for each, (prior, source) in zip(evaluation.run.protocol.objects, evaluation.priors.values(), strict=True):
        goal = in_words(each.goal, "any yaw") if each.goal else "a region" if each.region else "to stay where it is"
        rows.append(
            (each.name, in_words(each.start, "each yaw in turn"), goal, f"{prior} ({source})" if each.prior else "none")
        )
    legend = (
        "Each trial draws every object's centre of mass, mass and friction. Without a prior, a method starts from the "
        "centroid at uniform density."
    )
    return Listing(("Object", "Start", "Goal", "Prior"), rows, "Objects", legend, words=4)


def _success_listing(results: Sequence[Result], tolerances: Tolerances) -> Listing:
    columns = (
        "Method",
        f"Success: within {tolerances.describe('success')}",
        "95% interval",
        f"Within {tolerances.describe('tight')}",
        f"Within {tolerances.describe('fine')}",
        "Mean final error",
    )
    rows: list[Row] = [
        (
            result.method,
            count_of(result),
            interval_of(result.success_interval),
            f"{result.tight_rate:.0%}",
            f"{result.fine_rate:.0%}",
            f"{100 * result.position_error:.1f} cm, {math.degrees(result.yaw_error):.1f}°",
        )
        for result in results
    ]
    legend = "The object's distance from the goal at the end of the trial. The interval is Wilson's."
    return Listing(columns, rows, "Success and accuracy", legend)


def _time_listing(results: Sequence[Result], lead: str) -> Listing:
    baselines = sorted({name for result in results for name in result.time_against})
    rows: list[Row] = [
        (
            result.method,
            _time(result.time, result.time_interval),
            *(percent_change(result.time_against.get(name)) for name in baselines),
        )
        for result in results
    ]
    legend = (
        "Time until the object was first within the success tolerance, ± its 95% interval. If it never was, the trial "
        "counts with its whole time limit."
    )
    if baselines and lead not in baselines:
        legend += (
            f" Times here are relative to the baseline{'s' * (len(baselines) > 1)}, {listed(baselines)}, to show "
            f"what knowing the CoM is worth. The summary at the top compares with {lead}, to show whether to choose "
            "another method."
        )
    columns = ("Method", "Mean time", *(f"Time relative to {name}" for name in baselines))
    return Listing(columns, rows, "Time to the goal", legend)


def _estimation_listing(results: Sequence[Result], has_ensemble: bool) -> Listing:
    columns = (
        "Method",
        f"Error after {CONTACTS} pushes",
        "Coverage of the 90% interval then (x, y)",
        "Final error (x, y)",
        "Final coverage (x, y)",
        "Trials that contradicted the prior",
    )

    def millimetres(errors: tuple[float, float] | None) -> str:
        return "-" if errors is None else f"{1000 * errors[0]:.1f}, {1000 * errors[1]:.1f} mm"

    rows: list[Row] = [
        (
            result.method,
            "-" if result.com_error is None else f"{1000 * result.com_error:.1f} mm",
            _shares(result.com_coverage),
            millimetres(result.final_com_error),
            _shares(result.final_com_coverage),
            "-" if result.contradictions is None else f"{result.contradictions}/{result.episodes}",
        )
        for result in results
    ]
    legend = (
        "Errors are root mean squares, and a push is a control step with contact. Coverage is how often the method's "
        "90% interval held the true value: much less than 90% means that it is overconfident."
    )
    if has_ensemble:
        legend += " By the end, the adaptation ensemble (the students) may have forgotten the pushes."
    return Listing(columns, rows, "Estimate of the centre of mass", legend)


def _failure_listing(results: Sequence[Result]) -> Listing:
    rows: list[Row] = [
        (result.method, f"{cause}: {cause_in_words(cause)}", str(count))
        for result in results
        for cause, count in result.failures.items()
    ]
    return Listing(("Method", "Cause", "Trials"), rows, "Causes of failure", words=2)


def overview_listings(findings: Findings) -> list[Listing]:
    """The listings that span several evaluations: runs compared in pairs, and results pooled over seeds or objects."""
    listings = []
    if findings.comparison:
        listings.append(_comparison_listing(findings))
    if findings.pairings:
        listings.append(_pairing_listing(findings.pairings))
    if findings.pooled:
        listings.append(_pooled_listing(findings.pooled))
    if over_objects := findings.over_objects:
        listings.append(_objects_listing(over_objects))
    return listings


def _objects_listing(pooled: Sequence[PooledObjects]) -> Listing:
    rows: list[Row] = [
        (
            each.run + {"planar": "", "mujoco": ", MuJoCo", "isaaclab": ", Franka"}[each.engine],
            each.result.method,
            count_of(each.result),
            interval_of(each.result.success_interval),
            f"{each.result.tight_rate:.1%}, {each.result.fine_rate:.1%}",
            f"{each.result.time:.1f} s",
            f"{each.worst_object} {count_of(each.worst)}",
        )
        for each in pooled
    ]
    return Listing(
        ("Run", "Method", "Success", "95% interval", "Tight, fine success", "Mean time", "Worst object"),
        rows,
        title=f"Over {pooled[0].objects} objects",
        legend="All objects and scenarios together. The interval is for these objects, and says nothing of others.",
        words=2,
    )


def _scenario_names(rows: Sequence[tuple[str, str]]) -> list[str]:
    """A name for each (object, scenario): the scenario's, with the object's in front if there are several objects."""
    is_one_object = len({name for name, _ in rows}) == 1
    return [scenario if is_one_object else f"{name}, {scenario}" for name, scenario in rows]


def _pairing_cells(pairing: Pairing) -> Row:
    rates = (f"{count_of(each)} ({interval_of(each.success_interval, 0)})" for each in (pairing.old, pairing.new))
    return *rates, str(pairing.gained), str(pairing.lost), percent_change(pairing.time, 0), pairing.verdict


def _comparison_listing(findings: Findings) -> Listing:
    return Listing(
        ("World", "Old run", "New run", *_PAIRING_COLUMNS),
        [(world, *_pairing_cells(pairing)) for world, pairing in findings.comparison.items()],
        title="Compared with the run that it came from",
        legend=(
            f"Simulated on the planar engine, with {DEFAULT_METHOD} and no prior, on the same trials, with 95% "
            "intervals. Gained and lost: trials that only the new run, or only the old one, finished. The change "
            f"in time is relative to the old run. {_VERDICT} The other results on this page are in the twin. "
            f"{correction_note(findings)}"
        ).strip(),
    )


def _pairing_listing(pairings: Sequence[RunPairing]) -> Listing:
    scenarios = _scenario_names([(each.object, each.pairing.new.scenario) for each in pairings])
    return Listing(
        ("Run", "Scenario", "Method", "First run", "This run", *_PAIRING_COLUMNS),
        [
            (each.run, scenario, each.pairing.new.method, *_pairing_cells(each.pairing))
            for each, scenario in zip(pairings, scenarios, strict=True)
        ],
        title=f"Compared with {pairings[0].against}, on the same trials",
        legend=(
            "Every run is in the first one's task. Gained and lost: trials that only this run, or only the first, "
            f"finished. The change in time is relative to the first run, ± its 95% interval. {_VERDICT} It is about "
            "these two runs: to judge a change in training, train each side with several seeds."
        ),
        words=3,
    )


def _pooled_listing(pooled: Sequence[PooledSeeds]) -> Listing:
    rows: list[Row] = [
        (
            each.runs[0],
            scenario,
            each.method,
            str(len(each.seeds)),
            f"{each.successes}/{each.episodes}",
            interval_of(each.success_interval),
            interval_of(each.success_range),
            _time(each.time, each.time_interval),
        )
        for each, scenario in zip(
            pooled, _scenario_names([(each.object, each.scenario) for each in pooled]), strict=True
        )
    ]
    return Listing(
        ("First run", "Scenario", "Method", "Seeds", "Success", "95% interval", "Worst to best seed", "Mean time"),
        rows,
        title="Pooled over training seeds",
        legend="Runs that differ only in their seed. The intervals include the variation between seeds.",
        words=3,
    )


def envelope_listing(curves: Sequence[EnvelopeCurve]) -> Listing:
    """For each factor: the trained range, the range in which the method works, and where it first fails."""
    first = curves[0].results[0]
    return Listing(
        ("Factor", "Trained range", f"At least {ENVELOPE_SUCCESS:.0%} succeeded", "Falls below that at"),
        [_envelope_row(curve) for curve in curves],
        f"Operating envelope of {first.method} on scenario {first.scenario}, "
        f"from {first.episodes} simulated trials for each value",
    )


def _envelope_row(curve: EnvelopeCurve) -> Row:
    factor = curve.factor
    values = factor.values
    beside_working = sorted({curve.working.start - 1, curve.working.stop})
    falls = [
        f"{factor.describe(values[index])} ({count_of(curve.results[index])})"
        for index in beside_working
        if 0 <= index < len(values)
    ]
    return (
        factor.name,
        factor.describe(*factor.trained),
        factor.describe(*curve.holds) if curve.holds else "nowhere",
        ", ".join(falls) or "not reached",
    )


def suite_listing(rows: Sequence[SuiteRow]) -> Listing:
    """A row for each task and method. A task's name appears only in its first row."""
    baseline = next((row.baseline for row in rows if row.baseline), "the baseline")
    lines = []
    for row, before in zip(rows, [None, *rows], strict=False):
        result = row.result
        pairing = row.pairing
        figures = ["n/a", "", "", ""]
        if result is not None:
            touched = str(result.failures.get(TOUCHED, 0))
            figures = [count_of(result), interval_of(result.success_interval, 0), touched, f"{result.time:.1f} s"]
        against = (
            ["", ""]
            if pairing is None or pairing.time is None
            else [percent_change(pairing.time, 0), pairing.verdict.replace("REGRESSION", "worse")]
        )
        lines.append(("" if before and before.task == row.task else row.task, row.method, *figures, *against))
    return Listing(
        (
            "Task",
            "Method",
            "Success",
            "95% interval",
            "Collisions",
            "Mean time",
            f"Time relative to {baseline}",
            "Verdict",
        ),
        lines,
        title="Each task and method",
        legend=(
            "Collisions are trials that failed at an obstacle. Time runs until the object first reaches the goal, or "
            f"to the time limit. The time relative to {baseline} is on the same trials, ± its 95% interval. Better and "
            f"worse need p < 0.05 by McNemar's test; faster and slower, an interval wholly beyond {NOTABLE_TIME:.0%}. "
            "n/a: the run was not trained to push those objects with that method."
        ),
        words=2,
    )
