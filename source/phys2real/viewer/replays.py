"""The trials that a folder from `eval` or `deploy` holds, ready to be replayed.

An evaluation keeps only a sample of its trials, unless it was run with `--record`: see `Evaluation.episodes`. A
simulated trial is replayed with its true poses, and a deployment with the tracked ones. An arrangement on an arm is one
replay, joined from the logs of its moves.
"""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from phys2real.core.episode import NO_OBJECT, Episode, ObjectTrack
from phys2real.core.errors import InputError
from phys2real.core.files import read_record
from phys2real.core.logs.csv_reading import read_columns
from phys2real.core.logs.objects import HEIGHT, NAME_COLUMNS, POSE_COLUMNS, TRUE_POSE_COLUMNS, object_tracks
from phys2real.core.logs.streams import REQUIRED
from phys2real.core.stops import outcome_in_words
from phys2real.core.text import counted, failures_shown
from phys2real.geometry.arrays import Array
from phys2real.hardware.cell import FRANKA
from phys2real.hardware.records import SETTINGS_FILE, Arrangement, Deployment, DeploymentFolder
from phys2real.objects.model import OBJECT_FILE, PushObject, built_in_objects, flat_object, load_object
from phys2real.runs.info import REPLAYS_FILE, ListedTrial, ReplayList
from phys2real.task.goals import Goal, Region
from phys2real.task.scene import GoalYaw, equal_yaws, nearest_goal
from phys2real.task.surroundings import Layout, TablePolygon
from phys2real.viewer.scene import SceneObject, Scenery

_TRIALS_FILE = "trials.csv"
"""As `evaluation.storage` names it. That module depends on torch, which a deployment does not load."""
_GOAL = ("goal_x", "goal_y", "goal_yaw")
_BELIEF = ("com_x", "com_y", "com_sigma_x", "com_sigma_y")
_TRUE_POSE = ("true_x", "true_y", "true_yaw")
_TRUE_COM = ("true_com_x", "true_com_y")
_UNLOGGED_SPEED = 0.1
"""The pusher's lift after a move is not logged. It is replayed at this speed, and other pauses are left out [m/s]."""


@dataclass(frozen=True)
class Replay:
    """One trial. Its log is read only when it is shown."""

    title: str
    verdict: str
    success: bool
    log: Path
    scenery: Scenery
    goal_yaw: GoalYaw
    is_compared: bool = False
    """Whether it is the one trial of an evaluation's first scenario that is kept for every method."""
    true_com: tuple[float, float] | None = None
    ending: str = ""
    """How it ended, in a sentence or two."""
    later_logs: tuple[Path, ...] = ()
    """The logs that follow `log`, in an arrangement on an arm: those of each move's approach and of its push."""

    def episode(self) -> Episode:
        """Read the log. If several yaws satisfy a goal, the goal is given the one nearest to where the object ended."""
        first = self._read(self.log)
        return _joined([first, *map(self._read, self.later_logs)]) if self.later_logs else first

    def _read(self, log: Path) -> Episode:
        optional = *_GOAL, *_BELIEF, *_TRUE_POSE, *_TRUE_COM, HEIGHT, *POSE_COLUMNS, *TRUE_POSE_COLUMNS
        read = read_columns(log, REQUIRED, "episode", optional, coded=NAME_COLUMNS)
        rows = np.flatnonzero(np.isfinite([read.numbers[name] for name in ("t", "pusher_x", "pusher_y")]).all(axis=0))
        if not len(rows):
            raise InputError(f"{log} holds no push. Choose another trial.")
        rows = rows[np.argsort(read.numbers["t"][rows], kind="stable")]
        numbers = {name: values[rows] for name, values in read.numbers.items()}

        def columns(*names: str) -> Array | None:
            return np.column_stack([numbers[name] for name in names]) if numbers.keys() >= set(names) else None

        known = np.column_stack([numbers[name] for name in REQUIRED])
        objects, pushed = object_tracks(numbers, read.texts)
        if self.scenery.is_arrangement and not objects:
            raise InputError(f"{log} names none of its objects. Restore it from a copy, or choose another trial.")
        belief = columns(*_BELIEF)
        true_com = columns(*_TRUE_COM)
        goals = self._goals(columns(*_GOAL), known[:, 1:4])
        return Episode(
            t=known[:, 0],
            pose=known[:, 1:4],
            rod=known[:, 4:],
            goal=goals[-1][1] if goals else None,
            earlier_goals=tuple(goals[:-1]),
            belief=None if belief is None else belief.reshape(-1, 2, 2),
            true_pose=columns(*_TRUE_POSE),
            true_com=(None if self.true_com is None else np.array(self.true_com)) if true_com is None else true_com[0],
            pusher_height=numbers.get(HEIGHT),
            objects=objects,
            pushed=pushed,
        )

    def _goals(self, goals: Array | None, poses: Array) -> list[tuple[int, tuple[float, float, float]]]:
        """For each goal in turn, the last row in which it was in force, and its pose."""
        if goals is None or not np.isfinite(goals).all():
            return []
        obj = self.scenery.obj
        equal = np.array(equal_yaws(obj, "exact" if self.scenery.is_arrangement else self.goal_yaw))
        found = []
        for last in np.flatnonzero(np.diff(goals, axis=0, append=np.inf).any(axis=1)).tolist():
            pose = np.where(np.isfinite(poses[last]), poses[last], goals[last])
            x, y, yaw = nearest_goal(goals[last], pose, equal, np.array(obj.centroid[:2])).tolist()
            found.append((last, (x, y, yaw)))
        return found


