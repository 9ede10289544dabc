"""What a folder from `deploy` says about the push logs in it."""

import re
from collections.abc import Iterable
from pathlib import Path

from phys2real.errors import InputError
from phys2real.objects import hand
from phys2real.objects.pusher import GREATEST_RADIUS, LEAST_RADIUS, Pusher
from phys2real.robot.records import SETTINGS_FILE, Folder

HAND_WARNING = (
    f"The Hand's fingers are taken for a disc, and touch up to {1000 * hand.MISFIT:g} mm from it. That passes for a "
    "calibration offset, and makes the centre of mass less sure than its sigma says. Push with a rod to measure either."
)
_TRIAL_LOG = re.compile(r"trial-\d{3}\.csv")
_OTHER_FILE = re.compile(r"approach-\d{3}\.csv|(trial|belief)-\d{3}\.json|deployment\.json|report\.html")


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
    """Whether the file is named like one of those that `deploy` writes beside the trials' logs."""
    return _OTHER_FILE.fullmatch(path.name) is not None


def _deployed_radius(logs: Iterable[Path]) -> float | None:
    """The radius of the one rod that made those of the logs that belong to a deployment. None if none does."""
    folders = dict.fromkeys(map(deployment_folder, logs))
    paths_by_radius = {folder.deployment().cell.rod.radius: folder.path for folder in folders if folder is not None}
    if len(paths_by_radius) > 1:
        rods = " and ".join(f"{1000 * radius:g} mm in {path}" for radius, path in paths_by_radius.items())
        raise InputError(f"These logs were made with rods of different radii: {rods}. Give the logs of one rod.")
    return next(iter(paths_by_radius), None)


def choose_pusher_radius(given: float | None, logs: Iterable[Path], default: float) -> float:
    """The radius [m] that was given; or else that of the deployment that the logs belong to; or else `default`."""
    radius = given
    if radius is None:
        radius = _deployed_radius(logs) or default
    if not LEAST_RADIUS <= radius <= GREATEST_RADIUS:
        raise InputError(
            f"--pusher-radius must be from {LEAST_RADIUS:g} to {GREATEST_RADIUS:g}, in metres, not {radius:g}."
        )
    return radius


def pusher_misfit(logs: Iterable[Path], default: Pusher) -> float:
    """How far from its disc the pusher may touch [m]: that of the logs' deployments, or else `default`."""
    folders = dict.fromkeys(map(deployment_folder, logs))
    kinds = {folder.deployment().cell.rod.kind for folder in folders if folder is not None} or {default.kind}
    return hand.MISFIT if "hand" in kinds else 0.0
