"""Planar vectors (..., 2) and poses (..., 3). For NumPy or torch.

A pose is x, y and yaw, in metres and radians. These functions are traced into the ONNX graphs, so they use
only operators that export exactly.
"""

import math

from phys2real.geometry.arrays import AnyArray, as_array, columns, library

type Pose = tuple[float, float, float]
"""One object's x, y and yaw in the robot's base frame."""
type Tolerance = tuple[float, float]
"""A distance [m] and an angle [rad]."""


def wrap(angle: AnyArray) -> AnyArray:
    """The same angle in [-π, π]."""
    return angle - math.tau * library(angle).round(angle / math.tau)


def polar(radius: AnyArray, angle: AnyArray) -> AnyArray:
    """The vector of this length and direction."""
    xp = library(angle)
    return columns(radius * xp.cos(angle), radius * xp.sin(angle))


def dot(a: AnyArray, b: AnyArray) -> AnyArray:
    """The dot product along the last dimension."""
    return (a * b).sum(-1)


def cross(a: AnyArray, b: AnyArray) -> AnyArray:
    """The z component of the cross product."""
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def length(vector: AnyArray) -> AnyArray:
    """The Euclidean length. It is at least a nanometre, so it is safe to divide by."""
    return library(vector).sqrt(dot(vector, vector) + 1e-18)


def limit_length(vector: AnyArray, limit: float | AnyArray) -> AnyArray:
    """The vector (..., 2 or 3), shortened to `limit` (...) if it is longer."""
    return vector * (limit / length(vector)).clip(max=1.0)[..., None]


def rotate(vector: AnyArray, angle: AnyArray) -> AnyArray:
    """The vector, turned anticlockwise by `angle` (...)."""
    vector = as_array(vector)
    xp = library(vector)
    x, y = vector[..., 0], vector[..., 1]
    cos, sin = xp.cos(angle), xp.sin(angle)
    return columns(cos * x - sin * y, sin * x + cos * y)


def to_object_frame(point: AnyArray, pose: AnyArray) -> AnyArray:
    """A point of the base frame, in the frame of an object at `pose`."""
    pose = as_array(pose)
    return rotate(as_array(point) - pose[..., :2], -pose[..., 2])


def to_base_frame(point: AnyArray, pose: AnyArray) -> AnyArray:
    """A point of an object at `pose`, in the base frame."""
    pose = as_array(pose)
    return pose[..., :2] + rotate(point, pose[..., 2])


def motion_between(before: AnyArray, after: AnyArray) -> AnyArray:
    """The motion (..., 3) from one pose to another: the shift in the frame of `before`, and the shorter turn."""
    shift = to_object_frame(after[..., :2], before)
    return columns(shift[..., 0], shift[..., 1], wrap(after[..., 2] - before[..., 2]))


def moved(pose: AnyArray, motion: AnyArray) -> AnyArray:
    """The pose after a motion in its own frame; the inverse of `motion_between`."""
    position = to_base_frame(motion[..., :2], pose)
    return columns(position[..., 0], position[..., 1], pose[..., 2] + motion[..., 2])


def pose_error(pose: AnyArray, goal: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The distance [m] and the absolute angle [rad] between two poses."""
    difference = as_array(goal) - as_array(pose)
    return length(difference[..., :2]), abs(wrap(difference[..., 2]))


def within(pose: AnyArray, goal: AnyArray, tolerance: Tolerance) -> AnyArray:
    """Whether each pose is within `tolerance` of its goal.

    Args:
        pose: Poses (..., 3).
        goal: Goal poses (..., 3), in the same frame.
        tolerance: The largest distance [m] and angle [rad] that count as reached.
    """
    return is_tolerated(*pose_error(pose, goal), tolerance)


def is_tolerated(distance: AnyArray, angle: AnyArray, tolerance: Tolerance) -> AnyArray:
    """Whether a `pose_error` is within `tolerance`. This is the one test of success.

    Args:
        distance: The position errors (...) [m].
        angle: The absolute yaw errors (...) [rad].
        tolerance: The largest distance [m] and angle [rad] that count as reached.
    """
    return (distance <= tolerance[0]) & (angle <= tolerance[1])