def _joined(parts: Sequence[Episode]) -> Episode:
    """One episode of several objects, from the logs of their moves in turn. It holds only what the viewer draws."""
    names = list(dict.fromkeys(track.name for part in parts for track in part.objects))
    pieces: list[tuple[Array, ...]] = []
    goals = []
    rows, clock, last_tip = 0, 0.0, None
    for part in parts:
        assert part.pushed is not None
        count = len(part.t)
        tips = np.column_stack([part.rod, np.zeros(count) if part.pusher_height is None else part.pusher_height])
        if last_tip is not None:
            clock += np.nan_to_num(math.dist(last_tip, tips[0])) / _UNLOGGED_SPEED
        t = part.t - part.t[0] + clock
        places = [names.index(track.name) for track in part.objects]
        poses = np.full((count, len(names), 3), np.nan)
        poses[:, places] = np.stack([track.pose for track in part.objects], axis=1)
        pushed = np.where(part.pushed == NO_OBJECT, NO_OBJECT, np.take(places, part.pushed))
        belief = np.full((count, 2, 2), np.nan) if part.belief is None else part.belief
        pieces.append((t, part.pose, tips, poses, pushed, belief))
        rows, clock, last_tip = rows + count, t[-1], tips[-1]
        if part.goal is not None:
            goals.append((rows - 1, part.goal))
    t, pose, tips, poses, pushed, belief = map(np.concatenate, zip(*pieces, strict=True))
    return Episode(
        t=t,
        pose=pose,
        rod=tips[:, :2],
        goal=goals[-1][1] if goals else None,
        earlier_goals=tuple(goals[:-1]),
        belief=belief,
        pusher_height=tips[:, 2],
        objects=tuple(ObjectTrack(name, poses[:, index]) for index, name in enumerate(names)),
        pushed=pushed,
    )


@dataclass(frozen=True)
class Replays:
    """A folder's trials, the failures first."""

    trials: list[Replay]
    is_simulated: bool
    compared: list[Replay]
    """The same trial of each method, which a video shows side by side."""
    folder: Path

    def describe(self, shown: Sequence[Replay]) -> str:
        """Say how many of all the folder's trials failed, and how many of them are among those that are `shown`."""
        is_deployment = (self.folder / SETTINGS_FILE).is_file()
        successes = _deployed_successes(DeploymentFolder(self.folder)) if is_deployment else _successes(self.folder)
        if len(successes) < len(shown):
            return f"The list holds {counted(len(shown), 'trial')}, failures first. It may be only a sample."
        succeeded = sum(successes)
        succeeded_shown = sum(trial.success for trial in shown)
        failed = len(successes) - succeeded
        failed_shown = len(shown) - succeeded_shown
        text = failures_shown(failed, len(successes), failed_shown)
        if len(shown) == len(successes):
            return text
        if is_deployment and len(shown) == len(self.trials):
            return f"{text} The others ended before any push."
        tally = f"{failed:,} of {counted(len(successes), 'trial')} failed." if failed else text
        parts = [_share(failed_shown, failed, "failure", "failures")] * bool(failed)
        parts += [_share(succeeded_shown, succeeded, "success", "successes")] * bool(succeeded)
        is_full = len(shown) < len(self.trials)
        remedy = "It has no room for more." if is_full else "To keep every trial, run eval with --record."
        return f"{tally} The list holds {' and '.join(parts)}. {remedy}"


