"""What a folder from `deploy` says about the push logs in it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from phys2real.errors import InputError
from phys2real.objects import hand
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS, Pusher
from phys2real.robot.cell import Rod
from phys2real.robot.records import SETTINGS_FILE, Folder

HAND_WARNING = (
    f"The Hand's fingers are taken for a disc, and touch up to {1000 * hand.OUT_OF_ROUND:g} mm from it. "
    "That passes for a calibration offset, and makes the centre of mass less sure than its sigma says. "
    "Push with a rod to measure either."
)
_TRIAL_LOG = re.compile(r"trial-\d{3}\.csv")
_OTHER_FILE = re.compile(r"(approach|truth)-\d{3}\.csv|(trial|belief)-\d{3}\.json|deployment\.json|report\.html")
_OTHER_FOLDER = re.compile(r"object|frames-\d{3}")


def deployment_folder(path: Path) -> Folder | None:
    """The deployment that `path` is, or of which it is a trial's log. None for any other folder or file."""
    if path.is_dir():
        folder = path
    elif _TRIAL_LOG.fullmatch(path.name):
        folder = path.parent
    else:
        return None
    return Folder(folder) if (folder / SETTINGS_FILE).exists() else None


def is_companion_file(path: Path) -> bool:
    """Whether the file or folder is named like one of those that `deploy` writes beside the trials' logs."""
    if path.is_dir():
        return _OTHER_FOLDER.fullmatch(path.name) is not None and not any(path.glob("*.csv"))
    return _OTHER_FILE.fullmatch(path.name) is not None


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
