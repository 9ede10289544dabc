"""A tracker's calibration offset, and how it changes the poses that the tracker reports. For NumPy or torch."""

import math

from phys2real.geometry.arrays import AnyArray, as_array, columns
from phys2real.geometry.poses import rotate

type Offset = tuple[float, float, float, float, float]
"""A tracker's calibration offset, in the order of `OFFSET_PARTS` [m, rad].

The first two parts are a shift in the base frame, as when the tracker has moved. The last three are a shift and a
rotation in the object's frame, as when its marker has moved.
"""

OFFSET_PARTS = ("offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw")
NO_OFFSET: Offset = (0.0, 0.0, 0.0, 0.0, 0.0)


def describe(offset: Offset) -> str:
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
