"""Gathering every attempt from push logs and deployment folders, also those that ended before any pushing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phys2real.core.episode import Episode, rows_before_holes
from phys2real.core.errors import InputError
from phys2real.core.logs.reading import Log, read_log, require_log_count
from phys2real.core.stops import outcome_in_words
from phys2real.estimation.system_id.analysis import ObjectDoubt, object_warning, objection_to_object
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.evaluation.logged_trials import HAND_WARNING, deployment_folder, is_companion_file
from phys2real.geometry.poses import Pose, within
from phys2real.hardware.records import TrialRecord

ORDINARY_STOPS = (None, "settled", "time_limit")
"""A trial that ends in one of these ways ran its course."""


@dataclass(frozen=True)
class Attempt:
    """One trial, and how it ended."""

    name: str
    log: Path
    episode: Episode | None
    """None if it ended before the pushing began."""
    success: bool | None
    """None if the log has no goal, or was cut off on the way there."""
    stop: str | None
    detail: str = ""
    """What a deployment's record says of the stop, and of its remedy."""
    objection: str | None = None
    """Why its log seems to be of another object, if it does."""
    unusable: tuple[str, ...] = ()
    """Those of "target" and "goal" that its log has columns for which cannot be used."""

    @property
    def outcome(self) -> str:
        """How it ended, in words that follow its name."""
        return outcome_in_words(self.success, self.stop)

    @property
    def goal(self) -> Pose | None:
        """The goal, as the tracker would report it."""
        return self.episode.goal if self.episode else None


def _deployed_trials(path: Path, setup: TrainingSetup) -> dict[Path, TrialRecord]:
    """The trials of the deployment that this folder or log belongs to, by their logs."""
    folder = deployment_folder(path)
    if folder is None:
        return {}
    deployment = folder.deployment()
    if deployment.outline != setup.obj.outline:
        if setup.run is not None and setup.run.info.takes_any_object:
            raise InputError(
                f"{path} is a log of {deployment.object!r}, whose outline is not that of {setup.obj.name!r}. "
                "Give the object that was pushed as --object."
            )
        raise InputError(
            f"{path} is a log of another object, {deployment.object!r}, and {setup.name} is for "
            f"{setup.obj.name!r}. Give the run that was deployed."
        )
    return {folder.log(trial.number): trial for trial in folder.trials()}


def _logs(paths: Sequence[Path], setup: TrainingSetup) -> Iterator[tuple[Path, TrialRecord | None]]:
    """Each log that the files and folders hold, with its trial's record if it is from `deploy`."""
    for path in paths:
        if len(paths) > 1 and path.is_dir() and is_companion_file(path):
            continue
        trials = _deployed_trials(path, setup)
        if path.is_dir():
            files = {file for file in path.iterdir() if file.suffix.lower() == ".csv" and not is_companion_file(file)}
            if not files and not trials:
                raise InputError(f"{path} holds no push log. Give CSV logs, or a folder from `deploy`.")
            yield from ((log, trials.get(log)) for log in sorted(files | trials.keys()))
        elif len(paths) == 1 or not is_companion_file(path):
            yield path, trials.get(path)


def _warnings(log: Log) -> list[str]:
    """The log's own warnings, and one of its first hole."""
    holes = [episode.t[row : row + 2] for episode in log.episodes for row in rows_before_holes(episode)]
    if not holes:
        return list(log.warnings)
    start, end = holes[0]
    return [*log.warnings, f"{log.path} has no rows for {end - start:.1f} s, from t = {start:.1f} s."]


def _read_deployed(name: str, path: Path, trial: TrialRecord, setup: TrainingSetup) -> tuple[list[Attempt], list[str]]:
    """The one attempt in a log from `deploy`, whose record says how it ended; and warnings."""
    attempt = Attempt(name, path, None, trial.success, trial.stop, trial.detail)
    if not path.exists():
        return [attempt], [f"{path} is missing, so only its outcome counts."]
    has_rows = path.read_bytes().count(b"\n") >= 2
    if not has_rows:
        return [attempt], []
    log = read_log(path, setup.obj.gyration_radius, in_full=True)
    warnings = _warnings(log)
    if trial.stop == "unfinished" and not log.is_cut:
        warnings.append(f"{path} is cut off: its trial never finished. It was read up to there.")
    longest = max(log.episodes, key=lambda episode: len(episode.t))
    return [replace(attempt, episode=longest, unusable=log.unusable)], warnings


def _judged(name: str, path: Path, episode: Episode, setup: TrainingSetup) -> Attempt:
    """The attempt, with success going by its last pose and the run's tolerance."""
    stop = episode.stop.reason if episode.stop else None
    if episode.goal is None:
        success = None
    elif stop not in ORDINARY_STOPS or len(episode.seen) == 0:
        success = False
    else:
        success = bool(within(episode.pose[episode.seen[-1]], episode.goal, setup.settings.tolerances.success))
    return Attempt(name, path, episode, success, stop)


def _read_plain(name: str, path: Path, setup: TrainingSetup) -> tuple[list[Attempt], list[str]]:
    """An attempt for each episode of a log that has no record beside it; and warnings."""
    log = read_log(path, setup.obj.gyration_radius, in_full=True)
    attempts = [
        _judged(name if len(log.episodes) == 1 else f"{name}, episode {number}", path, episode, setup)
        for number, episode in enumerate(log.episodes, start=1)
    ]
    last = attempts[-1]
    if log.is_cut and not last.success and not last.stop:
        attempts[-1] = replace(last, success=None)
    objection = objection_to_object(log.episodes, setup)
    doubts = [object_warning(path, objection)] if objection else []
    return [replace(each, objection=objection, unusable=log.unusable) for each in attempts], [*doubts, *_warnings(log)]


def object_doubt(attempts: Sequence[Attempt], setup: TrainingSetup) -> ObjectDoubt | None:
    """The doubt that the attempts' logs are of the setup's object, if any of them raises one."""
    objections = {attempt.log: attempt.objection for attempt in attempts if attempt.objection}
    logs = len({attempt.log for attempt in attempts})
    return ObjectDoubt(setup.obj.name, objections, logs) if objections else None


def read_attempts(
    paths: Sequence[Path], setup: TrainingSetup, show: Callable[[int, int], None] = lambda *done: None
) -> tuple[list[Attempt], list[str]]:
    """The attempts in these logs and folders, and warnings. A log that is given twice counts once."""
    logs = {path.resolve(): (path, trial) for path, trial in _logs(paths, setup)}
    require_log_count(len(logs))
    are_names_unique = len({path.stem for path in logs}) == len(logs)
    attempts = []
    warnings = [HAND_WARNING] if setup.out_of_round else []
    for done, (path, trial) in enumerate(logs.values()):
        show(done, len(logs))
        name = path.stem if are_names_unique else str(path.with_suffix(""))
        found, noted = _read_plain(name, path, setup) if trial is None else _read_deployed(name, path, trial, setup)
        attempts += found
        warnings += noted
    if not any(attempt.episode for attempt in attempts):
        stops = ", ".join(sorted({str(attempt.stop) for attempt in attempts}))
        raise InputError(f"Every attempt ended before the pushing began ({stops}). See the deployment's report.")
    return attempts, warnings
