"""What the filter and the twin learn from: the rod's path between two sightings, and how the object moved."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import Proximity, signed_distance
from phys2real.geometry.poses import motion_between, rotate, to_object_frame
from phys2real.objects.model import Point, PushObject

MIN_DEPTH = 0.004
"""A path that reaches less far into the object than this moves it by no more than a tracker's noise [m]."""
STRIDE = 0.03
"""A push spans about this much of the rod's travel, or more. Shorter ones drown in the tracker's noise [m]."""
_TYPICAL_LAG = 0.065
"""The rod trails its target by about this long [s]."""
_OVERSHOOT = 0.6
"""The share of that lag for which the rod holds its old course after a new target."""
_FOLLOWED_WITHIN = 0.008
"""A target that is farther than this from where the typical lag puts it was not followed [m]."""
_SAMPLES_PER_LEG = 6
"""Contact is looked for at this many points from each waypoint to the next."""
_PAIRS_AT_ONCE = 2**16
"""So many pairs of a corner and a point take a few megabytes."""


class Segments(NamedTuple):
    """Pushes as they lie on the table, a row for each. Points and vectors are in the robot's base frame."""

    rows: np.ndarray
    """(n, 3): the episode's rows at the start of the push before, at this one's start, and at its end."""
    poses: Array
    """(n, 3, 3): the object's pose in each of those rows."""
    path: Array
    velocities: Array
    ages: Array
    slack: Array
    """These four are as in `Pushes`."""

    @classmethod
    def joined(cls, parts: Iterable["Segments"]) -> "Segments":
        """The segments of one or more episodes, one after the other."""
        return cls(*(np.concatenate(values) for values in zip(*parts, strict=True)))

    @property
    def start_rows(self) -> np.ndarray:
        return self.rows[:, 1]

    @property
    def end_rows(self) -> np.ndarray:
        return self.rows[:, 2]


def proximity_in_chunks(outline: Sequence[Point], points: Array) -> Proximity:
    """`signed_distance` for any number of points (..., 2), in memory that does not grow with corners times points."""
    corners = np.array(outline)
    flat = points.reshape(-1, 2)
    chunks = max(1, math.ceil(len(flat) * len(corners) / _PAIRS_AT_ONCE))
    parts = [signed_distance(corners, chunk) for chunk in np.array_split(flat, chunks)]
    distance = np.concatenate([part.distance for part in parts])
    normal = np.concatenate([part.normal for part in parts])
    return Proximity(distance.reshape(points.shape[:-1]), normal.reshape(points.shape))


def _subdivided(path: Array) -> Array:
    """Paths (n, waypoints, 2) with more points on each leg."""
    waypoints = path.shape[1]
    places = np.linspace(0, waypoints - 1, _SAMPLES_PER_LEG * (waypoints - 1) + 1)
    weights = np.maximum(1 - np.abs(places[:, None] - np.arange(waypoints)), 0)
    return weights @ path


