"""A tracker's calibration offset, for NumPy and torch alike.

An offset is (..., 5): a shift in the robot's base frame (x, y), as from a tracker that has moved; then a shift in the
object's frame (x, y) and a turn, as from a marker that has.
"""

import math
from types import ModuleType
from typing import Any

OFFSET_PARTS = ("offset_x", "offset_y", "marker_x", "marker_y", "marker_yaw")
type Offset = tuple[float, float, float, float, float]
NO_OFFSET: Offset = (0.0, 0.0, 0.0, 0.0, 0.0)


def describe(offset: Offset) -> str:
    x, y, marker_x, marker_y, turn = (1000 * part for part in offset)
    parts = [
        f"({x:z.1f}, {y:z.1f}) mm in the robot's frame" * bool(x or y),
        f"({marker_x:z.1f}, {marker_y:z.1f}) mm in the object's frame" * bool(marker_x or marker_y),
        f"a turn of {math.degrees(turn / 1000):z.1f}°" * bool(turn),
    ]
    return " and ".join(filter(None, parts)) or "nothing"


def _shift(yaw: Any, offset: Any, library: ModuleType) -> Any:
    cos, sin, (x, y, marker_x, marker_y, turn) = library.cos(yaw), library.sin(yaw), (offset[..., n] for n in range(5))
    return library.stack([x + cos * marker_x - sin * marker_y, y + sin * marker_x + cos * marker_y, turn + 0 * cos], -1)


def with_offset(pose: Any, offset: Any, library: ModuleType) -> Any:
    """What the tracker reports of a true pose (..., 3)."""
    return pose + _shift(pose[..., 2], offset, library)


def without_offset(tracked: Any, offset: Any, library: ModuleType) -> Any:
    """The true pose (..., 3) behind a tracked one."""
    return tracked - _shift(tracked[..., 2] - offset[..., 4], offset, library)
