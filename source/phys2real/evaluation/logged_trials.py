"""Finding logged trials on disk, for `identify`, `diagnose`, `fit` and `imitate`.

These commands take CSV files, folders of them, and the folders that `deploy` and `eval --record` write. Such a folder
also says which object was pushed, with which pusher, and how each trial ended. This module reads that, and hands system
identification plain values: a `TrainingSetup`, and an `Attempt` for each trial.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from phys2real.core.errors import InputError
from phys2real.core.files import read_record
from phys2real.core.logs.reading import read_log, require_log_count
from phys2real.core.logs.selection import choose_name, pushes_of, require_pushes
from phys2real.core.text import listed
from phys2real.estimation.system_id.attempts import Attempt, attempts_in_log, with_logged_episode
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.hardware.records import SETTINGS_FILE, DeploymentFolder, TrialRecord
from phys2real.objects.contact_outline import as_met_by
from phys2real.objects.model import OBJECT_FILE, built_in_objects, load_object, same_outline
from phys2real.objects.pusher import GREATEST_RADIUS, SHAPES, Pusher
from phys2real.runs.info import LOGS_FOLDER, REPLAYS_FILE, ReplayList, TrialGroup
from phys2real.runs.run import RUN_FILE, ConfiguredRun
from phys2real.task.settings import Pace, TaskSettings

OUT_OF_ROUND_WARNING = (
    "The pusher is not round, but it is modelled as a disc. The error can look like a calibration offset, and the "
    "centre of mass is less certain than its sigma says. Push with a rod to measure either one."
)
_TRIAL_LOG = re.compile(r"trial-\d{3}\.csv")
_OTHER_FILE = re.compile(
    r"(approach|truth)-\d{3}\.csv|(trial|belief|arrangement)-\d{3}\.json|deployment\.json|report\.html"
)
_OTHER_FOLDER = re.compile(r"objects?|frames-\d{3}")


def _deployment_folder(path: Path) -> DeploymentFolder | None:
    """The deployment that `path` is, or of which it is a trial's log. None for any other folder or file."""
    if path.is_dir():
        folder = path
    elif _TRIAL_LOG.fullmatch(path.name):
        folder = path.parent
    else:
        return None
    return DeploymentFolder(folder) if (folder / SETTINGS_FILE).exists() else None


def _evaluated_group(place: Path) -> tuple[Path, TrialGroup] | None:
    """The evaluation's folder and the group of its trials whose logs lie in `place`. None for any other folder."""
    place = place.resolve()
    folder = place.parent.parent
    for group in _trial_groups(folder):
        if any(folder / Path(trial.log).parent == place for trial in group.trials):
            return folder, group
    return None


def _trial_groups(folder: Path) -> tuple[TrialGroup, ...]:
    """The logged trials of an evaluation's folder. Any other folder has none."""
    if not (folder / REPLAYS_FILE).is_file():
        return ()
    return read_record(folder / REPLAYS_FILE, ReplayList, "Run `eval` again.").groups


def _folder_of_logs(path: Path) -> Path:
    """The path itself; or for an evaluation's folder, the one inside it that holds the logs of its only experiment."""
    if not (path / REPLAYS_FILE).is_file():
        return path
    places = sorted(path.glob(f"{LOGS_FOLDER}/*/"))
    if not places:
        raise InputError(f"{path} has only a sample of its trials. Run `eval` again with --record.")
    if len(places) > 1:
        raise InputError(f"{path} has logs of {len(places)} scenarios or methods. Give one folder, as in {places[0]}.")
    return places[0]


def _is_companion_file(path: Path) -> bool:
    """Whether the file or folder is named like one of those that `deploy` writes beside the trials' logs."""
    if path.is_dir():
        return _OTHER_FOLDER.fullmatch(path.name) is not None and not any(path.glob("*.csv"))
    return _OTHER_FILE.fullmatch(path.name) is not None


