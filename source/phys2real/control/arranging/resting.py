"""The pose of an object at rest, averaged over the tracker's noise."""

from collections import deque

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, length, wrap

_AVERAGED = 24
_JUMP_SIGMAS = 4.5
"""A reading that is this far from the mean shows that the object has moved."""
_LEAST_JUMP = np.array([0.002, 0.02])
_MEDIAN_CHANGE = np.array([1.665, 0.954])
"""The median distance, and the median angle, between two readings of unit noise."""


class RestingPose:
    """The mean of one object's readings since it last moved.

    Args:
        noise: The standard deviations of a position [m] and a yaw [rad] that are assumed until they are measured.
    """

    def __init__(self, noise: tuple[float, float]) -> None:
        self._readings: deque[Array] = deque(maxlen=_AVERAGED)
        self._changes: deque[Array] = deque([np.array(noise) * _MEDIAN_CHANGE] * 3, maxlen=_AVERAGED)

    def add(self, pose: Pose, is_pushed: bool) -> None:
        """Take in a reading. If the pusher may have moved the object since the last one, the mean starts anew."""
        reading = np.array(pose)
        if self._readings and not is_pushed:
            reading[2] = self._readings[-1][2] + wrap(reading[2] - self._readings[-1][2])
            self._changes.append(_size(reading - self._readings[-1]))
            allowed = _JUMP_SIGMAS * self.noise * np.sqrt(1 + 1 / self.count) + _LEAST_JUMP
            is_pushed = bool((_size(reading - self.mean) > allowed).any())
        if is_pushed:
            self._readings.clear()
        self._readings.append(reading)

    @property
    def count(self) -> int:
        """The number of readings in the mean."""
        return len(self._readings)

    @property
    def mean(self) -> Pose:
        x, y, yaw = np.mean(self._readings, axis=0).tolist()
        return x, y, yaw

    @property
    def noise(self) -> Array:
        """(2,): the standard deviation of one reading's position along any axis [m], and of its yaw [rad]."""
        return np.median(self._changes, axis=0) / _MEDIAN_CHANGE


def _size(change: Array) -> Array:
    return np.array([length(change[:2]), abs(change[2])])
