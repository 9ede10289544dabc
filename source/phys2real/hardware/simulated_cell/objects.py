"""The objects on the simulated cell's table: placing each, moving it as a person would, and its ground truth."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from phys2real.core.episode import TOPPLING_TILT
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.geometry.transforms import yaw_of
from phys2real.hardware.simulated_cell.setups import ObjectTruth, Placement
from phys2real.objects.model import USD_FILE, PushObject, load_object, read_colliders, require_usd
from phys2real.perception.observations import TablePlane

SLIDING_SPEED = 0.1
TURNING_SPEED = 1.0
"""A person slides and turns an object at these speeds [m/s, rad/s]."""
_STORE = (-3.0, 3.0)
"""Objects that were taken away wait in a row from this point, out of every sensor's sight [m]."""


class SolidObject(NamedTuple):
    """An object, with the corners (n, 3) of each of its convex colliders in its own frame [m]."""

    obj: PushObject
    colliders: Sequence[Array]

    @classmethod
    def load(cls, folder: Path) -> "SolidObject":
        """The object in this folder."""
        require_usd(folder)
        return cls(load_object(folder), read_colliders(folder / USD_FILE))


def body_name(index: int) -> str:
    """The name in MuJoCo of the object at this place in the cell's list. A user's names never enter the model."""
    return f"object{index}_"


class ObjectBody:
    """One object's free body in a running simulation.

    Args:
        model: MuJoCo's model.
        data: MuJoCo's data.
        index: The object's place in the cell's list.
    """

    def __init__(self, model: Any, data: Any, index: int) -> None:
        name = body_name(index)
        self._index = index
        self._parameters = model.body(name)
        self._joint = data.joint(name)
        self.state = data.body(name)
        """MuJoCo's view of the body's pose, and of the force that is applied to it."""
        self.is_present = True
        self._destination: Pose | None = None
        self.forget_mishaps()

    @property
    def robot_from_object(self) -> Array:
        """The object's true pose (4, 4)."""
        pose = np.eye(4)
        pose[:3, :3] = self.state.xmat.reshape(3, 3)
        pose[:3, 3] = self.state.xpos
        return pose

    @property
    def pose(self) -> Pose:
        """The object's true pose on the table."""
        x, y, _ = self.state.xpos.tolist()
        return x, y, yaw_of(self.state.xmat.reshape(3, 3))

    def truth(self) -> ObjectTruth:
        """The object's present ground truth."""
        touched = frozenset(self.touched)
        x, y, _ = self._parameters.ipos.tolist()
        return ObjectTruth(
            self.pose, self.is_present, touched, self.was_pushed, self._has_toppled, self._has_fallen, (x, y)
        )

    def forget_mishaps(self) -> None:
        """Begin a new record of the object's contacts, toppling and falling."""
        self.touched: set[str] = set()
        """The names of the other objects that it has touched."""
        self.was_pushed = False
        self._has_toppled = False
        self._has_fallen = False

    def note_mishaps(self, table_top: shapely.Polygon) -> None:
        """Record whether the object has toppled, or has its centre of mass beyond the edge of a table that has one."""
        if self.is_present:
            self._has_toppled |= bool(self.state.xmat[-1] < math.cos(TOPPLING_TILT))
            self._has_fallen |= not (table_top.is_empty or shapely.contains_xy(table_top, *self.state.xipos[:2]))

    def set_mass(self, placement: Placement) -> None:
        """Give the body its mass and its centre of mass. The model's constants must then be computed again."""
        body = self._parameters
        body.inertia[:] *= placement.mass / body.mass[0]
        body.mass[0] = placement.mass
        body.ipos[:2] = placement.com

    def put(self, pose: Pose, table: TablePlane) -> None:
        """Stand the object on the table at once, at rest."""
        x, y, yaw = pose
        orientation = (tilt_of(table) * Rotation.from_euler("z", yaw)).as_quat(scalar_first=True)
        self._joint.qpos[:] = (x, y, table.height_at(np.array([x, y])), *orientation)
        self._joint.qvel[:] = 0.0
        self.is_present = True
        self._destination = None

    def take_away(self, floor: TablePlane) -> None:
        """Take the object off the table at once, and stand it far away on this plane."""
        x, y = _STORE
        self.put((x - self._index, y, 0.0), floor)
        self.is_present = False

    def begin_sliding(self, pose: Pose) -> None:
        """Have `slide` bring the object to this pose, in a straight line."""
        self._destination = pose

    def slide(self, seconds: float, table: TablePlane) -> None:
        """Go on for `seconds` sliding the object, if a person is doing so."""
        destination = self._destination
        if destination is None:
            return
        pose = np.array(self.pose)
        way = destination - pose
        way[2] = math.remainder(way[2], math.tau)
        needed = max(math.hypot(*way[:2]) / SLIDING_SPEED, abs(way[2]) / TURNING_SPEED, seconds)
        x, y, yaw = (pose + way * seconds / needed).tolist()
        self.put((x, y, yaw), table)
        if needed > seconds:
            self._destination = destination


def tilt_of(table: TablePlane) -> Rotation:
    """The rotation that turns the vertical into the table's normal."""
    slope_x, slope_y = table.slope
    tilt, _ = Rotation.align_vectors((-slope_x, -slope_y, 1.0), (0.0, 0.0, 1.0))
    return tilt
