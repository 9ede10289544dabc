"""Replaying a track in the planar engine: each push from where the object was seen, or all of them from the start."""

import math
from collections.abc import Sequence

import numpy as np

from phys2real.dynamics.kernel import push_arrays
from phys2real.episodes.pushes import STRIDE, Pushes
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import moved, rotate
from phys2real.objects.model import PushObject
from phys2real.twin.track import Track

_WAYPOINTS = 17
_MAX_STRIDE = 0.3
_ROWS_AT_ONCE = 2**15


def spans(track: Track) -> np.ndarray:
    """(n, 2): the sightings that begin and end each push. None reaches across a slip of the tracker."""
    way = np.r_[0.0, np.linalg.norm(np.diff(track.paths[:, ::2], axis=1), axis=-1).sum(axis=1).cumsum()]
    found, start = [], 0
    for end in range(1, len(track.t)):
        if not track.is_whole[end - 1] or way[end] - way[start] > _MAX_STRIDE:
            start = end
        elif way[end] - way[start] >= STRIDE or end == len(track.t) - 1:
            found.append((start, end))
            start = end
    return np.array(found, int).reshape(-1, 2)


def pushes_over(tracks: Sequence[Track], cuts: Sequence[np.ndarray], obj: PushObject, rod_radius: float) -> Pushes:
    """`cuts` holds each track's `spans`."""
    parts = []
    for track, (starts, ends) in zip(tracks, map(np.transpose, cuts), strict=True):
        times = np.linspace(track.t[starts], track.t[ends], _WAYPOINTS, axis=1)
        path, earlier = track.rod_at(times), np.r_[starts[:1], starts[:-1]]
        velocities = (path[:, [0, -1]] - track.rod_at(times[:, [0, -1]] - 0.1)) / 0.1
        poses = track.pose[np.column_stack([earlier, starts, ends])]
        parts.append((poses, path, velocities, times[:, -1:] - times, np.zeros(len(path))))
    return Pushes.between(obj, rod_radius, *map(np.concatenate, zip(*parts, strict=True)))


def push(obj: PushObject, rod_radius: float, paths: Array, contacts: Array) -> Array:
    """A motion (n, 3) for each of `paths` (n, waypoints, 2), in the object's frame, and its row of `contacts`."""
    paths, contacts = paths.astype(np.float32), contacts.astype(np.float32)
    outline = np.array(obj.outline, np.float32)
    return push_arrays(outline, rod_radius, paths, contacts[:, :2], contacts[:, 2], contacts[:, 3])


def one_step(pushes: Pushes, obj: PushObject, rod_radius: float, contacts: Array) -> Array:
    """Motions (pushes, k, 3) for `contacts` (k, CoM x | CoM y | support radius | rod friction)."""
    # A rod that seems to start inside the object comes in from outside, and pushes it clear.
    outside = pushes.path[:, :1] - (pushes.normal * pushes.start_depth.clip(min=0)[:, None])[:, None]
    paths = np.concatenate([outside, pushes.path], axis=1)
    parts = np.array_split(paths, math.ceil(len(paths) * len(contacts) / _ROWS_AT_ONCE))
    rows = ((part.repeat(len(contacts), axis=0), np.tile(contacts, (len(part), 1))) for part in parts if len(part))
    return np.concatenate([push(obj, rod_radius, *each) for each in rows]).reshape(len(paths), -1, 3)


def open_loop(track: Track, obj: PushObject, rod_radius: float, contact: Array) -> Array:
    """A pose for each sighting, from the first one and the rod's path alone."""
    poses = [track.pose[0]]
    for path in track.paths:
        local = rotate(path - poses[-1][:2], -poses[-1][2])
        poses.append(moved(poses[-1], push(obj, rod_radius, local[None], contact[None])[0]))
    return np.array(poses)
