"""The summary and the report of a deployment. Both are made from its folder, and count every attempt in it."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.core.logs.reading import read_log
from phys2real.core.reports import REPORT_FILE, wilson, write_page
from phys2real.core.stops import failures_in_words, outcome_in_words
from phys2real.core.text import counted
from phys2real.core.top_view import TopView
from phys2real.geometry.arrays import Array
from phys2real.hardware.records import Deployment, DeploymentFolder, TrialRecord

OUTCOME_COLUMNS = ("Trial", "Outcome", "Final error", "First at the goal", "Pushed for")
ROWS_PER_POINT = 5
"""A path is drawn through one in this many rows of its log."""
_GOAL_YAWS = {
    "exact": "",
    "unless_round": "The goal's yaw counts unless the object is round.",
    "symmetric": "Any yaw at which the object looks as it does at the goal counts.",
    "free": "Only the goal's position counts, and not its yaw.",
}
_TINY_OBJECT = 1e-6  # a size [m] at which the log reader never takes a fast turn for degrees; these logs are radians


class _Paths(NamedTuple):
    """Where the object's origin and the pusher went, each (n, 2) in the base frame."""

    object: Array
    rod: Array


def summarise(trials: Sequence[TrialRecord]) -> dict[str, Any]:
    """The counts and the success rate, under the keys that `deploy --json` prints."""
    successes = sum(trial.success for trial in trials)
    return {
        "attempts": len(trials),
        "successes": successes,
        "success_rate": successes / len(trials) if trials else None,
        "success_interval": wilson(successes, len(trials)) if trials else None,
        "unaided_successes": sum(trial.success and not trial.interventions for trial in trials),
        "tight_successes": sum(trial.tight for trial in trials),
        "stops": dict(Counter(trial.stop for trial in trials).most_common()),
        "interventions": sum(len(trial.interventions) for trial in trials),
    }


def headline(trials: Sequence[TrialRecord], pushed: str, simulated: bool) -> str:
    """Sentences on how many attempts succeeded, and on how the others ended.

    Args:
        trials: The record of every attempt.
        pushed: The object's name.
        simulated: Whether the cell was simulated.
    """
    if not trials:
        return "No trial was attempted."
    summary = summarise(trials)
    low, high = summary["success_interval"]
    where = "in the simulated cell" if simulated else "on the arm"
    sentences = [
        f"{summary['successes']} of {counted(len(trials), 'attempt')} succeeded in pushing {pushed} to its goal "
        f"{where} (95% interval {low:.0%} to {high:.0%}).",
        failures_in_words([trial.stop for trial in trials if not trial.success]),
    ]
    if summary["interventions"]:
        sentences.append(
            f"The operator intervened {counted(summary['interventions'], 'time')}; "
            f"{summary['unaided_successes']} of the successes had no help."
        )
    return " ".join(filter(None, sentences))


def outcome_row(trial: TrialRecord) -> tuple[str, ...]:
    """The trial's cells under `OUTCOME_COLUMNS`."""
    error = "-"
    if trial.position_error is not None and trial.yaw_error is not None:
        error = f"{100 * trial.position_error:.1f} cm, {math.degrees(trial.yaw_error):.1f}°"
    return (
        str(trial.number),
        outcome_in_words(trial.success, trial.stop, brief=True),
        error,
        "-" if trial.time is None else f"{trial.time:.1f} s",
        "-" if trial.stop == "unfinished" else f"{trial.duration:.1f} s",
    )


def write_report(folder: DeploymentFolder) -> None:
    """Write report.html into the folder, from the records and logs that it holds."""
    deployment = folder.deployment()
    trials = folder.trials()
    write_page(
        folder.path / REPORT_FILE,
        "hardware/report.html.jinja",
        deployment.object,
        deployment=deployment,
        headline=headline(trials, deployment.object, deployment.simulated),
        goal_yaw=_GOAL_YAWS[deployment.goal_yaw],
        columns=OUTCOME_COLUMNS,
        trials=trials,
        outcome_row=outcome_row,
        outcome_in_words=outcome_in_words,
        has_true_com=any(trial.true_com is not None for trial in trials),
        pictures={trial.number: _picture(deployment, trial, folder.log(trial.number)) for trial in trials},
        degrees=math.degrees,
    )


def _picture(deployment: Deployment, trial: TrialRecord, log: Path) -> str:
    """The trial from above, as an SVG element: its start, its end, its goals and the paths in its log."""
    paths = _read_paths(log)
    view = TopView(
        footprint=deployment.outline,
        pose=trial.end,
        start=trial.start,
        goals=deployment.tracked_goals,
        pusher_paths=[each.rod for each in paths],
        object_paths=[each.object for each in paths],
        workspace=deployment.cell.workspace.outline(),
        table=trial.table,
        obstacles=[each.polygon for each in trial.obstacles],
    )
    return view.to_svg(f"The paths of trial {trial.number}")


def _read_paths(log: Path) -> list[_Paths]:
    """The paths of each episode in a push log. One that is missing, empty or damaged has none, and costs no report."""
    try:
        episodes = read_log(log, _TINY_OBJECT).episodes
    except (InputError, OSError):
        return []
    return [_paths_of(episode) for episode in episodes]


def _paths_of(episode: Episode) -> _Paths:
    positions = episode.pose[episode.seen, :2]
    return _Paths(object=positions[::ROWS_PER_POINT], rod=episode.rod[::ROWS_PER_POINT])
