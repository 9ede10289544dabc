"""Planar vectors (..., 2) and poses (..., 3), and a tracker's calibration offset. For NumPy or torch.

A pose is x, y and yaw, in metres and radians. These functions are traced into the ONNX graphs, so they use
only operators that export exactly.
"""

import math

from phys2real.geometry.arrays import AnyArray, as_array, columns, library

type Pose = tuple[float, float, float]
"""One object's x, y and yaw in the robot's base frame."""
type Tolerance = tuple[float, float]
"""A distance [m] and an angle [rad]."""
type Offset = tuple[float, float, float, float, float]
"""A tracker's calibration offset, in the order of `OFFSET_PARTS` [m, rad].

The first two parts are a shift in the base frame, as when the tracker has moved. The last three are a shift and a
rotation in the object's frame, as when its marker has moved.
"""

OFFSET_PARTS = ("offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw")
NO_OFFSET: Offset = (0.0, 0.0, 0.0, 0.0, 0.0)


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


def limit_length(vector: AnyArray, limit: float) -> AnyArray:
    """The vector, shortened to `limit` if it is longer."""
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


def describe_offset(offset: Offset) -> str:
    """The offset's nonzero parts, in words."""
    x, y, marker_x, marker_y = (1000 * part for part in offset[:4])
    parts = []
    if x or y:
        parts.append(f"({x:z.1f}, {y:z.1f}) mm in the robot's frame")
    if marker_x or marker_y:
        parts.append(f"({marker_x:z.1f}, {marker_y:z.1f}) mm in the object's frame")
    if offset[4]:
        parts.append(f"a turn of {math.degrees(offset[4]):z.1f}°")
    return " and ".join(parts) or "nothing"


def _shift(true_yaw: AnyArray, offset: AnyArray) -> AnyArray:
    """What the offset adds to the position (..., 2) of an object at this yaw."""
    return offset[..., :2] + rotate(offset[..., 2:4], true_yaw)


def with_offset(pose: AnyArray, offset: AnyArray) -> AnyArray:
    """The pose (..., 3) that a tracker with this offset (..., 5) reports for a true pose."""
    pose = as_array(pose)
    offset = as_array(offset)
    position = pose[..., :2] + _shift(pose[..., 2], offset)
    return columns(position[..., 0], position[..., 1], pose[..., 2] + offset[..., 4])


def without_offset(tracked: AnyArray, offset: AnyArray) -> AnyArray:
    """The true pose (..., 3), given the pose that a tracker with this offset (..., 5) reports."""
    tracked = as_array(tracked)
    offset = as_array(offset)
    yaw = tracked[..., 2] - offset[..., 4]
    position = tracked[..., :2] - _shift(yaw, offset)
    return columns(position[..., 0], position[..., 1], yaw)
