"""Goals that more than one yaw satisfies. NumPy or torch.

The tables that a task is played on, and what a robot knows of them at one moment. NumPy or torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from phys2real.geometry.arrays import AnyArray, columns, library
from phys2real.geometry.outlines import padded
from phys2real.geometry.poses import rotate, wrap
from phys2real.geometry.workspaces import NOWHERE, padded_obstacles
from phys2real.objects.model import PushObject
from phys2real.objects.outline import coarse_hull, hollow_mouths, is_round, principal_frame, symmetry_order
from phys2real.objects.pusher import Pusher
from phys2real.task.workspace import Workspace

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


FRAME_SIZE = 7


class Scene(NamedTuple):
    """What stays the same throughout an episode, in metres and radians.

    Each field has a row for each table, or a single row that serves them all.
    """

    outline: AnyArray
    """(n, corners, 2): what the pusher meets, anticlockwise in the object's frame. A corner may repeat, as padding."""
    support: AnyArray
    """(n, corners, 2): what rests on the table, in the same way."""
    gyration_radius: AnyArray
    """(n,): the object's radius of gyration about the vertical, at uniform density."""
    pusher_radius: AnyArray
    """(n,): the radius of the rod."""
    workspace: AnyArray
    """(n, 3): where the rod's centre may go: the inner and outer radius of a ring, and the half angle of its sector."""
    boundary: AnyArray
    """(n, corners, 2): a polygon that it keeps inside too, anticlockwise in the base frame."""
    hull: AnyArray
    """(n, corners, 2): the outline's convex hull, coarsely."""
    mouths: AnyArray
    """(n, points, 2): where its hollows open, in the object's frame."""
    principal_frame: AnyArray
    """(n, 3): the pose, in the object's frame, of one at the outline's centroid with y along its long axis."""
    equal_yaws: AnyArray
    """(n,): at how many yaws about that centroid the object is at its goal. Zero means that only its origin counts."""
    obstacles: AnyArray
    """(n, k, corners, 2): polygons in the base frame to keep off, anticlockwise. Some far from the table pad them."""

    @classmethod
    def of(cls, obj: PushObject, pusher: Pusher, workspace: Workspace, goal_yaw: GoalYaw = "exact") -> "Scene":
        """A scene of one row with no obstacles, in NumPy."""
        return cls.of_tables([obj], [pusher.radius], [workspace], goal_yaw)

    @classmethod
    def of_tables(
        cls, objects: Sequence[PushObject], radii: Sequence[float], workspaces: Sequence[Workspace], goal_yaw: GoalYaw
    ) -> "Scene":
        """A scene in NumPy, whose fields have a row for each object, for each rod's radius or for each workspace."""
        return cls(
            outline=padded([obj.outline for obj in objects]),
            support=padded([obj.support for obj in objects]),
            gyration_radius=np.array([obj.gyration_radius for obj in objects], np.float32),
            pusher_radius=np.array(radii, np.float32),
            workspace=np.array([each.bounds for each in workspaces], np.float32),
            boundary=padded([each.boundary for each in workspaces]),
            hull=padded([coarse_hull(obj.outline) for obj in objects]),
            mouths=padded([hollow_mouths(obj.outline) for obj in objects]),
            principal_frame=np.array([principal_frame(obj.outline) for obj in objects], np.float32),
            equal_yaws=np.array([equal_yaws(obj, goal_yaw) for obj in objects], np.float32),
            obstacles=padded_obstacles([()]),
        )

    @property
    def centroid(self) -> AnyArray:
        """(n, 2): the outline's centroid, in the object's frame."""
        return self.principal_frame[:, :2]

    @property
    def has_obstacles(self) -> bool:
        """Whether any is more than padding."""
        return bool((self.obstacles[:, 0, 0, 0] < NOWHERE[0][0]).any())

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "Scene":
        """The scene with `function` applied to each field, such as `torch.as_tensor`."""
        return Scene(*(function(values) for values in self))


class Frame(NamedTuple):
    """One control step as a robot knows it, in its base frame."""

    object_pose: AnyArray
    """(n, 3): x, y and yaw, as the tracker reports them."""
    pusher: AnyArray
    """(n, 2): the centre of the rod."""
    last_target: AnyArray
    """(n, 2): where the rod was last sent. At the first step, it is where the rod is."""

    @classmethod
    def split(cls, values: AnyArray) -> "Frame":
        """The frame whose fields lie side by side in `values` (..., 7)."""
        return cls(values[..., :3], values[..., 3:5], values[..., 5:])

    def joined(self) -> AnyArray:
        """The fields side by side (..., 7), as the ONNX graphs take them."""
        return library(self.pusher).concatenate(list(self), -1)
