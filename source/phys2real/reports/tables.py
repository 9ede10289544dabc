"""Findings as tables of text, for the terminal and for the page alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from phys2real.evaluation.comparison import Comparison
from phys2real.evaluation.envelope import HOLDS, Curve, Envelope
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.objects import OverObjects
from phys2real.evaluation.outcomes import CAUSES, CONTACTS
from phys2real.evaluation.pairing import NOTABLE_TIME, Pairing, Pooled, RunPairing
from phys2real.evaluation.statistics import Ratio, Result
from phys2real.evaluation.suite import SUITE_VERSION, SuiteRow
from phys2real.evaluation.touches import TOUCHED
from phys2real.methods.cases import Case
from phys2real.methods.registry import DEFAULT_METHOD
from phys2real.twin.measurement import shown

type Row = tuple[str, ...]

_PAIRING_COLUMNS = ("Gained", "Lost", "Time", "Verdict")
_VERDICT = f"A verdict needs p < 0.05 on those two counts, or else {NOTABLE_TIME:.0%} in time."


@dataclass(frozen=True)
class Table:
    columns: Row
    rows: list[Row]
    title: str = ""
    legend: str = ""
    words: int = 1
    """How many of the first columns hold words. The rest hold figures."""


def _interval(bounds: tuple[float, float], digits: int = 1) -> str:
    low, high = bounds
    return f"{100 * low:.{digits}f}-{100 * high:.{digits}f}%"


def _shares(shares: tuple[float, float] | None) -> str:
    return "-" if shares is None else f"{shares[0]:.0%}, {shares[1]:.0%}"


def _change(ratio: Ratio | None, digits: int = 1) -> str:
    if ratio is None:
        return "-"
    middle, _, high = ratio
    return f"{100 * (middle - 1):+z.{digits}f} ± {100 * (high - middle):.{digits}f}%"


def _time(mean: float, interval: tuple[float, float] | None) -> str:
    return f"{mean:.1f} s" if interval is None else f"{mean:.1f} ± {interval[1] - mean:.1f} s"


def _count(result: Result) -> str:
    return f"{result.successes}/{result.episodes}"


def prior_note(case: Case) -> str:
    return f"Case {case.name}. Prior: {case.prior}. Source: {case.prior_source}."


def legend(evaluation: Evaluation) -> str:
    """What the columns of `case_tables` mean."""
    tolerances = evaluation.run.settings.tolerances
    success = tolerances.describe("success")
    return (
        f"Success: within {success} at the end, with its Wilson interval. Tight: {tolerances.describe('tight')}. "
        f"Fine: {tolerances.describe('fine')}. "
        f"Pose error: mean at the end. Time: mean until first within {success}, ± its 95% interval; never getting "
        "there counts as the whole trial. CoM error (RMS) and cover (of the 90% interval): at the "
        f"{CONTACTS}th control step with contact; the final ones are at the end, when the students may have forgotten "
        "the pushes. Against: the change in time on the same trials, ± its 95% interval."
    )


def case_tables(evaluation: Evaluation, case: Case) -> list[Table]:
    """Success, then estimation and time, then the causes of any failures. Each is narrow enough for a terminal."""
    results = [result for result in evaluation.results if result.scenario == case.name]
    tables = [_success_table(results), _estimation_table(results)]
    failed = [result for result in results if result.failures]
    return [*tables, _failure_table(failed)] if failed else tables


def _success_table(results: Sequence[Result]) -> Table:
    columns = ("Method", "Success", "95% interval", "Tight", "Pose error", "Time", "CoM error", "Cover x, y")
    rows: list[Row] = [
        (
            result.method,
            _count(result),
            _interval(result.success_interval),
            f"{result.tight_rate:.0%}",
            f"{100 * result.position_error:.1f} cm {math.degrees(result.yaw_error):.1f}°",
            _time(result.time, result.time_interval),
            "-" if result.com_error is None else f"{100 * result.com_error:.1f} cm",
            _shares(result.com_coverage),
        )
        for result in results
    ]
    return Table(columns, rows)


def _estimation_table(results: Sequence[Result]) -> Table:
    references = sorted({name for result in results for name in result.time_against})
    columns = (
        "Method",
        "Fine",
        *(f"Against {name}" for name in references),
        "Final error x, y",
        "Cover x, y",
        "Prior rejected",
    )

    def millimetres(errors: tuple[float, float] | None) -> str:
        return "-" if errors is None else f"{1000 * errors[0]:.1f}, {1000 * errors[1]:.1f} mm"

    rows: list[Row] = [
        (
            result.method,
            f"{result.fine_rate:.0%}",
            *(_change(result.time_against.get(name)) for name in references),
            millimetres(result.final_com_error),
            _shares(result.final_com_coverage),
            "-" if result.contradictions is None else f"{result.contradictions}/{result.episodes}",
        )
        for result in results
    ]
    return Table(columns, rows)


def _failure_table(results: Sequence[Result]) -> Table:
    rows: list[Row] = [
        (result.method, f"{cause}: {CAUSES.get(cause, 'the engine ended it')}", str(count))
        for result in results
        for cause, count in result.failures.items()
    ]
    return Table(("Method", "Failure", "Trials"), rows, words=2)


def summary_tables(findings: Findings) -> list[Table]:
    """The comparison, the envelope, the pairings, and the pooled seeds and objects, as far as they were measured."""
    tables = []
    if findings.comparison:
        tables.append(_comparison_table(findings.comparison))
    if findings.envelope:
        tables.append(envelope_table(findings.envelope))
    if findings.pairings:
        tables.append(_pairing_table(findings.pairings))
    if findings.pooled:
        tables.append(_pooled_table(findings.pooled))
    if over_objects := findings.over_objects:
        tables.append(_objects_table(over_objects))
    return tables


def _objects_table(pooled: Sequence[OverObjects]) -> Table:
    rows: list[Row] = [
        (
            each.run if each.engine == "planar" else f"{each.run}, Franka",
            each.result.method,
            _count(each.result),
            _interval(each.result.success_interval),
            f"{each.result.tight_rate:.1%}, {each.result.fine_rate:.1%}",
            f"{each.result.time:.1f} s",
            f"{each.worst_object} {_count(each.worst)}",
        )
        for each in pooled
    ]
    return Table(
        ("Run", "Method", "Success", "95% interval", "Tight, fine", "Time", "Worst"),
        rows,
        title=f"Over {pooled[0].objects} objects",
        legend="All objects and cases together. The interval is for these objects, and says nothing of others.",
        words=2,
    )


def _case_names(rows: Sequence[tuple[str, str]]) -> list[str]:
    """From each row's object and case: the case's name, with the object's if there are several."""
    is_one_object = len({name for name, _ in rows}) == 1
    return [case if is_one_object else f"{name}, {case}" for name, case in rows]


