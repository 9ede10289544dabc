"""The time that the tracker takes on one core, at 640 x 480, while the rod pushes and turns an object."""

import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from benchmarks.machine import on_one_core
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.rendering import ArmBodies, DepthRenderer, Placed, RenderedBody
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.fr3 import pushing_posture
from phys2real.objects.model import load_object
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.hand_eye import CalibratedCamera
from phys2real.perception.depth.surface import SurfaceModel, require_mesh
from phys2real.perception.depth.tracking import PoseTracker
from phys2real.perception.observations import TablePlane

FRAMES = 90


class TrackerCost(NamedTuple):
    """CPU time [s] from a frame and the joint angles to the pose: for the first search, and for each later frame."""

    finding: float
    following: list[float]


def measure(folder: Path) -> TrackerCost:
    """Time the tracker on rendered frames of the object in `folder`."""
    cv2.setNumThreads(1)
    pusher, table = Pusher(), TablePlane(0.0)
    camera = CalibratedCamera(ROBOT_FROM_CAMERA, table, pusher)
    renderer = DepthRenderer(ROBOT_FROM_CAMERA, table, seed=0)
    arm = ArmBodies(pusher)
    mesh = require_mesh(folder)
    body = RenderedBody(mesh, (0.7, 0.4, 0.2), contrast=0.3)
    surface = SurfaceModel.of_mesh(mesh, load_object(folder).outline)
    tracker = PoseTracker(surface, shapely.box(0.3, -0.5, 0.8, 0.5), None, search_interval=1.0)
    times = []
    with on_one_core():
        for step in range(FRAMES + 1):
            y = 0.1 - 0.002 * step
            joints = pushing_posture(np.array([0.52, y + surface.radius + 0.015]), pusher.length + 0.003)
            placed = Placed(body, planar_transform((0.52, y, 0.02 * step), 0.0))
            frame = renderer.render([*arm.at(joints), placed], step / 30)
            began = time.process_time()
            tracker.update(camera.pose_frame(frame, joints))
            times.append(time.process_time() - began)
    return TrackerCost(times[0], times[1:])
