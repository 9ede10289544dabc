"""The summary and the report of a deployment. Both are made from its folder, and count every attempt in it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.core.logs.reading import read_log
from phys2real.core.reports import REPORT_FILE, wilson, write_page
from phys2real.core.stops import failures_in_words, outcome_in_words
from phys2real.core.text import counted, listed
from phys2real.core.top_view import OBJECT_COLOURS, DrawnObject, TopView
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.hardware.records import Arrangement, Deployment, DeploymentFolder, TrialRecord
from phys2real.objects.model import load_object

OUTCOME_COLUMNS = ("Trial", "Outcome", "Final error", "First at the goal", "Pushed for")
ARRANGEMENT_COLUMNS = ("Arrangement", "Outcome", "Objects at their goals", "Moves", "Took")
PURPOSES = {"goal": "to its goal", "park": "out of the way", "part": "away from a neighbour"}
"""Where a move of each purpose pushes its object."""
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


def summarise(trials: Sequence[TrialRecord | Arrangement]) -> dict[str, Any]:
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


def headline(trials: Sequence[TrialRecord | Arrangement], pushed: str, simulated: bool) -> str:
    """Sentences on how many attempts succeeded, and on how the others ended.

    Args:
        trials: The record of every attempt.
        pushed: The object's name, or a list of the objects' names.
        simulated: Whether the cell was simulated.
    """
    if not trials:
        return "No trial was attempted."
    summary = summarise(trials)
    low, high = summary["success_interval"]
    where = "in the simulated cell" if simulated else "on the arm"
    task = f"arranging {pushed}" if isinstance(trials[0], Arrangement) else f"pushing {pushed} to its goal"
    sentences = [
        f"{summary['successes']} of {counted(len(trials), 'attempt')} succeeded in {task} "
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


def arrangement_row(arrangement: Arrangement) -> tuple[str, ...]:
    """The arrangement's cells under `ARRANGEMENT_COLUMNS`."""
    verdicts = [each.at_goal for each in arrangement.objects.values() if each.goal or each.region]
    return (
        str(arrangement.number),
        outcome_in_words(arrangement.success, arrangement.stop, brief=True),
        f"{sum(map(bool, verdicts))} of {len(verdicts)}",
        str(len(arrangement.moves)),
        "-" if arrangement.stop == "unfinished" else f"{arrangement.seconds:.0f} s",
    )


def write_report(folder: DeploymentFolder) -> None:
    """Write report.html into the folder, from the records and logs that it holds."""
    deployment = folder.deployment()
    shared = {"deployment": deployment, "outcome_in_words": outcome_in_words, "degrees": math.degrees}
    if not deployment.object:
        page = _arrangements_page(folder, deployment) | shared
        write_page(folder.path / REPORT_FILE, "hardware/arrangements.html.jinja", "arranging objects", **page)
        return
    trials = folder.trials()
    write_page(
        folder.path / REPORT_FILE,
        "hardware/report.html.jinja",
        deployment.object,
        headline=headline(trials, deployment.object, deployment.simulated),
        goal_yaw=_GOAL_YAWS[deployment.goal_yaw],
        columns=OUTCOME_COLUMNS,
        trials=trials,
        outcome_row=outcome_row,
        has_true_com=any(trial.true_com is not None for trial in trials),
        pictures={trial.number: _picture(folder, deployment, trial, deployment.outline) for trial in trials},
        **shared,
    )


def _arrangements_page(folder: DeploymentFolder, deployment: Deployment) -> dict[str, Any]:
    """The variables of the report's template, for a connection whose trials are the moves of arrangements."""
    arrangements = folder.arrangements()
    outlines = {name: _stored_outline(folder.object_copy(deployment, name)) for name in deployment.objects}
    moved = dict.fromkeys(name for each in arrangements for name, end in each.objects.items() if end.goal or end.region)
    moves = [move for each in arrangements for move in each.moves]
    return {
        "headline": headline(arrangements, listed(list(moved)), deployment.simulated),
        "columns": ARRANGEMENT_COLUMNS,
        "arrangements": arrangements,
        "arrangement_row": arrangement_row,
        "purposes": PURPOSES,
        "colours": dict(zip(deployment.objects, cycle(OBJECT_COLOURS))),
        "before": {each.number: _table_picture(deployment, each, outlines, "start") for each in arrangements},
        "after": {each.number: _table_picture(deployment, each, outlines, "end") for each in arrangements},
        "pictures": {move.number: _move_picture(folder, deployment, move, outlines) for move in moves},
    }


def _stored_outline(object_folder: Path) -> tuple[Point, ...]:
    """The footprint of a copied object. A copy that is missing or damaged costs only its drawing."""
    try:
        return load_object(object_folder).footprint
    except InputError:
        return ()


def _drawn(outline: tuple[Point, ...], pose: Pose | None, goal: Sequence[Point] | Array = ()) -> DrawnObject:
    """An object in a top view. One without a pose is not drawn, but keeps its colour."""
    return DrawnObject(np.reshape(outline if pose else (), (-1, 2)), pose or (0.0, 0.0, 0.0), goal)


def _table_picture(
    deployment: Deployment, arrangement: Arrangement, outlines: Mapping[str, tuple[Point, ...]], when: str
) -> str:
    """The table from above at an arrangement's "start" or "end", with the goals, as an SVG element."""
    objects = []
    for name, outline in outlines.items():
        outcome = arrangement.objects.get(name)
        if outcome is None:
            objects.append(_drawn(outline, None))
            continue
        goal: Sequence[Point] | Array = outcome.region or ()
        if outcome.goal is not None and outline:
            goal = to_base_frame(outline, (*outcome.goal, (outcome.end or outcome.start)[2])[:3])
        objects.append(_drawn(outline, getattr(outcome, when), goal))
    surroundings = arrangement.moves[0] if arrangement.moves else deployment.cell
    view = TopView(
        objects=objects,
        workspace=deployment.cell.workspace.outline(),
        table=surroundings.table,
        obstacles=[each.polygon for each in surroundings.obstacles],
    )
    return view.to_svg(f"The table at the {when} of arrangement {arrangement.number}")


def _move_picture(
    folder: DeploymentFolder, deployment: Deployment, move: TrialRecord, outlines: Mapping[str, tuple[Point, ...]]
) -> str:
    others = [_drawn(outline, move.others.get(name)) for name, outline in outlines.items()]
    return _picture(folder, deployment, move, outlines.get(move.pushed or "", ()), others)


def _picture(
    folder: DeploymentFolder,
    deployment: Deployment,
    trial: TrialRecord,
    outline: tuple[Point, ...],
    others: Sequence[DrawnObject] = (),
) -> str:
    """The trial from above, as an SVG element: its start, its end, its goals and the paths in its log."""
    paths = _read_paths(folder.log(trial.number))
    view = TopView(
        footprint=np.reshape(outline, (-1, 2)),
        pose=trial.end,
        start=trial.start,
        goals=[trial.goal] if trial.goal else list(map(deployment.as_tracked, deployment.goals)),
        pusher_paths=[each.rod for each in paths],
        object_paths=[each.object for each in paths],
        workspace=deployment.cell.workspace.outline(),
        table=trial.table,
        obstacles=[each.polygon for each in trial.obstacles],
        objects=others,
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
