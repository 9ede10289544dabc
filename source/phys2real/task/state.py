"""`State`: what a term of the task reads at one control step.

Tensors have one row for each environment, in metres and radians. A derived value is computed when it is first read,
and is then shared by every term of that step. `state.truth` has the same fields without sensor noise or latency, and
the episode's `Conditions`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.outlines import Proximity
from phys2real.geometry.poses import length, rotate, wrap
from phys2real.objects.feet import Mechanics
from phys2real.task.contact import ContactFrame, Gaps
from phys2real.task.proximity import corner_reach, proximity
from phys2real.task.scene import Frame, Scene, nearest_goal
from phys2real.task.settings import TaskSettings


@dataclass
class Conditions:
    """What is drawn for each episode, one row each. Fields without a description are (n,), as in `Randomisation`."""

    start: Tensor
    """(n, 3): the object's first pose, in the robot's base frame."""
    goal: Tensor
    """(n, 3): the goal pose."""
    rod_start: Tensor
    """(n, 2): the pusher's first position."""
    com: Tensor
    """(n, 2): the centre of mass (CoM), in the object's frame."""
    com_error: Tensor
    """(n, 2): standard normal noise. Phase 1.5 scales it, and adds it to the CoM that the teacher is given."""
    mass: Tensor
    table_friction: Tensor
    rod_friction: Tensor
    support_radius: Tensor
    """(n,): the limit surface's radius [m]."""
    position_noise: Tensor
    yaw_noise: Tensor
    pose_latency: Tensor
    command_latency: Tensor
    tracking_lag: Tensor
    offset: Tensor
    """(n, 5): the tracker's calibration offset."""
    feet: Tensor
    """(n, FEET, 4): what the object stands on in the planar engine, as `objects.feet` describes it."""
    rod_creep: Tensor
    """(n,): as in `Mechanics`. It is for the planar engine alone, too."""

    @property
    def mechanics(self) -> Mechanics:
        return Mechanics(self.com, self.support_radius, self.feet, self.rod_friction, self.rod_creep)

    def rows(self, ids: Tensor | slice) -> "Conditions":
        """Return these rows: a view for a slice, and a copy for indices."""
        return Conditions(*(values[ids] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Conditions":
        return Conditions(*(values.to(device) for values in vars(self).values()))

    def take(self, chosen: Tensor, fields: Mapping[str, Tensor]) -> None:
        """Overwrite, in place, the rows in which the mask `chosen` (n,) is true with those of these fields."""
        masks = chosen, chosen[:, None], chosen[:, None, None]
        for name, new_values in fields.items():
            values = getattr(self, name)
            torch.where(masks[values.ndim - 1], new_values, values, out=values)


class NotObservable(Exception):
    """A term has read something that a robot does not know. The message says what."""


class Configuration:
    """Where the object, the pusher and the goal are, and the geometry that follows from that."""

    pose: Tensor
    """(n, 3): the object's x, y and yaw in the robot's base frame."""

    def __init__(self, scene: Scene, rod: Tensor, goal: Tensor, has_equal_yaws: bool = False) -> None:
        """Keep the inputs. A subclass provides `pose`.

        Args:
            scene: The environments' geometry.
            rod: The pusher's centre (n, 2) in the base frame.
            goal: The goal pose (n, 3) in the base frame.
            has_equal_yaws: Whether to replace the goal by the nearest one that `scene.equal_yaws` allows.
        """
        self._scene = scene
        self._goal = goal
        self._has_equal_yaws = has_equal_yaws
        self.rod = rod
        """(n, 2): the pusher's centre in the base frame."""

    @cached_property
    def goal(self) -> Tensor:
        """(n, 3): the goal pose in the base frame."""
        return self.goal_from(self.pose)

    def goal_from(self, pose: Tensor) -> Tensor:
        """Return the goal (n, 3) for an object at `pose`. Where several yaws satisfy it, the nearest is chosen."""
        if not self._has_equal_yaws:
            return self._goal
        return nearest_goal(self._goal, pose, self._scene.equal_yaws, self._scene.centroid)

    def in_object(self, vector: Tensor) -> Tensor:
        """Rotate a vector (n, 2) from the base frame into the object's frame."""
        cos, sin = self._cos_and_sin
        x, y = vector[:, 0], vector[:, 1]
        return columns(cos * x + sin * y, cos * y - sin * x)

    @cached_property
    def rod_in_object(self) -> Tensor:
        """(n, 2): the pusher's centre in the object's frame."""
        return self.in_object(self.rod - self.pose[:, :2])

    @cached_property
    def goal_in_object(self) -> Tensor:
        """(n, 2): the goal's position in the object's frame."""
        return self.in_object(self.goal[:, :2] - self.pose[:, :2])

    @cached_property
    def base_in_object(self) -> Tensor:
        """(n, 2): the robot's base in the object's frame."""
        return self.in_object(-self.pose[:, :2])

    @cached_property
    def goal_distance(self) -> Tensor:
        """(n,): how far the object is from the goal."""
        return length(self.goal[:, :2] - self.pose[:, :2])

    @cached_property
    def turn(self) -> Tensor:
        """(n,): the turn that the object has yet to make, in [-π, π]."""
        return wrap(self.goal[:, 2] - self.pose[:, 2])

    @cached_property
    def goal_angle(self) -> Tensor:
        """(n,): the absolute value of `turn`."""
        return self.turn.abs()

    @cached_property
    def rod_reach(self) -> Tensor:
        """(n,): how far the pusher is from the robot's base."""
        return length(self.rod)

    @cached_property
    def object_reach(self) -> Tensor:
        """(n,): how far the object's origin is from the robot's base."""
        return length(self.pose[:, :2])

    @property
    def normal(self) -> Tensor:
        """(n, 2): the outline's outward normal at its point nearest the pusher, in the object's frame."""
        return self._proximity.normal

    @cached_property
    def gap(self) -> Tensor:
        """(n,): the distance from the pusher's surface to the outline, negative where they overlap."""
        return self._proximity.distance - self._scene.pusher_radius

    @cached_property
    def room(self) -> Tensor:
        """(n, 2): the outline's clearance from the workspace's inner and outer circles, negative if it crosses them."""
        return room_around(self._scene, self.base_in_object)

    @cached_property
    def contact(self) -> ContactFrame:
        """The contact frame, and the workspace's edge as it is seen from there."""
        return ContactFrame(self._scene, self.pose, self.goal, self.rod_in_object, self._proximity, self.turn)

    @cached_property
    def gaps(self) -> Gaps:
        """The gaps between the object and the scene's obstacles."""
        return Gaps.of(self._scene, self.pose)

    @cached_property
    def _cos_and_sin(self) -> tuple[Tensor, Tensor]:
        return self.pose[:, 2].cos(), self.pose[:, 2].sin()

    @cached_property
    def _proximity(self) -> Proximity:
        return proximity(self._scene.outline, self.rod_in_object)


class Truth(Configuration):
    """What only a simulator knows: the true configuration, without noise or latency, and the episode's parameters."""

    def __init__(
        self,
        scene: Scene,
        pose: Tensor,
        rod: Tensor,
        previous_pose: Tensor,
        conditions: Conditions,
        has_equal_yaws: bool,
    ) -> None:
        """Keep the simulator's state.

        Args:
            scene: The environments' geometry.
            pose: The object's true pose (n, 3).
            rod: The pusher's centre (n, 2).
            previous_pose: The object's true pose (n, 3) one control step ago.
            conditions: What was drawn for the episodes.
            has_equal_yaws: Whether to replace the goal by the nearest one that `scene.equal_yaws` allows.
        """
        super().__init__(scene, rod, conditions.goal, has_equal_yaws)
        self.pose = pose
        self.previous_pose = previous_pose
        """(n, 3): the object's true pose one control step ago."""
        self.conditions = conditions
        """The true centre of mass, frictions, latencies and so on."""


class State(Configuration, ABC):
    """One control step, as the tracker reports it. A term that does not read `truth` can run on a robot."""

    def __init__(self, scene: Scene, settings: TaskSettings, rod: Tensor, goal: Tensor) -> None:
        """Keep the inputs. A subclass provides `frame`.

        Args:
            scene: The environments' geometry.
            settings: The task.
            rod: The pusher's centre (n, 2) in the base frame.
            goal: The goal pose (n, 3) in the base frame.
        """
        super().__init__(scene, rod, goal, settings.preset.always_resolves_goal_yaw or settings.goal_yaw != "exact")
        self.settings = settings
        self._given_com: Tensor | None = None

    def with_com(self, com: Tensor) -> Self:
        """Return a copy of the state in which the policy is given this centre of mass (n, 2)."""
        state = copy.copy(self)
        state._given_com = com
        return state

    @cached_property
    def pose(self) -> Tensor:  # type: ignore[override]
        return corrected(self.frame.object_pose, self.settings)

    @property
    @abstractmethod
    def frame(self) -> Frame:
        """The pose as the tracker reports it, the pusher, and its last target."""

    @property
    def com(self) -> Tensor:
        """(n, 2): the centre of mass that the policy is told, in the object's frame."""
        if self._given_com is None:
            raise NotObservable("the centre of mass, which the baseline is not told")
        return self._given_com

    @property
    def truth(self) -> Truth:
        """What only a simulator knows, for rewards and for the critic."""
        raise NotObservable("the simulator's true state")

    @property
    def last_two_frames(self) -> Tensor:
        """(n, 2, 7): the previous frame and this one. At an episode's first step, both are this one."""
        raise NotObservable("an earlier frame, which a policy's graph is not given")


class RobotState(State):
    """A state that holds only what a policy's ONNX graph is given."""

    def __init__(self, scene: Scene, settings: TaskSettings, frame: Tensor, goal: Tensor, com: Tensor | None) -> None:
        """Unpack the graph's inputs.

        Args:
            scene: The environments' geometry.
            settings: The task.
            frame: A joined `Frame` (n, 7).
            goal: The goal pose (n, 3).
            com: The centre of mass (n, 2) that the policy is given, or None for the baseline.
        """
        self._frame = Frame.split(frame)
        super().__init__(scene, settings, self._frame.pusher, goal)
        self._given_com = com

    @property
    def frame(self) -> Frame:
        return self._frame


def base_in_frame_of(pose: Tensor) -> Tensor:
    """The robot's base (n, 2) in the frame of an object at `pose` (n, 3)."""
    return -rotate(pose[:, :2], -pose[:, 2])


def room_around(scene: Scene, base_in_object: Tensor) -> Tensor:
    """`Configuration.room` (n, 2), from where the robot's base is in the object's frame."""
    nearest, farthest = corner_reach(scene.outline, base_in_object)
    inner, outer, _ = scene.workspace.unbind(-1)
    return columns(nearest - inner, outer - farthest)


def corrected(tracked_pose: Tensor, settings: TaskSettings) -> Tensor:
    """Return a tracked pose (..., 3) with the run's calibration correction applied."""
    if not any(settings.twin.correction):
        return tracked_pose
    # Filled in on the device, as a copy from the host would wait for it.
    offset = torch.stack([torch.full((), part, device=tracked_pose.device) for part in settings.twin.correction])
    return without_offset(tracked_pose, offset)
