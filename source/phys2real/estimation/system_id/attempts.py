"""The input of `diagnose` and `fit`: an `Attempt` for each trial in a push log, with its outcome.

A trial from `deploy` succeeded if its record says so. A trial in any other log succeeded if its last pose is within the
run's success tolerance of its goal. `evaluation.logged_trials` finds the logs and the records in a folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phys2real.core.episode import Episode, rows_before_holes
from phys2real.core.logs.reading import Log
from phys2real.core.stops import outcome_in_words
from phys2real.estimation.system_id.analysis import ObjectMismatch, object_warning, objection_to_object
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.poses import Pose, within

ORDINARY_STOPS = (None, "settled", "time_limit")
"""The stops of a trial that was not cut short."""


@dataclass(frozen=True)
class Attempt:
    """One logged trial, and how it ended."""

    name: str
    log: Path
    episode: Episode | None
    """None if the trial ended before the pushing began."""
    success: bool | None
    """None if the log has no goal, or was cut off before the goal was reached."""
    stop: str | None
    """The name of the stop that ended the trial, if the log or its record gives one."""
    detail: str = ""
    """The explanation of the stop in a deployment's record, with its remedy."""
    objection: str | None = None
    """Why the log seems to be of another object, if it does."""
    unusable: tuple[str, ...] = ()
    """Which of "target" and "goal" the log has columns for, but no usable values in."""

    @property
    def outcome(self) -> str:
        """How the trial ended, in words that can follow its name."""
        return outcome_in_words(self.success, self.stop)

    @property
    def goal(self) -> Pose | None:
        """The goal, as the tracker would report it."""
        return self.episode.goal if self.episode else None


def _warnings(log: Log) -> list[str]:
    """The log's own warnings, and one about the first stretch of missing rows."""
    holes = [episode.t[row : row + 2] for episode in log.episodes for row in rows_before_holes(episode)]
    if not holes:
        return list(log.warnings)
    start, end = holes[0]
    return [*log.warnings, f"{log.path} has no rows for {end - start:.1f} s, from t = {start:.1f} s."]


def with_logged_episode(attempt: Attempt, log: Log | None) -> tuple[Attempt, list[str]]:
    """Add its `log`, if that has rows, to a trial whose outcome is already known. Returns the attempt and warnings."""
    path = attempt.log
    if log is None:
        return attempt, [] if path.exists() else [f"{path} is missing, so only its outcome counts."]
    warnings = _warnings(log)
    if attempt.stop == "unfinished" and not log.is_cut:
        warnings.append(f"{path} is cut off: its trial never finished. It was read up to there.")
    longest = max(log.episodes, key=lambda episode: len(episode.t), default=None)
    return replace(attempt, episode=longest, unusable=log.unusable), warnings


def _judged(name: str, path: Path, episode: Episode, setup: TrainingSetup) -> Attempt:
    """The attempt in one episode. It succeeded if its last pose is within the run's tolerance of the goal."""
    stop = episode.stop.reason if episode.stop else None
    if episode.goal is None:
        success = None
    elif stop not in ORDINARY_STOPS or len(episode.seen) == 0:
        success = False
    else:
        success = bool(within(episode.pose[episode.seen[-1]], episode.goal, setup.settings.tolerances.success))
        if episode.objects and not success and stop != "time_limit":
            success = None  # a move that parks or parts an object ends once that is out of the way
    return Attempt(name, path, episode, success, stop)


def attempts_in_log(name: str, log: Log, setup: TrainingSetup) -> tuple[list[Attempt], list[str]]:
    """Judge a log that has no record of its outcome, and check that it is of the setup's object.

    Args:
        name: What to call the attempt. If the log has several episodes, each one's number is appended.
        log: The object's pushes, read in full.
        setup: The object, and the tolerance by which success is judged.

    Returns:
        An attempt for each episode, and warnings.
    """
    path = log.path
    if not log.episodes:
        return [], list(log.warnings)
    attempts = [
        _judged(name if len(log.episodes) == 1 else f"{name}, episode {number}", path, episode, setup)
        for number, episode in enumerate(log.episodes, start=1)
    ]
    last = attempts[-1]
    if log.is_cut and not last.success and not last.stop:
        attempts[-1] = replace(last, success=None)
    objection = objection_to_object(log.episodes, setup)
    wrong_object = [object_warning(path, objection)] if objection else []
    return [replace(each, objection=objection, unusable=log.unusable) for each in attempts], [
        *wrong_object,
        *_warnings(log),
    ]


def object_mismatch(attempts: Sequence[Attempt], setup: TrainingSetup) -> ObjectMismatch | None:
    """Which of the attempts' logs may be of another object than the setup's. None if none of them seems to be."""
    objections = {attempt.log: attempt.objection for attempt in attempts if attempt.objection}
    logs = len({attempt.log for attempt in attempts})
    return ObjectMismatch(setup.obj.name, objections, logs) if objections else None
