"""The tables that a task is played on, and what a robot knows of them at one moment. NumPy or torch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import AnyArray, library
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.task.areas import Workspace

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

    @classmethod
    def of(cls, obj: PushObject, pusher: Pusher, workspace: Workspace) -> "Scene":
        """A scene of one row, in NumPy."""
        row = cls(obj.outline, obj.support, obj.gyration_radius, pusher.radius, workspace.bounds)
        return row.map(lambda values: np.array([values], np.float32))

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