def _share(shown: int, total: int, singular: str, plural: str) -> str:
    """Such as "all 17 failures" or "2 of the 7 successes"."""
    if total == 1:
        return f"the one {singular}" if shown else f"no {singular}"
    if not shown:
        return f"none of the {total:,} {plural}"
    return f"all {total:,} {plural}" if shown == total else f"{shown:,} of the {total:,} {plural}"


def _deployed_successes(folder: DeploymentFolder) -> list[bool]:
    return [each.success for each in folder.arrangements() or folder.trials()]


def _successes(folder: Path) -> list[bool]:
    """Whether each of an evaluation's trials succeeded. It is empty if their file is missing or damaged."""
    try:
        with (folder / _TRIALS_FILE).open(encoding="utf-8", errors="replace", newline="") as file:
            return [bool(int(row["success"])) for row in csv.DictReader(file)]
    except (OSError, csv.Error, KeyError, TypeError, ValueError):
        return []


def read_replays(folder: Path) -> Replays:
    """The trials of a folder from `eval` or `deploy`; or an error that says why it has none."""
    if (folder / SETTINGS_FILE).is_file():
        trials, is_simulated = _deployed(DeploymentFolder(folder))
        remedy = "Every attempt ended before the pushing began: see its report.html."
    elif (folder / REPLAYS_FILE).is_file():
        trials, is_simulated = _evaluated(folder), True
        remedy = "Its logs are missing: run `eval` again."
    elif (folder / "results.json").is_file():
        raise InputError(f"{folder} has results, but no trials to replay. Run `phys2real eval`, and view its folder.")
    else:
        raise InputError(f"{folder} is not a folder from `eval` or `deploy`. Give one, such as evals/any-1.")
    if not trials:
        raise InputError(f"{folder} holds no trials. {remedy}")
    compared = [trial for trial in trials if trial.is_compared]
    return Replays(sorted(trials, key=lambda trial: trial.success), is_simulated, compared, folder)


def _evaluated(folder: Path) -> list[Replay]:
    listing = read_record(folder / REPLAYS_FILE, ReplayList, "Run `eval` again.")
    trials = []
    for group in listing.groups:
        objects = [
            SceneObject(
                obj=load_object(folder / each.object),
                folder=folder / each.object,
                name=each.name,
                goal=each.goal if each.region is None else Region(each.region),  # type: ignore[arg-type]
                goal_yaw=group.goal_yaw,
            )
            for each in group.objects
        ] or [SceneObject(load_object(folder / group.object), folder / group.object)]
        for trial in group.trials:
            if (log := folder / trial.log).is_file():
                verdict = "success" if trial.cause is None else f"failure ({trial.cause})"
                coms = trial.true_coms if len(trial.true_coms) == len(objects) else [None] * len(objects)
                weighted = [replace(each, true_com=com) for each, com in zip(objects, coms, strict=True)]
                scenery = Scenery(weighted, group.pusher, trial.obstacles, group.table)
                replay = Replay(trial.title, verdict, not trial.cause, log, scenery, group.goal_yaw, trial.is_compared)
                trials.append(replace(replay, ending=_ending(trial)))
    return trials


def _ending(trial: ListedTrial) -> str:
    words = outcome_in_words(not trial.cause, "time_limit" if trial.cause == "time" else trial.cause)
    return f"It {words}." + f" The object at fault: {trial.culprit}." * bool(trial.cause and trial.culprit)


