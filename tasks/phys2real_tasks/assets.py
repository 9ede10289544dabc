"""Fitting the scene's assets to the task."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from phys2real.core.errors import InputError
from phys2real.objects.fr3 import pushing_posture
from phys2real.objects.model import ASSETS
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.task.settings import TaskSettings

OWN_VIDEO_SOURCE = "sensor:phys2real"
"""The source of a video recorder that `video.ClipRecorder` stands in for."""
FRANKA_ASSET = ASSETS / "franka_fr3_rod.usda"
"""The arm with the default rod."""


def fit_robot(robot_cfg: Any, settings: TaskSettings) -> None:
    """Give the arm the task's rod or the Hand, unless the user has given it an asset of their own."""
    pusher = settings.pusher
    edges = [(settings.workspace.inner, 0.0), (settings.workspace.outer, 0.0)]
    with np.errstate(invalid="ignore"):
        postures = pushing_posture(edges, TIP_CLEARANCE + pusher.length)
    if not np.isfinite(postures).all():
        raise InputError(
            f"The Franka cannot hold a {pusher.kind} of {pusher.length:g} m upright {settings.workspace.describe()}. "
            "Narrow the workspace."
        )
    if pusher != Pusher() and Path(robot_cfg.spawn.usd_path) == FRANKA_ASSET:
        robot_cfg.spawn.usd_path = str(_franka_with(pusher))


def _franka_with(pusher: Pusher) -> Path:
    """An asset in a temporary folder that lasts as long as the process."""
    from phys2real.hardware.franka.usd import write_franka_usd  # configs import this module before USD may be loaded

    folder = tempfile.mkdtemp(prefix="phys2real-franka-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, FRANKA_ASSET.name)
    write_franka_usd(path, pusher)
    return path
