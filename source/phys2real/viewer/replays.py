"""The trials that a folder from `eval` or `deploy` holds, ready to be replayed.

An evaluation keeps only a sample of its trials, unless it was run with `--record`: see `Evaluation.episodes`. A
simulated trial is replayed with its true poses, and a deployment with the tracked ones.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.core.files import read_record
from phys2real.core.logs.csv_reading import read_columns
from phys2real.core.logs.streams import REQUIRED
from phys2real.core.stops import outcome_in_words
from phys2real.core.text import counted, failures_shown
from phys2real.geometry.arrays import Array
from phys2real.hardware.records import SETTINGS_FILE, Deployment, DeploymentFolder
from phys2real.objects.model import OBJECT_FILE, built_in_objects, flat_object, load_object
from phys2real.runs.info import REPLAYS_FILE, ReplayList
from phys2real.task.scene import GoalYaw, equal_yaws, nearest_goal
from phys2real.viewer.scene import Scenery

_TRIALS_FILE = "trials.csv"
"""As `evaluation.storage` names it. That module depends on torch, which a deployment does not load."""
_GOAL = ("goal_x", "goal_y", "goal_yaw")
_BELIEF = ("com_x", "com_y", "com_sigma_x", "com_sigma_y")
_TRUE_POSE = ("true_x", "true_y", "true_yaw")
_TRUE_COM = ("true_com_x", "true_com_y")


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

    def episode(self) -> Episode:
        """Read the log. If several yaws satisfy a goal, the goal is given the one nearest to where the object ended."""
        numbers = read_columns(self.log, REQUIRED, "episode", (*_GOAL, *_BELIEF, *_TRUE_POSE, *_TRUE_COM)).numbers
        rows = np.flatnonzero(np.isfinite([numbers[name] for name in ("t", "pusher_x", "pusher_y")]).all(axis=0))
        if not len(rows):
            raise InputError(f"{self.log} holds no push. Choose another trial.")
        rows = rows[np.argsort(numbers["t"][rows], kind="stable")]

        def columns(*names: str) -> Array | None:
            return np.column_stack([numbers[name][rows] for name in names]) if numbers.keys() >= set(names) else None

        known = np.column_stack([numbers[name][rows] for name in REQUIRED])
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
        )

    def _goals(self, goals: Array | None, poses: Array) -> list[tuple[int, tuple[float, float, float]]]:
        """For each goal in turn, the last row in which it was in force, and its pose."""
        if goals is None or not np.isfinite(goals).all():
            return []
        obj = self.scenery.obj
        equal = np.array(equal_yaws(obj, self.goal_yaw))
        found = []
        for last in np.flatnonzero(np.diff(goals, axis=0, append=np.inf).any(axis=1)).tolist():
            pose = np.where(np.isfinite(poses[last]), poses[last], goals[last])
            x, y, yaw = nearest_goal(goals[last], pose, equal, np.array(obj.centroid[:2])).tolist()
            found.append((last, (x, y, yaw)))
        return found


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
        successes = (
            [trial.success for trial in DeploymentFolder(self.folder).trials()]
            if is_deployment
            else _successes(self.folder)
        )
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
        scenery = Scenery(load_object(folder / group.object), folder / group.object, group.pusher, table=group.table)
        for trial in group.trials:
            if (folder / trial.log).is_file():
                verdict = "success" if trial.cause is None else f"failure ({trial.cause})"
                log = folder / trial.log
                own = replace(scenery, obstacles=trial.obstacles)
                words = outcome_in_words(not trial.cause, "time_limit" if trial.cause == "time" else trial.cause)
                replay = Replay(trial.title, verdict, not trial.cause, log, own, group.goal_yaw, trial.is_compared)
                trials.append(replace(replay, ending=f"It {words}."))
    return trials


def _deployed(folder: DeploymentFolder) -> tuple[list[Replay], bool]:
    deployment = folder.deployment()
    scenery = _scenery_of(folder, deployment)
    trials = [
        Replay(
            title=f"{deployment.object}, {deployment.method}, trial {trial.number}",
            verdict="success" if trial.success else f"failure ({trial.stop})",
            success=trial.success,
            log=folder.log(trial.number),
            scenery=replace(scenery, obstacles=trial.obstacles, table=trial.table),
            goal_yaw="exact",  # the log holds the nearest goal already
            true_com=trial.true_com,
            ending=f"It {outcome_in_words(trial.success, trial.stop)}. {trial.detail}".strip(),
        )
        for trial in folder.trials()
        if folder.log(trial.number).is_file() and folder.log(trial.number).read_bytes().count(b"\n") > 1
    ]
    return trials, deployment.simulated


def _scenery_of(folder: DeploymentFolder, deployment: Deployment) -> Scenery:
    """Format 1 stores no copy of the object. A built-in one is then found by its outline, and any other is a prism."""
    for place in (folder.object, *built_in_objects().values()):
        if (place / OBJECT_FILE).is_file() and (obj := load_object(place)).outline == deployment.outline:
            return Scenery(obj, place, deployment.cell.pusher)
    return Scenery(
        flat_object(deployment.object, deployment.outline, height=0.03, mass=0.2), None, deployment.cell.pusher
    )
