"""Cutting pushes from control steps as they come, for many tables at once."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from phys2real.estimation.pushes import LEAD_IN, Segments, mean_sightings
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, motion_between

LIVE_STRIDE = 0.07
"""A push spans as many control steps as the rod needs to go this far [m]."""
_SPACING = 0.0025
"""Waypoints are about this far apart at the rod's top speed [m]."""
_TYPICAL_LAG = 0.065
"""The rod trails its target by about this long [s]."""
_OVERSHOOT = 0.6
"""The share of that lag for which the rod holds its old course after a new target."""
_FOLLOWED_WITHIN = 0.008
"""A target that is farther than this from where the typical lag puts it was not followed [m]."""


class Trail(NamedTuple):
    """What was measured on n tables at k moments since the last control step, oldest first, in the base frame."""

    age: Array
    """(k,): how long before the present step, and less than a period [s]."""
    object_pose: Array
    """(n, k, 3): as the tracker reported it, and NaN where the object was not seen."""
    pusher: Array
    """(n, k, 2): the centre of the rod."""


class _Step(NamedTuple):
    """The k moments of one control step. The last is that of the step itself."""

    t: Array
    """(k,) [s]"""
    pose: Array
    """(n, k, 3)"""
    rod: Array
    """(n, k, 2)"""


def _are_fresh(poses: Array) -> np.ndarray:
    """Whether (n, k - 1) each of the poses (n, k, 3) but the first was seen anew. A repeat is a dropped frame."""
    is_seen = np.isfinite(poses).all(axis=2)
    latest_seen = np.maximum.accumulate(is_seen * np.arange(poses.shape[1]), axis=1)
    earlier = np.take_along_axis(poses, latest_seen[:, :-1, None], axis=1)
    return is_seen[:, 1:] & (poses[:, 1:] != earlier).any(axis=2)


class LiveCutter:
    """Takes each control step, which are `period` [s] apart, and gives a push for each table after every few."""

    def __init__(self, period: float, max_step: float) -> None:
        self._period = period
        self._steps_per_push = math.ceil(LIVE_STRIDE / max_step - 1e-6)
        self._waypoints = round(self._steps_per_push * max_step / _SPACING) + 1
        earlier_steps = max(self._steps_per_push, math.ceil(LEAD_IN[0] / period))
        self._steps: deque[_Step] = deque(maxlen=earlier_steps + self._steps_per_push + 1)
        self._count = 0
        self._corner = np.zeros(0)

    def add(self, pose: Array, rod: Array, last_target: Array, trail: Trail | None) -> Segments | None:
        """Take in the poses (n, 3), the rods (n, 2) and the targets (n, 2) that led them there."""
        latest = _Step(np.zeros(1), pose[:, None], rod[:, None])
        if not self._steps:
            self._steps.extend([latest] * (self._steps.maxlen or 0))
        previous = self._steps[-1]
        if self._count:
            trail = self._guessed_trail() if trail is None else trail
            now = previous.t[-1] + self._period
            poses = np.hstack([trail.object_pose, latest.pose])
            self._steps.append(_Step(now - np.append(trail.age, 0.0), poses, np.hstack([trail.pusher, latest.rod])))

        # The rod trails its target, so it will hold its course for a moment before it turns. A target that is not just
        # ahead on that course was not followed, and tells nothing.
        typical = (rod - previous.rod[:, -1]) * (_TYPICAL_LAG / self._period)
        was_followed = length(last_target - rod - typical) < _FOLLOWED_WITHIN
        self._corner = rod + _OVERSHOOT * np.where(was_followed[:, None], last_target - rod, typical)
        is_due = self._count > 0 and self._count % self._steps_per_push == 0
        self._count += 1
        return self._latest_push() if is_due else None

    def _guessed_trail(self) -> Trail:
        """Where nothing was measured between two steps, the rod is taken to go straight, but for its overshoot."""
        age = max(self._period - _OVERSHOOT * _TYPICAL_LAG, self._period / 2)
        return Trail(np.array([age]), np.full((len(self._corner), 1, 3), np.nan), self._corner[:, None])

    def _latest_push(self) -> Segments:
        times, poses, rods = zip(*self._steps, strict=True)
        t = np.concatenate(times)
        pose = np.hstack(poses)
        rod = np.hstack(rods)
        step_rows = np.cumsum([len(each) for each in times]) - 1
        rows = step_rows[[-1 - 2 * self._steps_per_push, -1 - self._steps_per_push, -1]]
        _, start, end = rows

        def rod_at(moments: Array) -> Array:
            places = np.interp(moments, t, np.arange(len(t)))
            return np.maximum(1 - np.abs(places[:, None] - np.arange(len(t))), 0) @ rod

        moments = np.linspace(t[start], t[end], self._waypoints)
        table, row = np.nonzero(_are_fresh(pose[:, start:]))
        row += start + 1
        place = np.interp(t[row], moments, np.arange(self._waypoints))
        motion = motion_between(pose[table, start], pose[table, row])
        seen, counts, shares = mean_sightings(table, place, motion, (len(pose), self._waypoints))
        return Segments(
            rows=np.tile(rows, (len(pose), 1)),
            poses=pose[:, rows],
            path=rod_at(moments),
            ages=np.tile(t[end] - moments, (len(pose), 1)),
            lead_in=rod_at(t[start] - LEAD_IN),
            slack=np.zeros(len(pose)),
            seen=seen,
            counts=counts,
            shares=shares,
        )