@dataclass(frozen=True)
class Pushes:
    """Pushes of one object by one rod, a row for each. Points and vectors are in the object's frame at the start."""

    path: Array
    """(n, waypoints, 2): the rod's centre [m]."""
    velocities: Array
    """(n, start | end, 2): the rod's velocity just before each [m/s]. It tells where the rod was for a late pose."""
    ages: Array
    """(n, waypoints): how long before the end the rod passed each waypoint [s]."""
    slack: Array
    """(n,): how far the rod may have strayed between the points that are known [m]."""
    motion: Array
    """(n, 3): the object's motion, as `motion_between` gives it."""
    earlier_pose: Array
    """(n, 3): where the object was one push earlier."""
    yaw: Array
    """(n,): the object's yaw on the table [rad]."""
    contact: Array
    """(n, 2): where the rod first meets the outline, or else comes nearest to it."""
    normal: Array
    """(n, 2): the unit normal there, pointing into the object."""
    start_depth: Array
    """(n,): how far the rod overlaps the object at the start [m]. A gap is negative."""
    depth: Array
    """(n,): how far the path would reach into the object if that stood still [m]."""

    @classmethod
    def of(cls, segments: Segments, obj: PushObject, rod_radius: float) -> "Pushes":
        """Take segments into the object's frame, and find where a rod of this radius [m] meets the outline."""
        earlier, before, after = segments.poses.swapaxes(0, 1)
        path = to_object_frame(segments.path, before[:, None])
        samples = _subdivided(path)
        distance, outward = proximity_in_chunks(obj.outline, samples)
        depths = rod_radius - distance

        is_inside = depths > 0
        first_sample = np.where(is_inside.any(axis=1), is_inside.argmax(axis=1), depths.argmax(axis=1))
        first = np.arange(len(path)), first_sample
        inward = 1e-12 - outward[first]  # a point exactly on the outline has no direction of its own
        return cls(
            path=path,
            velocities=rotate(segments.velocities, -before[:, None, 2]),
            ages=segments.ages,
            slack=segments.slack,
            motion=motion_between(before, after),
            earlier_pose=motion_between(before, earlier),
            yaw=before[:, 2],
            contact=samples[first] - distance[first][:, None] * outward[first],
            normal=inward / np.linalg.norm(inward, axis=-1, keepdims=True),
            start_depth=depths[:, 0],
            depth=depths.max(axis=1),
        )

    def __len__(self) -> int:
        return len(self.path)

    def rows(self, chosen: np.ndarray | slice) -> "Pushes":
        """The pushes that indices, a mask or a slice choose."""
        return Pushes(*(values[chosen] for values in vars(self).values()))

    @property
    def end_speed(self) -> Array:
        """(n,): the rod's speed as each push ends [m/s]."""
        return np.linalg.norm(self.velocities[:, -1], axis=-1)

    @property
    def is_informative(self) -> np.ndarray:
        """(n,): whether the rod pushed, between two fresh poses. A pose that repeats exactly is a dropped frame."""
        goes_deeper = self.depth - np.maximum(self.start_depth, 0) > MIN_DEPTH
        starts_stale = ~self.earlier_pose.any(axis=1) & (self.start_depth > MIN_DEPTH)
        ends_stale = ~self.motion.any(axis=1)
        return goes_deeper & ~starts_stale & ~ends_stale


def latest_push(obj: PushObject, rod_radius: float, period: float, frames: Array) -> Pushes:
    """For each table, the push over the second half of its last control steps, which are `period` [s] apart.

    `frames` is (tables, an odd number of steps, 7): the object's pose, the rod, and the target that led the rod there.
    """
    tables, steps, _ = frames.shape
    middle = steps // 2
    poses, all_rods, all_targets = np.split(frames, [3, 5], axis=-1)
    rods = all_rods[:, middle:]
    last_moves = np.diff(all_rods, axis=1)[:, middle - 1 :]

    # The rod trails its target, so after each frame it holds its old course for a moment before it turns. A target that
    # is not just ahead on that course was not followed, and tells nothing.
    to_target = all_targets[:, middle:] - rods
    typical = last_moves * (_TYPICAL_LAG / period)
    was_followed = np.linalg.norm(to_target - typical, axis=-1, keepdims=True) < _FOLLOWED_WITHIN
    corners = rods + _OVERSHOOT * np.where(was_followed, to_target, typical)
    path = np.stack([rods, corners], axis=2).reshape(tables, -1, 2)[:, :-1]

    frame_ages = period * np.arange(middle, -1, -1)
    corner_ages = (frame_ages - _OVERSHOOT * _TYPICAL_LAG).clip(min=0)
    ages = np.column_stack([frame_ages, corner_ages]).ravel()[:-1]
    rows = [0, middle, steps - 1]
    segments = Segments(
        rows=np.tile(rows, (tables, 1)),
        poses=poses[:, rows],
        path=path,
        velocities=last_moves[:, [0, -1]] / period,
        ages=np.tile(ages, (tables, 1)),
        slack=np.zeros(tables),
    )
    return Pushes.of(segments, obj, rod_radius)
