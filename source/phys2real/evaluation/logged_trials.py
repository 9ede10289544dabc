"""What a folder from `deploy` or `eval --record` says about the push logs in it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from phys2real.core.errors import InputError
from phys2real.core.files import read_record
from phys2real.hardware.records import SETTINGS_FILE, DeploymentFolder
from phys2real.objects import hand
from phys2real.objects.model import OBJECT_FILE, built_in_objects, load_object
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS, Pusher
from phys2real.perception.cell_layout import Rod
from phys2real.runs.replay_list import REPLAYS_FILE, ReplayList

HAND_WARNING = (
    f"The Hand's fingers are taken for a disc, and touch up to {1000 * hand.OUT_OF_ROUND:g} mm from it. "
    "That passes for a calibration offset, and makes the centre of mass less sure than its sigma says. "
    "Push with a rod to measure either."
)
_TRIAL_LOG = re.compile(r"trial-\d{3}\.csv")
_OTHER_FILE = re.compile(r"(approach|truth)-\d{3}\.csv|(trial|belief)-\d{3}\.json|deployment\.json|report\.html")
_OTHER_FOLDER = re.compile(r"object|frames-\d{3}")


def deployment_folder(path: Path) -> DeploymentFolder | None:
    """The deployment that `path` is, or of which it is a trial's log. None for any other folder or file."""
    if path.is_dir():
        folder = path
    elif _TRIAL_LOG.fullmatch(path.name):
        folder = path.parent
    else:
        return None
    return DeploymentFolder(folder) if (folder / SETTINGS_FILE).exists() else None


def is_companion_file(path: Path) -> bool:
    """Whether the file or folder is named like one of those that `deploy` writes beside the trials' logs."""
    if path.is_dir():
        return _OTHER_FOLDER.fullmatch(path.name) is not None and not any(path.glob("*.csv"))
    return _OTHER_FILE.fullmatch(path.name) is not None


def logged_object(logs: Iterable[Path]) -> Path | None:
    """The folder of the object that these logs and folders of logs were made with. None if none of them says.

    That is the copy that `deploy` or `eval` keeps, or the built-in object if it is a copy of one.
    """
    places = dict.fromkeys(log if log.is_dir() else log.parent for log in logs)
    copies = {load_object(copy).outline: copy for place in places if (copy := _object_beside(place))}
    if len(copies) > 1:
        first, second, *_ = copies.values()
        raise InputError(f"These logs are of different objects: {first} and {second}. Give the logs of one object.")
    if not copies:
        return None
    (copy,) = copies.values()
    obj = load_object(copy)
    built_in = built_in_objects().get(obj.name)
    return built_in if built_in is not None and load_object(built_in) == obj else copy


def _object_beside(place: Path) -> Path | None:
    """The copy of the object whose logs lie in this folder, if it is a deployment or among an evaluation's logs."""
    copy = None
    if deployment := deployment_folder(place):
        copy = deployment.object
    elif (replays := place.resolve().parent.parent / REPLAYS_FILE).is_file():
        for group in read_record(replays, ReplayList, "Give the object as --object.").groups:
            if any(replays.parent / Path(trial.log).parent == place.resolve() for trial in group.trials):
                copy = replays.parent / group.object
    return copy if copy is not None and (copy / OBJECT_FILE).is_file() else None


class LoggedPusher(NamedTuple):
    """The pusher that made some logs, as the disc that stands for it."""

    radius: float
    """[m]"""
    out_of_round: float
    """How far from that disc it may touch an object [m]. Only the Hand is not round."""
    shape: Pusher
    """The pusher itself, with its length."""


def _deployed_rods(logs: Iterable[Path]) -> dict[Path, Rod]:
    """The rod, or the Hand, of each deployment that any of the logs belong to, by its folder."""
    folders = dict.fromkeys(map(deployment_folder, logs))
    return {folder.path: folder.deployment().cell.rod for folder in folders if folder is not None}


def _shared_radius(rods: dict[Path, Rod]) -> float | None:
    """The one radius [m] that the rods have. None if there are none."""
    paths_by_radius = {rod.radius: path for path, rod in rods.items()}
    if len(paths_by_radius) > 1:
        listed = " and ".join(f"{1000 * radius:g} mm in {path}" for radius, path in paths_by_radius.items())
        raise InputError(f"These logs were made with rods of different radii: {listed}. Give the logs of one rod.")
    return next(iter(paths_by_radius), None)


def choose_pusher(radius: float | None, logs: Iterable[Path], default: Pusher) -> LoggedPusher:
    """That of the deployments that the logs belong to, or else `default`. A `radius` [m] takes the place of its own."""
    rods = _deployed_rods(logs)
    if radius is None:
        radius = _shared_radius(rods) or default.radius
    if not LEAST_RADIUS <= radius <= GREATEST_RADIUS:
        raise InputError(
            f"--pusher-radius must be from {LEAST_RADIUS:g} to {GREATEST_RADIUS:g}, in metres, not {radius:g}."
        )
    kinds = {rod.kind for rod in rods.values()} or {default.kind}
    first = next(iter(rods.values()), default)
    shape = Pusher(kind=first.kind, radius=radius, length=first.length)
    return LoggedPusher(radius, hand.OUT_OF_ROUND if "hand" in kinds else 0.0, shape)
