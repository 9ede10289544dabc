"""Applying a calibration: from the marker's pose in the tracker's frame to the object's pose on the table."""

import math
from dataclasses import dataclass

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, rotate
from phys2real.geometry.transforms import planar_transform, yaw_of
from phys2real.perception.calibration.file import Calibration
from phys2real.perception.trackers.interface import Detection

MAX_LIFT = 0.02
"""A marker that is farther than this from its calibrated height is not on an object on the table [m]."""
MAX_TILT = math.radians(15)
"""An object that is tilted by more than this is not lying on the table [rad]."""
MAX_TAG_MISFIT = 0.06
"""The largest error of an AprilTag's corner in the tag's plane, as a fraction of the tag's side."""


@dataclass(frozen=True)
class MarkerPlacement:
    """The object's pose on the table, and how well the measurement agrees with its lying flat there."""

    pose: Pose
    up: Array
    """(3,): the object's z axis, in the base frame."""
    misfit: Array
    """For a rigid body, the error (1,) of its height; for an AprilTag, the errors (8,) of its corners [m]."""
    allowed_misfit: float

    @property
    def is_plausible(self) -> bool:
        """Whether an object that lies flat on the table could have given this measurement."""
        is_level = self.up[2] >= math.cos(MAX_TILT)
        return bool(is_level and np.abs(self.misfit).max() <= self.allowed_misfit)


class Locator:
    """Turns a tracker's measurements into the object's pose in the base frame.

    Args:
        robot_from_tracker: The tracker's pose (4, 4) in the base frame.
        object_from_marker: The marker's pose (4, 4) in the object's frame.
        table_height: The table's z in the base frame [m].
    """

    def __init__(self, robot_from_tracker: Array, object_from_marker: Array, table_height: float) -> None:
        self._robot_from_tracker = robot_from_tracker
        self._marker_from_object = np.linalg.inv(object_from_marker)
        self._marker_offset = object_from_marker[:2, 3]
        self._marker_height = table_height + object_from_marker[2, 3]

    @classmethod
    def from_calibration(cls, calibration: Calibration) -> "Locator":
        """The locator that a calibration file describes."""
        robot_from_tracker = np.array(calibration.robot_from_tracker)
        object_from_marker = np.array(calibration.object_from_marker)
        return cls(robot_from_tracker, object_from_marker, calibration.table_height)

    def place(self, detection: Detection) -> MarkerPlacement:
        """The object's pose, from a measurement in which the marker was seen."""
        assert detection.tracker_from_marker is not None
        if detection.rays is not None and detection.corners is not None:
            robot_from_marker, misfit = self._tag_on_plane(detection.rays, detection.corners)
            allowed_misfit = MAX_TAG_MISFIT * float(np.ptp(detection.corners))
        else:
            robot_from_marker = self._robot_from_tracker @ detection.tracker_from_marker
            misfit = np.array([robot_from_marker[2, 3] - self._marker_height])
            allowed_misfit = MAX_LIFT
        robot_from_object = robot_from_marker @ self._marker_from_object
        # Only the yaw carries the marker's offset, so that noise in its tilt does not move the object.
        yaw = yaw_of(robot_from_object)
        x, y = (robot_from_marker[:2, 3] - rotate(self._marker_offset, yaw)).tolist()
        return MarkerPlacement((x, y, yaw), robot_from_object[:3, 2], misfit, allowed_misfit)

    def _tag_on_plane(self, rays: Array, corners: Array) -> tuple[Array, Array]:
        """Intersect the corners' rays with the plane in which the tag slides.

        This is steadier than the pose from PnP, whose depth is noisy and whose tilt can flip.

        Returns:
            The tag's pose (4, 4) in the base frame, and the errors (8,) of its corners [m].
        """
        camera = self._robot_from_tracker[:3, 3]
        directions = rays @ self._robot_from_tracker[:3, :3].T
        rise = self._marker_height - camera[2]
        points = camera[:2] + directions[:, :2] * rise / directions[:, 2:]
        centre = points.mean(axis=0)
        yaw = yaw_of((points - centre).T @ corners)
        errors = points - centre - rotate(corners, yaw)
        return planar_transform((centre[0], centre[1], yaw), self._marker_height), errors.ravel()
