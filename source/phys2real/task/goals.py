"""The goal of one object among several: a pose, a position or a region, in the robot's base frame [m, rad]."""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.core.belief import finite_numbers
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose, Tolerance, to_base_frame, within
from phys2real.objects.model import PushObject, read_polygon
from phys2real.task.scene import FREE, GoalYaw, equal_yaws, nearest_goal
from phys2real.task.workspace import FARTHEST_CORNER


@dataclass(frozen=True, init=False)
class Region:
    """A goal that is met once all of the object, seen from above, lies within a polygon. Objects may share a region."""

    corners: tuple[Point, ...]
    """The corners (x, y) of a simple polygon, anticlockwise [m]."""

    def __init__(self, corners: ArrayLike) -> None:
        checked = read_polygon(corners, "region")
        if (farthest := np.hypot(*np.transpose(checked)).max()) > FARTHEST_CORNER:
            raise InputError(f"The region reaches {farthest:.4g} m from the base. Give its corners in metres.")
        object.__setattr__(self, "corners", checked)

    @cached_property
    def polygon(self) -> shapely.Polygon:
        return shapely.Polygon(self.corners)


type Goal = Pose | Point | Region
"""A pose (x, y, yaw), a position (x, y) at which any yaw will do, or a region."""


def read_goal(given: object, name: str = "goal") -> Goal:
    """Check a user's goal, which the message of an `InputError` calls `name`. A list of corners is a `Region`."""
    if isinstance(given, Region):
        return given
    is_listed = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim > 0)
    items = list(given) if is_listed else []  # type: ignore[call-overload]
    if items and all(isinstance(item, Sized) and not isinstance(item, str) for item in items):
        return Region(items)
    if len(items) not in (2, 3):
        raise InputError(f"{name} must be a pose (x, y, yaw), a position (x, y) or a Region, not {given!r:.80}.")
    pose = read_table_pose(items, name)
    return pose if len(items) == 3 else pose[:2]


def read_table_pose(given: object, name: str) -> Pose:
    """Check a pose that a user has typed, and refuse one that seems to be in millimetres or degrees.

    A position (x, y) gets the yaw 0. The result's yaw is within half a turn. Messages call the pose `name`.
    """
    if isinstance(given, list | tuple) and len(given) == 2:
        x, y, yaw = *finite_numbers(given, name, "x", "y"), 0.0
    else:
        x, y, yaw = finite_numbers(given, name, "x", "y", "yaw")
    if math.hypot(x, y) > FARTHEST_CORNER:
        raise InputError(f"{name} is unreachable, at {math.hypot(x, y):.4g} m from the base. Give it in metres.")
    if abs(yaw) > 2 * math.tau:
        raise InputError(f"{name} has a yaw of {yaw:g}, which is more than two turns. Give it in radians.")
    return x, y, math.remainder(yaw, math.tau)


def footprint_at(obj: PushObject, pose: Sequence[float] | Array) -> shapely.Polygon:
    """All of the object, seen from above, when it lies at `pose` (3,)."""
    return shapely.Polygon(to_base_frame(np.array(obj.footprint), np.asarray(pose, float)))


def is_goal_met(
    obj: PushObject, pose: Sequence[float] | Array, goal: Goal, tolerance: Tolerance, goal_yaw: GoalYaw
) -> bool:
    """Whether an object satisfies its goal.

    Args:
        obj: The object.
        pose: Its pose (3,).
        goal: Its goal.
        tolerance: The largest distance [m] and angle [rad] from a goal pose. A region has no tolerance.
        goal_yaw: Which yaws satisfy a goal pose.
    """
    pose = np.asarray(pose, float)
    if isinstance(goal, Region):
        return goal.polygon.covers(footprint_at(obj, pose))
    return bool(within(pose, nearest_goal_poses(obj, pose, goal, goal_yaw), tolerance))


def nearest_goal_poses(obj: PushObject, poses: Array, goal: Sequence[float], goal_yaw: GoalYaw) -> Array:
    """The poses (..., 3) that satisfy a goal, and are nearest to the object's.

    Args:
        obj: The object.
        poses: Its poses (..., 3).
        goal: A pose, or a position at which any yaw will do.
        goal_yaw: Which yaws satisfy a goal pose.
    """
    yaws = equal_yaws(obj, goal_yaw) if len(goal) == 3 else FREE
    centroid = np.array(shapely.Polygon(obj.outline).centroid.coords[0])
    return nearest_goal(np.array((*goal, 0.0)[:3]), poses, np.array(yaws), centroid)
