"""Gathering every attempt from push logs and deployment folders, also those that ended before any pushing."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phys2real.episodes.episode import Episode
from phys2real.episodes.log_reading import Log, read_log
from phys2real.errors import InputError
from phys2real.geometry.poses import Pose, within
from phys2real.robot.records import SETTINGS_FILE, Folder, Trial
from phys2real.task.settings import SUCCESS_TOLERANCE
from phys2real.twin.recognition import require_this_object
from phys2real.twin.subject import Subject
from phys2real.twin.track import holes

MAX_LOGS = 2000


@dataclass(frozen=True)
class Attempt:
    name: str
    log: Path
    episode: Episode | None
    goal: Pose | None
    """As the tracker would report it."""
    success: bool | None
    """None if the log has no goal, or was cut off on the way there."""
    stop: str | None


def _from_episode(name: str, path: Path, episode: Episode) -> Attempt:
    stop = episode.stop.reason if episode.stop else None
    goal, success = episode.goal, None
    if goal is not None:
        ran_out = stop in (None, "settled", "time_limit") and len(episode.seen) > 0
        success = ran_out and bool(within(episode.pose[episode.seen[-1]], goal, SUCCESS_TOLERANCE))
    return Attempt(name, path, episode, goal, success, stop)


def _deployed(path: Path, subject: Subject) -> dict[Path, Trial]:
    """The trials of the deployment that this folder or log belongs to, by their logs."""
    folder = Folder(path if path.is_dir() else path.parent)
    if (
        not (path.is_dir() or re.fullmatch(r"trial-\d{3}\.csv", path.name))
        or not (folder.path / SETTINGS_FILE).exists()
    ):
        return {}
    deployment = folder.deployment()
    if deployment.outline != subject.obj.outline:
        raise InputError(
            f"{path} is a log of another object, {deployment.object!r}, and {subject.name} is for "
            f"{subject.obj.name!r}. Give the run that was deployed."
        )
    return {folder.log(trial.number): trial for trial in folder.trials()}


def _is_beside_the_logs(path: Path) -> bool:
    """Whether it is one of the other files that `deploy` writes."""
    return bool(
        re.fullmatch(r"approach-\d{3}\.csv|(trial|belief)-\d{3}\.json|deployment\.json|report\.html", path.name)
    )


def _logs(paths: Sequence[Path], subject: Subject) -> Iterator[tuple[Path, Trial | None]]:
    for path in paths:
        trials = _deployed(path, subject)
        if not path.is_dir():
            if len(paths) == 1 or not _is_beside_the_logs(path):
                yield path, trials.get(path)
            continue
        logs = {each for each in path.iterdir() if each.suffix.lower() == ".csv" and not _is_beside_the_logs(each)}
        if logs or trials:
            yield from ((each, trials.get(each)) for each in sorted(logs | trials.keys()))
        else:
            raise InputError(f"{path} holds no push log. Give CSV logs, or a folder from `deploy`.")


def _holes(log: Log) -> Iterator[str]:
    spans = [episode.t[row : row + 2] for episode in log.episodes for row in holes(episode)]
    for start, end in spans[:1]:
        yield f"{log.path} has no rows for {end - start:.1f} s, from t = {start:.1f} s."


def read_attempts(
    paths: Sequence[Path], subject: Subject, show: Callable[[int, int], None] = lambda *done: None
) -> tuple[list[Attempt], list[str]]:
    """The attempts, and warnings. A log that is given twice counts once."""
    logs = {path.resolve(): (path, trial) for path, trial in _logs(paths, subject)}
    if not 1 <= len(logs) <= MAX_LOGS:
        raise InputError(f"Give 1 to {MAX_LOGS:,} push logs after RUN, not {len(logs):,}.")
    attempts, warnings = [], []
    are_names_unique = len({path.stem for path in logs}) == len(logs)
    for done, (path, trial) in enumerate(logs.values()):
        show(done, len(logs))
        name = path.stem if are_names_unique else str(path.with_suffix(""))
        if trial is not None and (not path.exists() or path.read_bytes().count(b"\n") < 2):
            warnings += [f"{path} is missing, so only its outcome counts."] * (not path.exists())
            attempts.append(Attempt(name, path, None, None, trial.success, trial.stop))
            continue
        log = read_log(path, subject.obj.gyration_radius, in_full=True)
        warnings += [*log.warnings, *_holes(log)]
        if trial is not None:
            if trial.stop == "unfinished" and not log.warnings:
                warnings.append(f"{path} is cut off: its trial never finished. It was read up to there.")
            found = _from_episode(name, path, max(log.episodes, key=lambda episode: len(episode.t)))
            attempts.append(Attempt(name, path, found.episode, found.goal, trial.success, trial.stop))
            continue
        require_this_object(path, log.episodes, subject)
        for number, episode in enumerate(log.episodes, start=1):
            attempts.append(
                _from_episode(name if len(log.episodes) == 1 else f"{name}, episode {number}", path, episode)
            )
        if log.is_cut and not attempts[-1].success and not attempts[-1].stop:
            attempts[-1] = replace(attempts[-1], success=None)
    if not any(attempt.episode for attempt in attempts):
        stops = ", ".join(sorted({str(attempt.stop) for attempt in attempts}))
        raise InputError(f"Every attempt ended before the pushing began ({stops}). See the deployment's report.")
    return attempts, warnings