def _logged_object(logs: Iterable[Path], name: str | None) -> Path | None:
    """The folder of the object that was pushed in these logs, or None if no folder beside them says.

    It is the copy that `deploy` or `eval` keeps, or the built-in object if that copy equals one. Among several
    objects, it is the one called `name`.
    """
    places = dict.fromkeys(log if log.is_dir() else log.parent for log in logs)
    copies = {load_object(copy).outline: copy for place in places if (copy := _object_beside(place, name))}
    if len(copies) > 1:
        first, second, *_ = copies.values()
        raise InputError(f"These logs are of different objects: {first} and {second}. Give the logs of one object.")
    if not copies:
        return None
    (copy,) = copies.values()
    obj = load_object(copy)
    built_in = built_in_objects().get(obj.name)
    return built_in if built_in is not None and load_object(built_in) == obj else copy


def _object_beside(place: Path, name: str | None) -> Path | None:
    """The copy of the object whose logs lie in this folder, if it is a deployment or among an evaluation's logs."""
    copy = None
    if folder := _deployment_folder(place):
        deployment = folder.deployment()
        pushed = {
            trial.pushed: folder.object_copy(deployment, trial.pushed) for trial in folder.trials() if trial.pushed
        }
        copy = _named(place, pushed, name) if pushed else folder.object
    elif evaluated := _evaluated_group(place):
        evaluation, group = evaluated
        several = {each.name: evaluation / each.object for each in group.objects}
        copy = _named(place, several, name) if several else evaluation / group.object
    return copy if copy is not None and (copy / OBJECT_FILE).is_file() else None


def _named(place: Path, folders: Mapping[str, Path], name: str | None) -> Path:
    """The folder of the object that the user means, among those of the logs in `place`."""
    if name is None and len(folders) == 1:
        (name,) = folders
    if name is None or name not in folders:
        raise InputError(f"{place} holds logs of {listed(list(folders))}. Choose one of them with --name.")
    return folders[name]


class LoggedPusher(NamedTuple):
    """The pusher that made some logs. The estimators model it as a disc."""

    radius: float
    """The radius of that disc [m]."""
    out_of_round: float
    """How far from that disc the pusher may touch an object [m]. It is zero for a rod."""
    shape: Pusher
    """The pusher itself, with its length."""


class _LoggedSettings(NamedTuple):
    """What a deployment or an evaluation has recorded of how its logs were made."""

    pusher: Pusher
    pace: Pace | None


def _logged_settings(logs: Sequence[Path]) -> dict[Path, _LoggedSettings]:
    """The settings of each deployment or evaluation that any of the logs belong to, by its folder."""
    found = {}
    for folder in filter(None, dict.fromkeys(map(_deployment_folder, logs))):
        deployment = folder.deployment()
        pace = None if deployment.speed is None else Pace(deployment.speed, 1 / deployment.period)
        found[folder.path] = _LoggedSettings(deployment.cell.pusher, pace)
    for place in dict.fromkeys(log if log.is_dir() else log.parent for log in logs):
        if evaluated := _evaluated_group(place):
            _, group = evaluated
            found[place] = _LoggedSettings(group.pusher, group.pace)
    return found


def _shared_radius(pushers: dict[Path, Pusher]) -> float | None:
    """The radius [m] that all the pushers have, or None if there are none. Different radii raise `InputError`."""
    paths_by_radius = {pusher.radius: path for path, pusher in pushers.items()}
    if len(paths_by_radius) > 1:
        radii = " and ".join(f"{1000 * radius:g} mm in {path}" for radius, path in paths_by_radius.items())
        raise InputError(f"These logs were made with pushers of different radii: {radii}. Give the logs of one.")
    return next(iter(paths_by_radius), None)


