"""Goals that more than one yaw satisfies. NumPy or torch."""

import math
from typing import Literal

from phys2real.geometry.arrays import AnyArray, columns, library
from phys2real.geometry.poses import rotate, wrap
from phys2real.objects.model import PushObject
from phys2real.objects.outline import is_round, symmetry_order

type GoalYaw = Literal["exact", "unless_round", "symmetric", "free"]
"""Which yaws satisfy a goal: its own; its own, or any if the object is round; all that look like its own; or any."""

FREE = 0
"""The `Scene.equal_yaws` of a goal that is a position alone."""
ROUND = 100_000
"""That of a round object, which turns about its centre and not about its origin."""


def equal_yaws(obj: PushObject, goal_yaw: GoalYaw) -> int:
    """The object's entry in `Scene.equal_yaws`."""
    if goal_yaw == "free":
        return FREE
    if goal_yaw != "exact" and is_round(obj.outline):
        return ROUND
    return symmetry_order(obj.outline) if goal_yaw == "symmetric" else 1


def is_position_alone(equal_yaws: AnyArray) -> AnyArray:
    return (equal_yaws == FREE) | (equal_yaws == ROUND)


def nearest_goal(goal: AnyArray, pose: AnyArray, equal_yaws: AnyArray, centroid: AnyArray) -> AnyArray:
    """Of the poses that are as good as `goal` (..., 3), the one whose yaw is nearest that of `pose` (..., 3).

    `equal_yaws` (...) and `centroid` (..., 2) are a `Scene`'s.
    """
    xp = library(pose)
    is_free = equal_yaws == FREE
    spacing = math.tau / xp.where(is_free, equal_yaws + ROUND, equal_yaws)
    turn = spacing * xp.round(wrap(pose[..., 2] - goal[..., 2]) / spacing) * (equal_yaws != 1)
    pivot = rotate(centroid * ~is_free[..., None], goal[..., 2])
    shift = pivot - rotate(pivot, turn)
    return columns(goal[..., 0] + shift[..., 0], goal[..., 1] + shift[..., 1], goal[..., 2] + turn)
