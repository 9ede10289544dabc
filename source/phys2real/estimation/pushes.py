"""What the filter and the twin learn from: the rod's path between two sightings, and how the object moved."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.core.timing import RodPath
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import Proximity, signed_distance
from phys2real.geometry.poses import length, motion_between, to_object_frame
from phys2real.objects.model import Point, PushObject

MIN_DEPTH = 0.004
"""A path that reaches less far into the object than this moves it by no more than a tracker's noise [m]."""
STRIDE = 0.03
"""A push spans about this much of the rod's travel, or more. Shorter ones drown in the tracker's noise [m]."""
LEAD_IN = np.linspace(0.4, 0.04, 10)
"""The rod is also known this long before a push starts, since a late pose shows an earlier moment [s]."""
_LONGEST_LEAD = 0.1
"""A pose may seem to be this far ahead of the rod's clock [s]."""
_VELOCITY_SECONDS = 0.2
"""The rod's velocity is its mean over this long."""
_SAMPLES_PER_LEG = 3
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
    ages: Array
    lead_in: Array
    slack: Array
    seen: Array
    counts: Array
    shares: Array
    """These seven are as in `Pushes`."""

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


def mean_sightings(push: np.ndarray, place: Array, motion: Array, shape: tuple[int, int]) -> tuple[Array, Array, Array]:
    """`seen`, `counts` and `shares` for paths of this `shape`, which is (pushes, waypoints).

    Each of m sightings belongs to a `push` (m,), and shows a `motion` (m, 3) from its start. Its `place` (m,) on the
    path counts waypoints, from 0, and may lie between two.
    """
    pushes, waypoints = shape
    half = (place > (waypoints - 1) / 2 + 1e-3).astype(int)
    before = np.minimum(place.astype(int), waypoints - 2)
    seen = np.zeros((pushes, 2, 3))
    shares = np.zeros((pushes, 2, waypoints))
    np.add.at(seen, (push, half), motion)
    np.add.at(shares, (push, half, before), before + 1 - place)
    np.add.at(shares, (push, half, before + 1), place - before)
    counts = shares.sum(axis=2).round()
    divisor = counts.clip(min=1)[..., None]
    return seen / divisor, counts, (shares / divisor).astype(np.float32)


def proximity_in_chunks(outline: Sequence[Point] | Array, points: Array) -> Proximity:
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
    ages: Array
    """(n, waypoints): how long before the end the rod passed each waypoint [s]."""
    lead_in: Array
    """(n, len(LEAD_IN), 2): the rod's centre before the start [m]."""
    slack: Array
    """(n,): how far the rod may have strayed between the points that are known [m]."""
    seen: Array
    """(n, 2, 3): the mean of all the poses that were seen in each half of the path, as a motion from the start."""
    counts: Array
    """(n, 2): how many those are. The first half may have none."""
    shares: Array
    """(n, 2, waypoints): the weights that make the same means from a pose at each waypoint."""
    motion: Array
    """(n, 3): the object's motion, as `motion_between` gives it."""
    earlier_pose: Array
    """(n, 3): where the object was one push earlier."""
    start: Array
    """(n, 3): the object's pose on the table."""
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
            ages=segments.ages,
            lead_in=to_object_frame(segments.lead_in, before[:, None]),
            slack=segments.slack,
            seen=segments.seen,
            counts=segments.counts,
            shares=segments.shares,
            motion=motion_between(before, after),
            earlier_pose=motion_between(before, earlier),
            start=before,
            contact=samples[first] - distance[first][:, None] * outward[first],
            normal=inward / np.linalg.norm(inward, axis=-1, keepdims=True),
            start_depth=depths[:, 0],
            depth=depths.max(axis=1),
        )

    @classmethod
    def joined(cls, parts: Iterable["Pushes"]) -> "Pushes":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.path)

    def rows(self, chosen: np.ndarray | slice) -> "Pushes":
        """The pushes that indices, a mask or a slice choose."""
        return Pushes(*(values[chosen] for values in vars(self).values()))

    def rod_at(self, ages: Array) -> Array:
        """The rod (n, ..., 2) so long (n, ...) before each push ends [s]. After the end, it holds its last course."""
        last_leg = (self.path[:, -1:] - self.path[:, -2:-1]) / self.ages[:, -2:-1, None].clip(min=0.01)
        points = np.hstack([self.lead_in, self.path, self.path[:, -1:] + _LONGEST_LEAD * last_leg])
        known = np.hstack([self.ages[:, :1] + LEAD_IN, self.ages, np.full((len(self), 1), -_LONGEST_LEAD)])
        wanted = ages.reshape(len(self), -1).clip(known[:, -1:], known[:, :1])
        apart = np.cumsum(known[:, :1] + 1.0, axis=0)  # so that all the pushes lie on one rising clock
        rod = RodPath((apart - known).ravel(), points.reshape(-1, 2))
        return rod.at(apart - wanted).reshape(*ages.shape, 2)

    @property
    def end_speed(self) -> Array:
        """(n,): the rod's speed as each push ends [m/s]."""
        return length(self.path[:, -1] - self.rod_at(np.full(len(self), _VELOCITY_SECONDS))) / _VELOCITY_SECONDS

    @property
    def is_informative(self) -> np.ndarray:
        """(n,): whether the rod pushed, between two fresh poses. A pose that repeats exactly is a dropped frame."""
        goes_deeper = self.depth - np.maximum(self.start_depth, 0) > MIN_DEPTH
        starts_stale = ~self.earlier_pose.any(axis=1) & (self.start_depth > MIN_DEPTH)
        ends_stale = ~self.motion.any(axis=1)
        return goes_deeper & ~starts_stale & ~ends_stale