def choose_pusher(radius: float | None, logs: Sequence[Path], default: Pusher) -> LoggedPusher:
    """Decide which pusher made some logs.

    Args:
        radius: The value of `--pusher-radius` [m]. It overrides the radius from any other source.
        logs: CSV files and folders. If they belong to a deployment or an evaluation, its pusher is used.
        default: The pusher to assume if they do not.
    """
    pushers = {place: settings.pusher for place, settings in _logged_settings(logs).items()}
    if radius is None:
        radius = _shared_radius(pushers) or default.radius
    first = next(iter(pushers.values()), default)
    least = SHAPES[first.kind].least_radius
    if not least <= radius <= GREATEST_RADIUS:
        raise InputError(f"--pusher-radius must be from {least:g} to {GREATEST_RADIUS:g}, in metres, not {radius:g}.")
    kinds = {pusher.kind for pusher in pushers.values()} or {default.kind}
    shape = Pusher(kind=first.kind, radius=radius, length=first.length)
    return LoggedPusher(radius, max(Pusher(kind=kind).shape.out_of_round for kind in kinds), shape)


def _logged_pace(logs: Sequence[Path]) -> Pace | None:
    """The speed and the rate of the deployments and evaluations that the logs belong to, or None if none says."""
    found = [settings.pace for settings in _logged_settings(logs).values() if settings.pace is not None]
    paces = {f"{pace.speed:g} m/s and {pace.rate:g} Hz": pace for pace in found}
    if len(paces) > 1:
        raise InputError(f"Some of these logs were made at {', and some at '.join(paces)}. Give the logs of one pace.")
    return next(iter(paces.values()), None)


def open_setup(
    name: str,
    pusher_radius: float | None = None,
    logs: Sequence[Path] = (),
    pushed: str | None = None,
    logged_name: str | None = None,
    *,
    speed: float | None = None,
    rate: float | None = None,
) -> TrainingSetup:
    """Open the run that some logs are to be compared with.

    Args:
        name: A run. An object folder stands for a run of that object with the default settings.
        pusher_radius: The pusher's radius [m]. If None: that of the logs' deployment or evaluation, or else the run's.
        logs: CSV files and folders.
        pushed: The object that was pushed, for a run that takes any object. If None: the one in the logs' folder.
        logged_name: Which of the objects in that folder is meant, if it has several.
        speed: The top speed that the controller was given [m/s].
        rate: Its control rate [Hz]. If both are None: those of the logs' deployment or evaluation, or else the run's.
    """
    is_object_folder = (Path(name) / OBJECT_FILE).is_file() and not (Path(name) / RUN_FILE).exists()
    if is_object_folder and pushed is not None:
        raise InputError(f"{name} is an object already. Leave --object out, or give a run in its place.")
    logs = list(map(_folder_of_logs, logs))
    run = None if is_object_folder else ConfiguredRun.open(name)
    if run is not None:
        is_open = pushed is None and run.info.takes_any_object
        run = run.with_object(_logged_object(logs, logged_name) if is_open else pushed)
    settings = TaskSettings() if run is None else run.settings
    pusher = choose_pusher(pusher_radius, logs, settings.pusher)
    if run is None:
        obj = as_met_by(load_object(name), Path(name), pusher.shape)
    else:
        obj = run.with_settings(pusher=pusher.shape).obj
    pace = _logged_pace(logs) if speed is None and rate is None else settings.with_pace(speed, rate).pace
    return TrainingSetup(name, obj, settings, pusher.radius, run, pusher.out_of_round, pusher.shape, pace)


def _deployed_trials(path: Path, setup: TrainingSetup) -> dict[Path, TrialRecord]:
    """The records of the deployment that this folder or log belongs to, by the path of each trial's log."""
    folder = _deployment_folder(path)
    if folder is None:
        return {}
    deployment = folder.deployment()
    if not deployment.objects and deployment.outline != setup.obj.stored_outline:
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


def _require_pushed_object(folder: DeploymentFolder, name: str | None, setup: TrainingSetup) -> None:
    """Refuse a folder of several objects in which the one of this name is not the setup's."""
    if not same_outline(load_object(folder.object_copy(folder.deployment(), name)), setup.obj):
        raise InputError(
            f"In {folder.path}, the outline of {name} is not that of {setup.obj.name}. Choose another with --name, or "
            "give the run `any` and leave out --object."
        )


