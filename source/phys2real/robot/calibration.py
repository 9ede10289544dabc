"""The calibration file, and how it turns a tracker's sighting into the object's pose."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from phys2real.errors import InputError
from phys2real.files import Record, read_record
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, rotate
from phys2real.objects.model import PushObject, Vector4
from phys2real.robot.cell import Cell, Rod
from phys2real.robot.frames import transform, yaw_of
from phys2real.robot.trackers.sighting import Sighting

MAX_TABLE_DISAGREEMENT = 0.002
MAX_LIFT, MAX_TILT, MAX_TAG_MISFIT = 0.02, math.radians(15), 0.06
"""Beyond these [m, rad, share of the tag's side], the marker is not where an object on the table would hold it."""


def _rigid(rows: tuple[Vector4, ...]) -> tuple[Vector4, ...]:
    matrix = np.array(rows)
    rotation = matrix[:3, :3]
    is_rotation = np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-3) and np.linalg.det(rotation) > 0
    if not is_rotation or matrix[3].tolist() != [0, 0, 0, 1]:
        raise ValueError("it is not a rigid transform")
    return rows


type Transform = Annotated[tuple[Vector4, Vector4, Vector4, Vector4], AfterValidator(_rigid)]


class Calibration(Record):
    object: str
    outline: str
    """A digest of the object's outline, which tells apart two objects of one name."""
    tracker: str
    rod: Rod
    table_height: float
    robot_from_tracker: Transform
    object_from_marker: Transform
    residuals: tuple[float, ...] = ()
    """For each touch, the gap between rod and object that the fit leaves [m]."""
    simulated: bool = False


def outline_digest(obj: PushObject) -> str:
    return hashlib.sha256(json.dumps(np.round(obj.outline, 4).tolist()).encode()).hexdigest()[:16]


def make_calibration(
    cell: Cell, obj: PushObject, robot_from_tracker: Array, object_from_marker: Array, **rest: object
) -> Calibration:
    transforms = {"robot_from_tracker": robot_from_tracker.tolist(), "object_from_marker": object_from_marker.tolist()}
    known = {"object": obj.name, "outline": outline_digest(obj), "tracker": cell.tracker.kind, "rod": cell.rod}
    return Calibration.model_validate({**known, **transforms, "table_height": cell.table_height, **rest})


def read_calibration(path: Path, cell: Cell, obj: PushObject, simulated: bool) -> Calibration:
    remedy = "Run `phys2real calibrate` with this object and cell."
    if not path.exists():
        raise InputError(f"There is no calibration at {path}. {remedy}")
    calibration = read_record(path, Calibration, remedy)
    if calibration.simulated != simulated:
        raise InputError(f"{path} was made in a {'simulated' if calibration.simulated else 'real'} cell. {remedy}")
    if calibration.outline != outline_digest(obj):
        raise InputError(f"{path} is for {calibration.object!r}, whose outline is not this object's. {remedy}")
    if not simulated and calibration.tracker != cell.tracker.kind:
        raise InputError(f"{path} is for a tracker of the kind {calibration.tracker!r}. {remedy}")
    if calibration.rod != cell.rod:  # the table was measured through it, so another length would hit the table
        radius, length = calibration.rod.radius, calibration.rod.length
        raise InputError(f"{path} was made with a rod of radius {radius:g} m and length {length:g} m. {remedy}")
    if abs(calibration.table_height - cell.table_height) > MAX_TABLE_DISAGREEMENT:
        raise InputError(
            f"The cell's table_height is {cell.table_height:g} m, but {path} measured {calibration.table_height:.4f}. "
            "Correct the cell file, or calibrate again."
        )
    return calibration


@dataclass(frozen=True)
class Placement:
    """The object's pose on the table, and how badly the sighting agrees with its lying there."""

    pose: Pose
    up: Array
    """The object's z axis, in the base frame."""
    misfit: Array
    """For a rigid body, its height above where it should be; for a tag, its corners' errors in the plane [m]."""
    allowed_misfit: float

    @property
    def is_plausible(self) -> bool:
        return bool(self.up[2] >= math.cos(MAX_TILT) and np.abs(self.misfit).max() <= self.allowed_misfit)


class Locator:
    def __init__(self, robot_from_tracker: Array, object_from_marker: Array, table_height: float) -> None:
        self._robot_from_tracker, self._marker_from_object = robot_from_tracker, np.linalg.inv(object_from_marker)
        self._marker_xy, self._marker_z = object_from_marker[:2, 3], table_height + object_from_marker[2, 3]

    @classmethod
    def of(cls, calibration: Calibration) -> "Locator":
        transforms = np.array([calibration.robot_from_tracker, calibration.object_from_marker])
        return cls(transforms[0], transforms[1], calibration.table_height)

    def place(self, sighting: Sighting) -> Placement:
        assert sighting.tracker_from_marker is not None
        if sighting.rays is not None and sighting.corners is not None:
            marker, misfit = self._tag_on_plane(sighting.rays, sighting.corners)
            allowed = MAX_TAG_MISFIT * float(np.ptp(sighting.corners))
        else:
            marker = self._robot_from_tracker @ sighting.tracker_from_marker
            misfit, allowed = marker[2, 3:] - self._marker_z, MAX_LIFT
        body = marker @ self._marker_from_object
        # Only the yaw carries the marker's offset, so that noise in its tilt does not move the object.
        yaw = yaw_of(body)
        x, y = (marker[:2, 3] - rotate(self._marker_xy, yaw)).tolist()
        return Placement((x, y, yaw), body[:3, 2], misfit, allowed)

    def _tag_on_plane(self, rays: Array, corners: Array) -> tuple[Array, Array]:
        """Meet the rays with the plane that the tag slides in: a free pose flips, and its depth is noisy."""
        camera, directions = self._robot_from_tracker[:3, 3], rays @ self._robot_from_tracker[:3, :3].T
        points = camera[:2] + directions[:, :2] * (self._marker_z - camera[2]) / directions[:, 2:]
        centre = points.mean(axis=0)
        yaw = yaw_of((points - centre).T @ corners)
        marker = transform((*centre, self._marker_z))
        marker[:2, :2] = rotate(np.eye(2), yaw).T
        return marker, (points - centre - rotate(corners, yaw)).ravel()
