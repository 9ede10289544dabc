"""Replaying a track in the planar engine: each push from where the object was seen, or all of them from the start."""

import math
from typing import NamedTuple

import numpy as np

from phys2real.dynamics.kernel import push_arrays
from phys2real.episodes.pushes import Pushes
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import moved, to_object_frame
from phys2real.objects.model import PushObject
from phys2real.twin.track import Track

_ROWS_AT_ONCE = 2**15


class ContactParameters(NamedTuple):
    """All that the planar engine needs beside the outline and the rod. Lengths are in metres, in the object's frame."""

    com_x: float
    com_y: float
    support_radius: float
    rod_friction: float


def push(obj: PushObject, rod_radius: float, paths: Array, parameters: Array) -> Array:
    """Motions (n, 3) for `paths` (n, waypoints, 2) in the object's frame, and rows (n, 4) of `ContactParameters`."""
    com, support_radius, rod_friction = np.split(parameters.astype(np.float32), [2, 3], axis=1)
    outline = np.array(obj.outline, np.float32)
    return push_arrays(outline, rod_radius, paths.astype(np.float32), com, support_radius[:, 0], rod_friction[:, 0])


def one_step(pushes: Pushes, obj: PushObject, rod_radius: float, parameters: Array) -> Array:
    """The motion (pushes, k, 3) in each push, for each of k rows of `ContactParameters`."""
    # A rod that seems to start inside the object comes in from outside, and pushes it clear.
    outside = pushes.path[:, 0] - pushes.normal * pushes.start_depth.clip(min=0)[:, None]
    paths = np.concatenate([outside[:, None], pushes.path], axis=1)
    pushes_at_once = math.ceil(_ROWS_AT_ONCE / len(parameters))
    motions = np.empty((len(paths), len(parameters), 3), np.float32)
    for start in range(0, len(paths), pushes_at_once):
        chunk = paths[start : start + pushes_at_once]
        found = push(obj, rod_radius, chunk.repeat(len(parameters), axis=0), np.tile(parameters, (len(chunk), 1)))
        motions[start : start + pushes_at_once] = found.reshape(len(chunk), -1, 3)
    return motions


def open_loop(track: Track, obj: PushObject, rod_radius: float, parameters: ContactParameters) -> Array:
    """A pose (k, 3) for each sighting, from the first one and the rod's path alone."""
    poses = [track.pose[0]]
    for path in track.paths:
        (motion,) = push(obj, rod_radius, to_object_frame(path, poses[-1])[None], np.array([parameters]))
        poses.append(moved(poses[-1], motion))
    return np.array(poses)