def _pairing_cells(pairing: Pairing) -> Row:
    rates = (f"{_count(each)} ({_interval(each.success_interval, 0)})" for each in (pairing.old, pairing.new))
    return *rates, str(pairing.gained), str(pairing.lost), _change(pairing.time, 0), pairing.verdict


def _comparison_table(comparison: Comparison) -> Table:
    return Table(
        ("World", "Old run", "New run", *_PAIRING_COLUMNS),
        [(world, *_pairing_cells(pairing)) for world, pairing in comparison.pairings.items()],
        title="Against the run that it came from",
        legend=(
            f"Simulated on the planar engine, with {DEFAULT_METHOD} and no prior, on the same trials, with 95% "
            "intervals. Gained and lost: trials that only the new run, or only the old one, finished. Time: the new "
            f"run's against the old one's. {_VERDICT} The other figures are in the twin. {comparison.note}"
        ).strip(),
    )


def _pairing_table(pairings: Sequence[RunPairing]) -> Table:
    cases = _case_names([(each.object, each.pairing.new.scenario) for each in pairings])
    return Table(
        ("Run", "Case", "Method", "First run", "This run", *_PAIRING_COLUMNS),
        [
            (each.run, case, each.pairing.new.method, *_pairing_cells(each.pairing))
            for each, case in zip(pairings, cases, strict=True)
        ],
        title=f"Against {pairings[0].against}, on the same trials",
        legend=(
            "Every run is in the first one's task. Gained and lost: trials that only this run, or only the first, "
            f"finished. Time: this run's against the first one's, ± its 95% interval. {_VERDICT} It is about these "
            "two runs: to judge a change in training, train each side with several seeds."
        ),
        words=3,
    )


