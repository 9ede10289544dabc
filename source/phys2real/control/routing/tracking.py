"""What the push guard knows of the last moments on each table: the rod's path, and the tracker's noise."""

import math
from collections import deque

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, to_object_frame, wrap
from phys2real.task.settings import TaskSettings

LATEST_POSE = 0.2
"""A tracked pose may be this old [s], or as old as the task's `pose_latency` if that is more."""
_CLEAR = 0.004
"""A rod that stays this far from the tracked outline does not move the object [m]."""
_STILL = 0.0005
"""Nor does one that moves by less than this [m]."""
_ASSUMED_STEPS = 3.0
"""The task's greatest noise is assumed at first, with the weight of this many measured steps."""
_KNOCK = 6.0
"""A jump of more sigmas than this counts as only so many, since somebody may have moved the object."""
_LEAST_NOISE = (0.0005, math.radians(0.3))


class RecentMotion:
    """Keeps the rods' last positions, and measures the noise from poses of objects that nothing pushed."""

    def __init__(self, settings: TaskSettings, tables: int) -> None:
        ranges = settings.randomisation
        self._period = settings.period
        self._latency = max(LATEST_POSE, ranges.pose_latency[1])
        self._rods: deque[Array] = deque(maxlen=math.ceil(self._latency / self._period) + 2)
        self._last_pose: Array | None = None
        self._assumed = np.maximum([ranges.position_noise[1], ranges.yaw_noise[1]], _LEAST_NOISE)
        self._squares = np.tile(_ASSUMED_STEPS * self._assumed**2, (tables, 1))
        self._steps = np.full((tables, 1), _ASSUMED_STEPS)

    @property
    def noise(self) -> Array:
        """(n, 2): the standard deviation of a tracked position along any axis [m], and of a tracked yaw [rad]."""
        return np.sqrt(self._squares / self._steps)

    @property
    def unseen_path(self) -> Array:
        """(n, 3, 2): the rod's path up to now, from as long ago as the latest pose may have been measured."""
        return self._path(self._latency, 3)

    def add(self, poses: Array, rods: Array, was_moved: np.ndarray, outline: Array, rod_radius: float) -> None:
        """Take in a control step.

        Args:
            poses: The tracked poses (n, 3) of the objects, whose `outline` (corners, 2) is in the frame of those poses.
            rods: The rods' positions (n, 2).
            was_moved: Whether (n,) each rod got there by another way than it was told, so that its path is unknown.
        """
        for earlier in self._rods:
            earlier[was_moved] = rods[was_moved]
        self._rods.append(rods.copy())
        if self._last_pose is not None:
            path = self._path(self._period + self._latency, 7)
            gaps = signed_distance(outline, to_object_frame(path, poses[:, None])).distance - rod_radius
            is_at_rest = (gaps.min(axis=1) > _CLEAR) | (length(path - rods[:, None]).max(axis=1) < _STILL)
            change = poses - self._last_pose
            # The difference of two readings has twice the variance of one, and a position has two axes.
            deviation = np.column_stack([length(change[:, :2]) / 2, np.abs(wrap(change[:, 2])) / math.sqrt(2)])
            deviation = np.minimum(deviation, _KNOCK * np.maximum(self.noise, self._assumed))
            self._squares += is_at_rest[:, None] * deviation**2
            self._steps += is_at_rest[:, None]
        self._last_pose = poses.copy()

    def _path(self, seconds: float, count: int) -> Array:
        """Points (n, count, 2) at even times over the last `seconds`. The rod goes straight between two steps."""
        steps = np.arange(len(self._rods))
        places = (steps[-1] - np.linspace(seconds, 0.0, count) / self._period).clip(min=0.0)
        return np.maximum(1 - np.abs(places[:, None] - steps), 0.0) @ np.stack(self._rods, axis=1)
