"""What the filter learns from: the rod's path between two sightings of the object, and how the object moved."""

from dataclasses import dataclass

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import motion_between, rotate
from phys2real.objects.model import PushObject

MIN_DEPTH = 0.004
"""A path that reaches less far into the object than this moves it by no more than a tracker's noise [m]."""
STRIDE = 0.03
"""A push spans about this much of the rod's way, or more. Shorter ones drown in the tracker's noise [m]."""
_TYPICAL_LAG = 0.065
_SAMPLES = 12


@dataclass(frozen=True)
class Pushes:
    """A row for each push. Points and vectors are in the object's frame at the push's start."""

    path: Array
    """(n, waypoints, 2), of the rod."""
    velocities: Array
    """(n, start | end, 2): the rod's, just before each [m/s]. With `ages`, they tell where it was for a late pose."""
    ages: Array
    """(n, waypoints): how long before the end [s]."""
    slack: Array
    """(n,): how far the rod may have strayed between the points that are known [m]."""
    motion: Array
    """(n, 3), as `motion_between` gives it."""
    origin: Array
    """(n, 3): where the object was one push earlier."""
    yaw: Array
    """(n,): the object's on the table."""
    contact: Array
    """(n, 2): where the rod first meets the outline."""
    normal: Array
    """(n, 2), into the object there."""
    start_depth: Array
    depth: Array
    """(n,): how far the path would reach into the object if that stood still; `start_depth` is at its first point."""

    @classmethod
    def between(
        cls, obj: PushObject, rod_radius: float, poses: Array, path: Array, velocities: Array, ages: Array, slack: Array
    ) -> "Pushes":
        """From the object's `poses` (n, one push earlier | before | after, 3) and the rod's way, all on the table."""
        earlier, before, after = poses.swapaxes(0, 1)
        back = -before[:, None, 2]
        path, rows = rotate(path - before[:, None, :2], back), np.arange(len(path))
        places = np.linspace(0, path.shape[1] - 1, _SAMPLES * (path.shape[1] - 1) // 2 + 1)
        blend = np.maximum(1 - np.abs(places[:, None] - np.arange(path.shape[1])), 0)
        samples = blend @ path

        depths = rod_radius - signed_distance(obj.outline, samples).distance
        first = np.where(depths.max(axis=1) > 0, (depths > 0).argmax(axis=1), depths.argmax(axis=1))
        touching = samples[rows, first]
        contact = shapely.get_coordinates(
            shapely.shortest_line(shapely.LinearRing(obj.outline), shapely.points(touching))
        )[::2]
        inward = np.where(depths[rows, first, None] > rod_radius, -1.0, 1.0) * (contact - touching) + 1e-12
        normal = inward / np.linalg.norm(inward, axis=-1, keepdims=True)
        motions = motion_between(before, after), motion_between(before, earlier)
        return cls(
            path,
            rotate(velocities, back),
            ages,
            slack,
            *motions,
            before[:, 2],
            contact,
            normal,
            depths[:, 0],
            depths.max(axis=1),
        )

    def __len__(self) -> int:
        return len(self.path)

    def rows(self, chosen: np.ndarray | slice) -> "Pushes":
        return Pushes(*(values[chosen] for values in vars(self).values()))

    @property
    def is_telling(self) -> np.ndarray:
        """Whether the rod pushed, between two fresh poses. One that repeats to the last digit is a dropped frame."""
        starts_stale = ~self.origin.any(axis=1) & (self.start_depth > MIN_DEPTH)
        return (self.depth - np.maximum(self.start_depth, 0) > MIN_DEPTH) & self.motion.any(axis=1) & ~starts_stale


def latest_push(obj: PushObject, rod_radius: float, period: float, frames: Array) -> Pushes:
    """The push over the second half of `frames` (n, odd, 7), which are as `pushing.observation` describes them."""
    middle, rods = frames.shape[1] // 2, frames[..., 3:5]
    moves, rods = np.diff(rods, axis=1)[:, middle - 1 :], rods[:, middle:]
    # The rod trails its target, so after each frame it holds its old course for a moment before it turns. A target that
    # is not just ahead on that course was not followed, and tells nothing.
    unfinished, typical = frames[:, middle:, 5:] - rods, moves * (_TYPICAL_LAG / period)
    was_followed = np.linalg.norm(unfinished - typical, axis=-1, keepdims=True) < 0.008
    corners = rods + 0.6 * np.where(was_followed, unfinished, typical)
    path = np.stack([rods, corners], axis=2).reshape(len(frames), -1, 2)[:, :-1]
    ages = np.subtract.outer(period * np.arange(middle, -1, -1), (0, 0.6 * _TYPICAL_LAG)).ravel()[:-1].clip(min=0)
    timing = moves[:, [0, -1]] / period, np.tile(ages, (len(path), 1))
    return Pushes.between(obj, rod_radius, frames[:, [0, middle, -1], :3], path, *timing, np.zeros(len(path)))
