"""`Scene`, the geometry that stays fixed during an episode, and `Frame`, what a robot measures at one step.

Both hold NumPy arrays or torch tensors, with one row for each environment. This module also resolves goals that
several yaws satisfy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from phys2real.geometry.arrays import AnyArray, columns, library
from phys2real.geometry.obstacles import NOWHERE, padded_obstacles
from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import rotate, wrap
from phys2real.objects.model import PushObject
from phys2real.objects.outline import coarse_hull, hollow_mouths, is_round, principal_frame, symmetry_order
from phys2real.objects.pusher import Pusher
from phys2real.task.workspace import Workspace

type GoalYaw = Literal["exact", "unless_round", "symmetric", "free"]
"""Which yaws satisfy a goal.

- `exact`: the goal's own yaw.
- `unless_round`: the same, or any yaw if the outline's radius varies by less than 7%.
- `symmetric`: also every yaw at which the outline looks the same, to 3% of its radius.
- `free`: any yaw. Only the position of the object's origin counts.
"""

FREE = 0
"""The value of `Scene.equal_yaws` for a goal that is only a position."""
ROUND = 100_000
"""The value of `Scene.equal_yaws` for a round object, which may turn about its centroid."""


def equal_yaws(obj: PushObject, goal_yaw: GoalYaw) -> int:
    """The object's entry in `Scene.equal_yaws`."""
    if goal_yaw == "free":
        return FREE
    if goal_yaw != "exact" and is_round(obj.stored_outline):
        return ROUND
    return symmetry_order(obj.stored_outline) if goal_yaw == "symmetric" else 1


def is_position_alone(equal_yaws: AnyArray) -> AnyArray:
    return (equal_yaws == FREE) | (equal_yaws == ROUND)


def nearest_goal(goal: AnyArray, pose: AnyArray, equal_yaws: AnyArray, centroid: AnyArray) -> AnyArray:
    """Return the pose (..., 3) that satisfies the goal and whose yaw is nearest the object's.

    Args:
        goal: The goal pose (..., 3).
        pose: The object's pose (..., 3).
        equal_yaws: The scene's `equal_yaws` (...).
        centroid: The scene's `centroid` (..., 2).
    """
    xp = library(pose)
    is_free = equal_yaws == FREE
    spacing = math.tau / xp.where(is_free, equal_yaws + ROUND, equal_yaws)
    turn = spacing * xp.round(wrap(pose[..., 2] - goal[..., 2]) / spacing) * (equal_yaws != 1)
    pivot = rotate(centroid * ~is_free[..., None], goal[..., 2])
    shift = pivot - rotate(pivot, turn)
    return columns(goal[..., 0] + shift[..., 0], goal[..., 1] + shift[..., 1], goal[..., 2] + turn)


FRAME_SIZE = 7


class Scene(NamedTuple):
    """What stays the same throughout an episode, in metres and radians.

    Each field has a row for each environment, or a single row that serves them all.
    """

    outline: AnyArray
    """(n, corners, 2): what the pusher meets, anticlockwise in the object's frame. A corner may repeat, as padding."""
    support: AnyArray
    """(n, corners, 2): the polygon that rests on the table, in the same form."""
    gyration_radius: AnyArray
    """(n,): the object's radius of gyration about the vertical, at uniform density."""
    pusher_radius: AnyArray
    """(n,): the pusher's radius."""
    workspace: AnyArray
    """(n, 3): where the pusher's centre may go: the inner radius, outer radius and half angle of a ring's sector."""
    boundary: AnyArray
    """(n, corners, 2): a polygon that the pusher's centre must also stay in, anticlockwise in the base frame."""
    hull: AnyArray
    """(n, corners, 2): the outline's convex hull, simplified."""
    mouths: AnyArray
    """(n, points, 2): the openings of the outline's hollows, in the object's frame."""
    principal_frame: AnyArray
    """(n, 3): the outline's principal axes, as a pose in the object's frame: at the centroid, with y the long axis."""
    equal_yaws: AnyArray
    """(n,): the number of evenly spaced yaws about the centroid that satisfy a goal; or `FREE`, or `ROUND`."""
    obstacles: AnyArray
    """(n, k, corners, 2): the obstacles, anticlockwise in the base frame. Polygons far away serve as padding."""

    @classmethod
    def of(cls, obj: PushObject, pusher: Pusher, workspace: Workspace, goal_yaw: GoalYaw = "exact") -> "Scene":
        """Make a scene of one row, in NumPy, with no obstacles.

        Args:
            obj: The object.
            pusher: The pusher.
            workspace: Where the pusher may go.
            goal_yaw: Which yaws satisfy a goal.
        """
        return cls.of_environments([obj], [pusher.radius], [workspace], goal_yaw)

    @classmethod
    def of_environments(
        cls, objects: Sequence[PushObject], radii: Sequence[float], workspaces: Sequence[Workspace], goal_yaw: GoalYaw
    ) -> "Scene":
        """Make a scene in NumPy, with no obstacles. Each list has one entry for each environment, or one for all.

        Args:
            objects: The objects.
            radii: The pushers' radii [m].
            workspaces: Where each pusher may go.
            goal_yaw: Which yaws satisfy a goal.
        """
        distinct = {id(obj): obj for obj in objects}  # environments take the objects in turn

        def of_each[Value](measure: Callable[[PushObject], Value]) -> list[Value]:
            measured = {key: measure(obj) for key, obj in distinct.items()}
            return [measured[id(obj)] for obj in objects]

        return cls(
            outline=padded(of_each(lambda obj: np.array(obj.outline))),
            support=padded(of_each(lambda obj: np.array(obj.support))),
            gyration_radius=np.array(of_each(lambda obj: obj.gyration_radius), np.float32),
            pusher_radius=np.array(radii, np.float32),
            workspace=np.array([each.bounds for each in workspaces], np.float32),
            boundary=padded([each.boundary for each in workspaces]),
            hull=padded(of_each(lambda obj: coarse_hull(obj.outline))),
            mouths=padded(of_each(lambda obj: hollow_mouths(obj.outline))),
            principal_frame=np.array(of_each(lambda obj: principal_frame(obj.outline)), np.float32),
            equal_yaws=np.array(of_each(lambda obj: equal_yaws(obj, goal_yaw)), np.float32),
            obstacles=padded_obstacles([()]),
        )

    @property
    def centroid(self) -> AnyArray:
        """(n, 2): the outline's centroid, in the object's frame."""
        return self.principal_frame[:, :2]

    @property
    def has_obstacles(self) -> bool:
        """Whether any environment has an obstacle that is not padding."""
        return bool((self.obstacles[:, 0, 0, 0] < NOWHERE[0][0]).any())

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "Scene":
        """The scene with `function` applied to each field, such as `torch.as_tensor`."""
        return Scene(*(function(values) for values in self))


class Frame(NamedTuple):
    """What a robot measures at one control step, in its base frame [m, rad]."""

    object_pose: AnyArray
    """(n, 3): the object's x, y and yaw, as the tracker reports them."""
    pusher: AnyArray
    """(n, 2): the pusher's centre."""
    last_target: AnyArray
    """(n, 2): the pusher's last target. At the first step, it is the pusher's own position."""

    @classmethod
    def split(cls, values: AnyArray) -> "Frame":
        """The frame whose fields lie side by side in `values` (..., 7)."""
        return cls(values[..., :3], values[..., 3:5], values[..., 5:])

    def joined(self) -> AnyArray:
        """The fields side by side (..., 7), as the ONNX graphs take them."""
        return library(self.pusher).concatenate(list(self), -1)
