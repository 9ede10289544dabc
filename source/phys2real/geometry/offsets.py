"""A tracker's calibration offset.

An offset is (..., 5): a shift in the robot's base frame (x, y), as from a tracker that has moved; then a shift in the
object's frame (x, y) and a turn, as from a marker that has.
"""

import math

from phys2real.geometry.arrays import AnyArray, as_array, columns
from phys2real.geometry.poses import rotate

OFFSET_PARTS = ("offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw")
type Offset = tuple[float, float, float, float, float]
NO_OFFSET: Offset = (0.0, 0.0, 0.0, 0.0, 0.0)


def describe(offset: Offset) -> str:
    """The parts that are not zero, in words."""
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
    """What the tracker reports of a true pose (..., 3)."""
    pose = as_array(pose)
    offset = as_array(offset)
    position = pose[..., :2] + _shift(pose[..., 2], offset)
    return columns(position[..., 0], position[..., 1], pose[..., 2] + offset[..., 4])


def without_offset(tracked: AnyArray, offset: AnyArray) -> AnyArray:
    """The true pose (..., 3) behind a tracked one."""
    tracked = as_array(tracked)
    offset = as_array(offset)
    yaw = tracked[..., 2] - offset[..., 4]
    position = tracked[..., :2] - _shift(yaw, offset)
    return columns(position[..., 0], position[..., 1], yaw)