def arranged_logs(folder: Path) -> dict[Path, bool]:
    """Whether each logged trial succeeded, in a folder of several objects. It is empty for any other folder."""
    if deployment := _deployment_folder(folder):
        logs = {deployment.log(trial.number): trial.success for trial in deployment.trials() if trial.pushed}
        return {log: success for log, success in logs.items() if _has_rows(log)}
    groups = _trial_groups(folder)
    return {folder / trial.log: trial.cause is None for group in groups if group.objects for trial in group.trials}


def _has_rows(log: Path) -> bool:
    return log.exists() and log.read_bytes().count(b"\n") >= 2


def _logs(paths: Sequence[Path], setup: TrainingSetup) -> Iterator[tuple[Path, TrialRecord | None]]:
    """Each log that the files and folders hold, with its trial's record if it is from `deploy`."""
    for path in paths:
        if len(paths) > 1 and path.is_dir() and _is_companion_file(path):
            continue
        trials = _deployed_trials(path, setup)
        if path.is_dir():
            files = {file for file in path.iterdir() if file.suffix.lower() == ".csv" and not _is_companion_file(file)}
            if not files and not trials:
                raise InputError(f"{path} holds no push log. Give CSV logs, or a folder from `deploy`.")
            yield from ((log, trials.get(log)) for log in sorted(files | trials.keys()))
        elif len(paths) == 1 or not _is_companion_file(path):
            yield path, trials.get(path)


def read_attempts(
    paths: Sequence[Path],
    setup: TrainingSetup,
    show: Callable[[int, int], None] = lambda *done: None,
    logged_name: str | None = None,
) -> tuple[list[Attempt], list[str]]:
    """Read every attempt in some logs, including trials that ended before any pushing.

    Args:
        paths: CSV files and folders. A log that is given twice counts once.
        setup: The run and the object. A deployment of another object is refused.
        show: Called with the number of logs that have been read, and their total.
        logged_name: In logs of several objects, the one whose pushes are read. By default, the setup's own name.

    Returns:
        The attempts, and warnings for the user.
    """
    logs = {path.resolve(): (path, trial) for path, trial in _logs(list(map(_folder_of_logs, paths)), setup)}
    require_log_count(len(logs))
    are_names_unique = len({path.stem for path in logs}) == len(logs)
    read = {}
    for done, (path, trial) in enumerate(logs.values()):
        show(done, len(logs))
        if trial is None or _has_rows(path):
            read[path] = read_log(path, setup.obj.gyration_radius, in_full=True)
    chosen = choose_name(list(read.values()), setup.obj.name, logged_name)
    pushes = {path: pushes_of(log, chosen, setup.obj.height) for path, log in read.items()}
    if pushes:
        require_pushes(list(pushes.values()), chosen or setup.obj.name)

    for path in {path.parent for path, trial in logs.values() if trial and trial.pushed and trial.pushed == chosen}:
        _require_pushed_object(DeploymentFolder(path), chosen, setup)

    attempts = []
    warnings = [OUT_OF_ROUND_WARNING] if setup.out_of_round else []
    for path, trial in logs.values():
        name = path.stem if are_names_unique else str(path.with_suffix(""))
        if trial is None:
            found, noted = attempts_in_log(name, pushes[path], setup)
            attempts += found
        elif trial.pushed in (None, chosen):
            recorded = Attempt(name, path, None, trial.success, trial.stop, trial.detail)
            attempt, noted = with_logged_episode(recorded, pushes.get(path))
            attempts.append(attempt)
        else:
            continue
        warnings += noted
    if not any(attempt.episode for attempt in attempts):
        stops = ", ".join(sorted({str(attempt.stop) for attempt in attempts}))
        raise InputError(f"Every attempt ended before the pushing began ({stops}). See the deployment's report.")
    return attempts, warnings
