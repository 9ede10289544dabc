"""What a term of the task reads. Tensors have a row for each table, in metres and radians.

A value is worked out when it is first read, and then shared by every term of that step.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.outlines import Proximity, corner_distances, signed_distance
from phys2real.geometry.poses import length, rotate, to_object_frame, wrap
from phys2real.task.conditions import Conditions
from phys2real.task.scene import Frame, Scene
from phys2real.task.settings import TaskSettings


class NotObservable(Exception):
    """A term has read something that a robot does not know. The message says what."""


class Placement:
    """Where the object, the rod and the goal are, and the geometry that follows from that."""

    def __init__(self, scene: Scene, pose: Tensor, rod: Tensor, goal: Tensor) -> None:
        self._scene = scene
        self.pose = pose
        """(n, 3): the object's x, y and yaw in the robot's base frame."""
        self.rod = rod
        """(n, 2): the rod's centre in the base frame."""
        self.goal = goal
        """(n, 3): the goal pose in the base frame."""

    @cached_property
    def rod_in_object(self) -> Tensor:
        """(n, 2): the rod's centre in the object's frame."""
        return to_object_frame(self.rod, self.pose)

    @cached_property
    def goal_in_object(self) -> Tensor:
        """(n, 2): the goal's position in the object's frame."""
        return to_object_frame(self.goal[:, :2], self.pose)

    @cached_property
    def base_in_object(self) -> Tensor:
        """(n, 2): the robot's base in the object's frame."""
        return rotate(-self.pose[:, :2], -self.pose[:, 2])

    @cached_property
    def goal_distance(self) -> Tensor:
        """(n,): how far the object is from the goal."""
        return length(self.goal[:, :2] - self.pose[:, :2])

    @cached_property
    def turn(self) -> Tensor:
        """(n,): the turn that the object has yet to make, in [-π, π]."""
        return wrap(self.goal[:, 2] - self.pose[:, 2])

    @cached_property
    def rod_reach(self) -> Tensor:
        """(n,): how far the rod is from the robot's base."""
        return length(self.rod)

    @cached_property
    def object_reach(self) -> Tensor:
        """(n,): how far the object's origin is from the robot's base."""
        return length(self.pose[:, :2])

    @property
    def normal(self) -> Tensor:
        """(n, 2): the outline's outward normal at its point nearest the rod, in the object's frame."""
        return self._proximity.normal

    @cached_property
    def gap(self) -> Tensor:
        """(n,): between the rod's surface and the outline; negative where they overlap."""
        return self._proximity.distance - self._scene.pusher_radius

    @cached_property
    def room(self) -> Tensor:
        """(n, 2): how far the object's corners keep from the workspace's inner and outer circle; negative if over."""
        nearest, farthest = corner_distances(self._scene.outline, self.base_in_object)
        inner, outer, _ = self._scene.workspace.unbind(-1)
        return columns(nearest - inner, outer - farthest)

    @cached_property
    def _proximity(self) -> Proximity:
        return signed_distance(self._scene.outline, self.rod_in_object)


class Truth(Placement):
    """What only a simulator knows: the true placement, free of noise and delay, and the episode's parameters."""

    def __init__(self, scene: Scene, pose: Tensor, rod: Tensor, previous_pose: Tensor, conditions: Conditions) -> None:
        super().__init__(scene, pose, rod, conditions.goal)
        self.previous_pose = previous_pose
        """(n, 3): the object's true pose one control step ago."""
        self.conditions = conditions
        """The true centre of mass, frictions, latencies and so on."""


@dataclass(frozen=True)
class Hidden:
    """What a simulator adds to a `State`."""

    truth: Truth
    previous_frame: Tensor
    """(n, 7): the frame of the step before, which means nothing where `is_first`."""
    is_first: Tensor
    """(n,): whether this is the episode's first step."""


class State(Placement):
    """One control step. Its placement is the tracked one, so a term that reads no `truth` can run on a robot."""

    def __init__(
        self,
        scene: Scene,
        settings: TaskSettings,
        frame: Tensor,
        goal: Tensor,
        com: Tensor | None = None,
        hidden: Hidden | None = None,
    ) -> None:
        """`frame` (n, 7) holds a `Frame`, as the tracker reports it. `com` (n, 2) is what the policy is told."""
        self.settings = settings
        self.frame = Frame.split(frame)
        super().__init__(scene, corrected(self.frame.object_pose, settings), self.frame.pusher, goal)
        self._joined_frame = frame
        self._com = com
        self._hidden = hidden

    @property
    def com(self) -> Tensor:
        """(n, 2): the centre of mass that the policy is told, in the object's frame."""
        if self._com is None:
            raise NotObservable("the centre of mass, which the baseline is not told")
        return self._com

    @property
    def truth(self) -> Truth:
        """For rewards and for the critic."""
        if self._hidden is None:
            raise NotObservable("the simulator's true state")
        return self._hidden.truth

    @property
    def last_two_frames(self) -> Tensor:
        """(n, 2, 7): the previous frame and this one. At an episode's first step, both are this one."""
        if self._hidden is None:
            raise NotObservable("an earlier frame, which a policy's graph is not given")
        previous = torch.where(self._hidden.is_first[:, None], self._joined_frame, self._hidden.previous_frame)
        return torch.stack([previous, self._joined_frame], dim=1)


def corrected(tracked_pose: Tensor, settings: TaskSettings) -> Tensor:
    """A tracked pose (..., 3), less the calibration offset that the run corrects."""
    if not any(settings.correction):
        return tracked_pose
    # Filled in on the device, as a copy from the host would wait for it.
    offset = torch.stack([torch.full((), part, device=tracked_pose.device) for part in settings.correction])
    return without_offset(tracked_pose, offset)