def _deployed(folder: DeploymentFolder) -> tuple[list[Replay], bool]:
    deployment = folder.deployment()
    if not deployment.object:
        arranged = (_arranged(folder, deployment, each) for each in folder.arrangements())
        return list(filter(None, arranged)), deployment.simulated
    objects = [_only_object(folder, deployment)]
    trials = [
        Replay(
            title=f"{deployment.object}, {deployment.method}, trial {trial.number}",
            verdict="success" if trial.success else f"failure ({trial.stop})",
            success=trial.success,
            log=folder.log(trial.number),
            scenery=deployed_scenery(deployment, objects, trial.obstacles, trial.table),
            goal_yaw="exact",  # the log holds the nearest goal already
            true_com=trial.true_com,
            ending=f"It {outcome_in_words(trial.success, trial.stop)}. {trial.detail}".strip(),
        )
        for trial in folder.trials()
        if _has_rows(folder.log(trial.number))
    ]
    return trials, deployment.simulated


def _has_rows(log: Path) -> bool:
    return log.is_file() and log.read_bytes().count(b"\n") > 1


def _only_object(folder: DeploymentFolder, deployment: Deployment) -> SceneObject:
    """Format 1 stores no copy of the object. A built-in one is then found by its outline, and any other is a prism."""
    for place in (folder.object, *built_in_objects().values()):
        if (place / OBJECT_FILE).is_file() and (obj := load_object(place)).outline == deployment.outline:
            return SceneObject(obj, place)
    return SceneObject(flat_object(deployment.object, deployment.outline, height=0.03, mass=0.2), None)


def _arranged(folder: DeploymentFolder, deployment: Deployment, arrangement: Arrangement) -> Replay | None:
    """The replay of an arrangement, or None if the pusher never set out."""
    pairs = [(folder.approach_log(move.number), folder.log(move.number)) for move in arrangement.moves]
    logs = [log for pair in pairs for log in pair if _has_rows(log)]
    if not logs:
        return None
    objects = []
    for name in deployment.objects:
        place = folder.object_copy(deployment, name)
        if name in arrangement.objects or (place / OBJECT_FILE).is_file():
            objects.append(arranged_object(deployment, arrangement, name, load_object(place), place))
    last = arrangement.moves[-1]
    return Replay(
        title=f"{deployment.method}, arrangement {arrangement.number}",
        verdict="success" if arrangement.success else f"failure ({arrangement.stop})",
        success=arrangement.success,
        log=logs[0],
        later_logs=tuple(logs[1:]),
        scenery=deployed_scenery(deployment, objects, last.obstacles, last.table),
        goal_yaw=deployment.goal_yaw,
        ending=str(arrangement),
    )


def arranged_object(
    deployment: Deployment, arrangement: Arrangement, name: str, obj: PushObject, folder: Path
) -> SceneObject:
    """An object on an arm's table, with its goal where the tracker would report it.

    Args:
        deployment: The settings of the connection.
        arrangement: Gives the goal. An object that it does not list has none.
        name: The object's name.
        obj: Its shape.
        folder: The folder with its mesh.
    """
    outcome = arrangement.objects.get(name)
    goal: Goal | None = None
    if outcome is not None and outcome.region is not None:
        goal = Region(outcome.region)
    elif outcome is not None and outcome.goal is not None:
        goal = deployment.as_tracked(outcome.goal) if len(outcome.goal) == 3 else outcome.goal
    return SceneObject(obj, folder, name, goal, deployment.goal_yaw)


def deployed_scenery(
    deployment: Deployment, objects: Sequence[SceneObject], obstacles: Layout, table: TablePolygon
) -> Scenery:
    """The scenery of a deployment's cell. An arm that is not a Franka is not drawn.

    Args:
        deployment: Gives the arm and the pusher.
        objects: The objects on the table.
        obstacles: The fixed obstacles.
        table: The corners of the table's top, if they are known.
    """
    cell = deployment.cell
    return Scenery(objects, cell.pusher, obstacles, table, has_franka=cell.arm.driver == FRANKA)