def _pooled_table(pooled: Sequence[Pooled]) -> Table:
    rows: list[Row] = [
        (
            each.runs[0],
            case,
            each.method,
            str(len(each.seeds)),
            f"{each.successes}/{each.episodes}",
            _interval(each.success_interval),
            _interval(each.success_range),
            _time(each.time, each.time_interval),
        )
        for each, case in zip(pooled, _case_names([(each.object, each.scenario) for each in pooled]), strict=True)
    ]
    return Table(
        ("Trained as", "Case", "Method", "Seeds", "Success", "95% interval", "Worst-best", "Time"),
        rows,
        title="Pooled over training seeds",
        legend="Runs that differ only in their seed. The intervals are over the runs, so they hold training's luck.",
        words=3,
    )


def envelope_table(envelope: Envelope) -> Table:
    episodes = envelope.curves[0].results[0].episodes
    return Table(
        ("Factor", "Trained with", f"At least {HOLDS:.0%} succeeded", "Falls off at"),
        [_envelope_row(curve) for curve in envelope.curves],
        f"Operating envelope of {envelope.method} on case {envelope.case}, from {episodes} simulated trials a value",
    )


def _envelope_row(curve: Curve) -> Row:
    unit = curve.factor.unit
    values = curve.factor.values
    beside_working = sorted({curve.working.start - 1, curve.working.stop})
    falls = [
        f"{shown(unit, values[index])} ({_count(curve.results[index])})"
        for index in beside_working
        if 0 <= index < len(values)
    ]
    return (
        curve.factor.name,
        shown(unit, *curve.factor.trained, between=" to "),
        shown(unit, *curve.holds, between=" to ") if curve.holds else "nowhere",
        ", ".join(falls) or "not reached",
    )


def suite_table(rows: Sequence[SuiteRow]) -> Table:
    """Each task's name is in its first row alone."""
    reference = next((row.reference for row in rows if row.reference), "the first")
    lines = []
    for row, before in zip(rows, [None, *rows], strict=False):
        result = row.result
        pairing = row.pairing
        figures = ["n/a", "", "", ""]
        if result is not None:
            touched = str(result.failures.get(TOUCHED, 0))
            figures = [_count(result), _interval(result.success_interval, 0), touched, f"{result.time:.1f} s"]
        against = (
            ["", ""]
            if pairing is None or pairing.time is None
            else [_change(pairing.time, 0), pairing.verdict.replace("REGRESSION", "worse")]
        )
        lines.append(("" if before and before.task == row.task else row.task, row.method, *figures, *against))
    return Table(
        ("Task", "Method", "Success", "95%", "Touched", "Time", f"Against {reference}", "Verdict"),
        lines,
        title=f"Suite {SUITE_VERSION}, simulated on the planar engine",
        legend=(
            "Touched: failures at an obstacle. Time: the mean until first at the goal; never getting there counts in "
            f"full. Against {reference}: the change in that on the same trials, ± its 95% interval. Better and worse "
            f"need p < 0.05 by McNemar's test; faster and slower, an interval wholly beyond {NOTABLE_TIME:.0%}. "
            "n/a: the run has not learned to push those objects by that method."
        ),
        words=2,
    )
