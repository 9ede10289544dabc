"""Shaking a policy out of a stall."""

from collections import deque

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length

STALL_STEPS = 8
STALL_MOTION = 0.0015
"""A table has stalled if, over that many steps, the object has moved by less than this [m] and the rod by a step."""
DITHER = 0.002
"""The deviation that is then added to the pose [m]. A turn counts by the radius of gyration."""


class Dither:
    """Adds noise to the pose on a table that has stalled.

    A policy can come to rest just short of its goal, or go round in a small loop. A tracker's noise would end that,
    but a very exact one gives the same input, and so the same action, for ever.
    """

    def __init__(self, gyration_radius: float, max_step: float) -> None:
        self._to_metres = np.array([1.0, 1.0, gyration_radius])
        self._max_step = max_step
        self._poses: deque[Array] = deque(maxlen=STALL_STEPS)
        self._rods: deque[Array] = deque(maxlen=STALL_STEPS)
        self._random = np.random.default_rng(0)

    def apply(self, pose: Array, rod: Array) -> Array:
        """The poses (n, 3) to show the policy at this step, with the rod at `rod` (n, 2)."""
        self._poses.append(pose)
        self._rods.append(rod)
        if len(self._poses) < STALL_STEPS:
            return pose
        # All tables share one draw, so that a trial does not depend on which others run beside it.
        noise = self._random.normal(0.0, DITHER, 3) / self._to_metres
        return pose + self._has_stalled()[:, None] * noise

    def _has_stalled(self) -> np.ndarray:
        poses = np.array(self._poses)
        poses[..., 2] = np.unwrap(poses[..., 2], axis=0)
        earlier, later = np.split(poses, 2)
        motion = np.abs(later.mean(axis=0) - earlier.mean(axis=0)) * self._to_metres
        rods = np.array(self._rods)
        is_rod_near = length(rods - rods.mean(axis=0)).max(axis=0) < self._max_step
        return is_rod_near & (length(motion[:, :2]) + motion[:, 2] < STALL_MOTION)
