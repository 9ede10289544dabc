"""`World`, the interface to a physics engine in a trial, and its implementation on the planar kernel.

A world moves pushers along given paths and reports what the objects did. It knows nothing of trackers, servos, goals
or controllers: `sim.rollout` adds those, and `sim.engines.open_world` opens a world by the engine's name.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.objects.feet import Mechanics
from phys2real.objects.model import PushObject
from phys2real.sim.kernel import push_arrays
from phys2real.task.settings import TaskSettings
from phys2real.task.surroundings import Layout, TablePolygon
from phys2real.task.twin import PredictedMotion, ResidualNetwork

if TYPE_CHECKING:  # the demo runs without torch
    from phys2real.task.state import Conditions


class WorldSetup(NamedTuple):
    """Everything from which an engine builds the world of n trials."""

    obj: PushObject
    object_folder: Path
    """The folder that holds the object's colliders. It need not exist for an object that is only an outline."""
    settings: TaskSettings
    """The task, which gives the pusher and the control period."""
    conditions: "Conditions"
    """Each trial's start and physical parameters, on the CPU."""
    table: TablePolygon
    """The table top in the robot's base frame. An empty one is endless."""
    layouts: Sequence[Layout]
    """Each trial's obstacles."""
    device: str = "cpu"


class Motion(NamedTuple):
    """The true state of n environments at the k samples of one `World.step`, oldest first, in the base frame."""

    pose: Array
    """(n, k, 3): the object's x, y [m] and yaw [rad]."""
    pusher: Array
    """(n, k, 2): the pusher's position [m]."""
    failures: Mapping[str, np.ndarray]
    """For each cause of failure that the engine can detect, a mask (n,) of the environments in which it occurred.

    An object that has toppled or fallen keeps its last pose from then on.
    """


class World(Protocol):
    """The physics of n independent environments, each with an object and a pusher. Arrays are NumPy's."""

    interval: float
    """The time between two waypoints of a path, and between two samples of a `Motion` [s]."""
    pose: Array
    """(n, 3): each object's true pose now, in the robot's base frame."""
    pusher: Array
    """(n, 2): each pusher's true position now."""

    def reset(self) -> None:
        """Put every object and pusher back at its start, at rest."""

    def step(self, path: Array) -> Motion:
        """Advance by k intervals, while each pusher follows its `path` (n, k + 1, 2) from where the last one ended."""


class PlanarWorld:
    """Quasi-static pushing on the planar kernel. Nothing tips or falls, and there are no obstacles to stop an object.

    Args:
        obj: The object, which is the same in every environment.
        pusher_radius: The radius of the disc that stands for the pusher [m].
        mechanics: Each environment's centre of mass, support and friction.
        start: The objects' first poses (n, 3), and the pushers' first positions (n, 2).
        interval: The time between two samples [s].
        residual: A digital twin's learned correction, which is added to every push.
        device: Where the kernel runs, such as "cpu" or "cuda:0".
    """

    def __init__(
        self,
        obj: PushObject,
        pusher_radius: float,
        mechanics: Mechanics,
        start: tuple[Array, Array],
        interval: float,
        residual: ResidualNetwork | None = None,
        device: str = "cpu",
    ) -> None:
        self.interval = interval
        self.mechanics = mechanics
        self._outline = np.array(obj.outline)
        self._gyration_radius = np.array(obj.gyration_radius)
        self._pusher_radius = np.array([pusher_radius])
        self._start = start
        self._residual = residual
        self._device = device
        self.reset()

    def reset(self) -> None:
        self.pose: Array = np.array(self._start[0], float)
        self.pusher: Array = np.array(self._start[1], float)

    def step(self, path: Array) -> Motion:
        waypoints = path[:, 1:]
        poses = push_arrays(
            self._outline, self._pusher_radius, path, self.pose, self.mechanics, waypoints.shape[1], self._device
        ).astype(float)
        if self._residual is not None:
            com, before = self.mechanics.com[:, None], self.pose[:, None]
            predicted = PredictedMotion.of(self._outline, self._gyration_radius, com, before, poses, waypoints)
            poses = predicted.corrected(self._residual)
        self.pose, self.pusher = poses[:, -1], waypoints[:, -1]
        return Motion(poses, waypoints, {})
