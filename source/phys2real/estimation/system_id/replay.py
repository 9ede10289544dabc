"""Replaying a track in the planar engine: each push from where the object was seen, or all of them from the start."""

import math
from typing import NamedTuple

import numpy as np

from phys2real.estimation.pushes import Pushes
from phys2real.estimation.system_id.track import Track
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import motion_between, moved, to_base_frame, to_object_frame
from phys2real.objects.model import PushObject
from phys2real.sim.correction import Correction, Step
from phys2real.sim.feet import Mechanics
from phys2real.sim.kernel import try_paths

_ROWS_AT_ONCE = 2**13


class Physics(NamedTuple):
    """The planar engine, as it is set for one object and one rod [m]."""

    obj: PushObject
    rod_radius: float
    mechanics: Mechanics
    """A row for each of k alternatives."""
    correction: Correction | None = None

    def _uncorrected(self, starts: Array, paths: Array) -> Array:
        return moved(starts[:, None], try_paths(np.array(self.obj.outline), self.rod_radius, paths, self.mechanics))

    def steps(self, starts: Array, paths: Array) -> Step:
        """The uncorrected steps (n, k) from poses (n, 3), for paths (n, waypoints, 2) in the frames of those poses."""
        before = starts[:, None]
        after = self._uncorrected(starts, paths)
        rod = to_base_frame(paths[:, -1:], before)
        size = np.array(self.obj.gyration_radius)
        return Step.of(np.array(self.obj.outline), size, self.mechanics.com, before, after, rod)

    def push(self, starts: Array, paths: Array) -> Array:
        """The poses (n, k, 3) that `steps` lead to, with the correction."""
        if self.correction is None:
            return self._uncorrected(starts, paths)
        return self.steps(starts, paths).corrected(self.correction.network)

    def one_step(self, pushes: Pushes) -> Array:
        """The motion (pushes, k, 3) in each push."""
        paths = from_outside(pushes)
        at_once = math.ceil(_ROWS_AT_ONCE / len(self.mechanics.com))
        poses = np.empty((len(paths), len(self.mechanics.com), 3))
        for first in range(0, len(paths), at_once):
            rows = slice(first, first + at_once)
            poses[rows] = self.push(pushes.start[rows], paths[rows])
        return motion_between(pushes.start[:, None], poses)

    def open_loop(self, track: Track) -> Array:
        """A pose (sightings, 3) for each sighting, from the first one and the rod's path alone, under the first row."""
        poses = [track.pose[0]]
        for path in track.paths:
            poses.append(self.push(poses[-1][None], to_object_frame(path, poses[-1])[None])[0, 0])
        return np.array(poses)


def from_outside(pushes: Pushes) -> Array:
    """Their paths (n, waypoints + 1, 2). A rod that seems to start inside the object comes in, and pushes it clear."""
    outside = pushes.path[:, 0] - pushes.normal * pushes.start_depth.clip(min=0)[:, None]
    return np.concatenate([outside[:, None], pushes.path], axis=1)
