"""`World`, the interface to a physics engine in a trial, and its implementation on the planar kernel.

A world holds n independent environments, each with a pusher and m objects. It moves the pushers along given paths and
reports what the objects did. It knows nothing of trackers, servos, goals or controllers: `sim.rollout` adds those, and
`sim.engines.open_world` opens a world by the engine's name.

Poses are in the robot's base frame. A pusher's position is that of its tip, and its z is the height above the table.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose
from phys2real.objects.feet import Mechanics
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.sim.kernel import push_arrays
from phys2real.task.settings import TaskSettings
from phys2real.task.surroundings import Layout, TablePolygon
from phys2real.task.twin import PredictedMotion, ResidualNetwork

if TYPE_CHECKING:  # the demo runs without torch
    from phys2real.task.state import Conditions


def at_pushing_height(points: Array) -> Array:
    """The pusher's positions (..., 3) when it pushes at these points (..., 2)."""
    return np.concatenate([points, np.full((*points.shape[:-1], 1), TIP_CLEARANCE)], axis=-1)


class SimulatedObject(NamedTuple):
    """One object in one trial, with the physical parameters that were drawn for it."""

    obj: PushObject
    folder: Path | None
    """The folder that holds the object's colliders. An object that is only an outline has none."""
    start: Pose
    mass: float
    """[kg]"""
    com: Point
    """The centre of mass, in the object's frame [m]."""
    table_friction: float
    pusher_friction: float

    @property
    def shape_key(self) -> Hashable:
        """A value that is equal for objects with the same colliders, so that an engine prepares those only once."""
        return self.folder, self.obj.outline, self.obj.height


class WorldSetup(NamedTuple):
    """Everything from which an engine builds the world of n trials."""

    objects: Sequence[Sequence[SimulatedObject]]
    """Each trial's m objects. The objects may differ from trial to trial, but not their number."""
    pusher_start: Array
    """(n, 3): where each pusher starts [m]."""
    settings: TaskSettings
    """The task, which gives the pusher and the control period."""
    table: TablePolygon
    """The table top in the robot's base frame. An empty one is endless."""
    layouts: Sequence[Layout]
    """Each trial's obstacles."""
    device: str = "cpu"
    mechanics: Mechanics | None = None
    """How each object is supported. Only the planar engine needs this, since the others have the colliders."""

    @classmethod
    def drawn(
        cls,
        objects: Sequence[tuple[PushObject, Path | None]],
        settings: TaskSettings,
        conditions: "Conditions",
        table: TablePolygon,
        layouts: Sequence[Layout],
        device: str = "cpu",
    ) -> "WorldSetup":
        """The setup of trials whose conditions come from the task's domain randomisation.

        Args:
            objects: The object and its folder for each row of `conditions`. A shorter list is repeated.
            settings: The task.
            conditions: A row for each of the first trial's m objects, then for the second trial's, and so on, on the
                CPU. A trial's pusher starts at the `rod_start` of its first row, at the pushing height.
            table: The table top.
            layouts: Each trial's obstacles. Their number is the number of trials.
            device: Where the planar kernel or Isaac Lab runs.
        """
        fields = conditions.start, conditions.mass, conditions.com, conditions.table_friction, conditions.rod_friction
        rows = zip(*(values.tolist() for values in fields), strict=True)
        simulated = [
            SimulatedObject(obj, folder, tuple(start), mass, tuple(com), table_friction, pusher_friction)
            for (obj, folder), (start, mass, com, table_friction, pusher_friction) in zip(
                itertools.cycle(objects), rows
            )
        ]
        count = len(simulated) // len(layouts)
        pusher_start = at_pushing_height(conditions.rod_start[::count].numpy())
        mechanics = Mechanics(*(values.numpy() for values in conditions.mechanics))
        return cls(list(itertools.batched(simulated, count)), pusher_start, settings, table, layouts, device, mechanics)


class Contacts(NamedTuple):
    """Masks of the bodies that touched during one `World.step`. Objects that rest against each other may not show."""

    objects: np.ndarray
    """(n, m, m): which objects touched each other. It is symmetric."""
    pusher: np.ndarray
    """(n, m): which objects the pusher's working end touched."""
    flange: np.ndarray
    """(n, m): which objects were touched by the wider body above it: the arm's flange, or the Hand's palm."""


class Motion(NamedTuple):
    """The true state of n environments at the k samples of one `World.step`, oldest first."""

    pose: Array
    """(n, k, m, 3): each object's x, y [m] and yaw [rad]."""
    pusher: Array
    """(n, k, 3): the pusher's position [m]."""
    failures: Mapping[str, np.ndarray]
    """For each cause of failure that the engine can detect, a mask (n, m) of the objects to which it happened.

    A failure that is no object's own, such as a pusher that touches an obstacle, marks all the environment's objects.
    Once an object has toppled or fallen, its whole environment stands still.
    """
    contacts: Contacts | None = None
    """The contacts, if the engine reports them. With several objects, it always does."""


class World(Protocol):
    """The physics of n independent environments, each with m objects and a pusher. Arrays are NumPy's."""

    interval: float
    """The time between two waypoints of a path, and between two samples of a `Motion` [s]."""
    pose: Array
    """(n, m, 3): each object's true pose now."""
    pusher: Array
    """(n, 3): each pusher's true position now."""

    def reset(self) -> None:
        """Put every object and pusher back at its start, at rest."""

    def step(self, path: Array) -> Motion:
        """Advance by k intervals, while each pusher follows its `path` (n, k + 1, 3) from where the last one ended."""


class PlanarWorld:
    """Quasi-static pushing of one object on the planar kernel. Nothing tips, falls or is stopped by an obstacle.

    The pusher is a disc, which pushes at whatever height its path has.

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
        self.pose: Array = np.array(self._start[0], float)[:, None]
        self.pusher: Array = at_pushing_height(np.array(self._start[1], float))

    def step(self, path: Array) -> Motion:
        before, samples = self.pose[:, 0], path.shape[1] - 1
        poses = push_arrays(
            self._outline, self._pusher_radius, path[..., :2], before, self.mechanics, samples, self._device
        ).astype(float)
        if self._residual is not None:
            com, waypoints = self.mechanics.com[:, None], path[:, 1:, :2]
            predicted = PredictedMotion.of(self._outline, self._gyration_radius, com, self.pose, poses, waypoints)
            poses = predicted.corrected(self._residual)
        motion = Motion(poses[:, :, None], path[:, 1:], {})
        self.pose, self.pusher = motion.pose[:, -1], motion.pusher[:, -1]
        return motion
