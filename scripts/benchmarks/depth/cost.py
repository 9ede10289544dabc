"""The time that the tracker takes on one core, at 640 x 480, while the rod pushes and turns an object."""

import time
from pathlib import Path
from typing import NamedTuple

import cv2

from benchmarks.depth.scenes import REGION, Studio
from benchmarks.machine import on_one_core
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.objects.model import load_object
from phys2real.perception.depth.surface import SurfaceModel, require_mesh
from phys2real.perception.depth.tracking import PoseTracker

FRAMES = 90


class Cost(NamedTuple):
    """Seconds, from a frame and the arm's joint angles to the pose."""

    finding: float
    following: list[float]


def measure(folder: Path) -> Cost:
    cv2.setNumThreads(1)
    studio = Studio()
    mesh = require_mesh(folder)
    body = RenderedBody(mesh, (0.7, 0.4, 0.2), contrast=0.3)
    surface = SurfaceModel.of_mesh(mesh, load_object(folder).outline)
    follower = PoseTracker(surface, REGION, None, patience=1.0)
    times = []
    with on_one_core():
        for step in range(FRAMES + 1):
            y = 0.1 - 0.002 * step
            rod = (0.52, y + surface.radius + 0.015)
            frame = studio.sight(Placed(body, planar_transform((0.52, y, 0.02 * step), 0.0)), rod=rod).frame
            began = time.perf_counter()
            follower.update(studio.mounting.sight(frame, studio.joints(rod)))
            times.append(time.perf_counter() - began)
    return Cost(times[0], times[1:])
