"""What a digital twin adds to a task: a calibration correction, a focus for sampling, and residual dynamics.

`estimation.system_id` fits these to logged pushes, and `train --twin` stores them in the run.

The residual dynamics are a small network that corrects the planar engine for effects that it does not model, such as
a cable, a slope or a sticky patch. Its inputs are the predicted motion in the contact frame and the object's place on
the table. Its outputs are an extra turn about the pusher and an extra slide along the outline, both in proportion to
the motion. So the pusher stays in contact, and an object at rest stays at rest. The formulas work in NumPy and torch.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from phys2real.core.files import Record
from phys2real.geometry.arrays import AnyArray, Point, Vector3, columns, library
from phys2real.geometry.offsets import NO_OFFSET, Offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import cross, dot, length, rotate, to_base_frame, to_object_frame, wrap
from phys2real.objects.feet import Feet
from phys2real.task.workspace import FARTHEST_REACH

FEATURES = 13
PULL_FEATURES = slice(7, 11)
"""The features to which the turn caused by a steady pull, such as a cable's, is proportional."""
HIDDEN = 12
MOST_SIGMAS = 3.0
"""Standardised features are clipped to this size, so that the network does not extrapolate far beyond its data."""

type _Row = tuple[Annotated[float, Field(ge=-1e4, le=1e4)], ...]


class ResidualNetwork(NamedTuple):
    """The residual dynamics: a linear model plus one hidden layer."""

    centre: AnyArray
    """(FEATURES,): the features' means."""
    scale: AnyArray
    """(FEATURES,): the inverses of their standard deviations."""
    hidden: AnyArray
    """(FEATURES + 1, HIDDEN): the hidden layer's weights, with the biases in the last row."""
    output: AnyArray
    """(FEATURES + HIDDEN + 1, 2): the output weights of the features, then of the hidden units, then the biases."""

    def standardised(self, features: AnyArray) -> AnyArray:
        return ((features - self.centre) * self.scale).clip(-MOST_SIGMAS, MOST_SIGMAS)

    def __call__(self, features: AnyArray) -> AnyArray:
        """Return the extra turn and slide (..., 2), as fractions of the predicted motion."""
        inputs = self.standardised(features)
        units = library(inputs).tanh(inputs @ self.hidden[:-1] + self.hidden[-1])
        return (inputs @ self.output[:FEATURES] + units @ self.output[FEATURES:-1] + self.output[-1]).clip(-1, 1)


class LearnedCorrection(Record):
    """The weights of a `ResidualNetwork`, as files store them."""

    centre: _Row
    scale: _Row
    hidden: tuple[_Row, ...]
    output: tuple[_Row, ...]

    @model_validator(mode="after")
    def _has_the_shapes(self) -> "LearnedCorrection":
        lengths = len(self.centre), len(self.scale), [*map(len, self.hidden)], [*map(len, self.output)]
        if lengths != (FEATURES, FEATURES, [HIDDEN] * (FEATURES + 1), [2] * (FEATURES + HIDDEN + 1)):
            raise ValueError("the network's weights are incomplete")
        return self

    @property
    def network(self) -> ResidualNetwork:
        return ResidualNetwork(*map(np.array, (self.centre, self.scale, self.hidden, self.output)))


class PredictedMotion(NamedTuple):
    """One step of an object as the planar engine predicts it. Poses and points are in the base frame [m, rad]."""

    features: AnyArray
    """(..., FEATURES): the input of a `ResidualNetwork`."""
    size: AnyArray
    """(...): how far a typical point of the object moves [m]."""
    after: AnyArray
    """(..., 3): the object's pose after the step."""
    rod: AnyArray
    """(..., 2): the pusher's position after the step."""
    inward: AnyArray
    """(..., 2): the outline's inward normal at the pusher."""
    gyration_radius: AnyArray

    @classmethod
    def of(
        cls,
        outline: AnyArray,
        gyration_radius: AnyArray,
        com: AnyArray,
        before: AnyArray,
        after: AnyArray,
        rod: AnyArray,
    ) -> "PredictedMotion":
        """Compute the features of a step. All arguments but `outline` broadcast against `after`.

        Args:
            outline: The object's outline in its own frame, shaped as `signed_distance` takes it [m].
            gyration_radius: The object's radius of gyration (...) [m].
            com: Its centre of mass (..., 2) in its own frame [m].
            before: Its pose (..., 3) before the step.
            after: Its predicted pose (..., 3) after the step.
            rod: The pusher's position (..., 2) after the step.
        """
        xp = library(after)
        yaw = after[..., 2]
        inward = rotate(-signed_distance(outline, to_object_frame(rod, after)).normal, yaw)
        place = to_base_frame(com, after)
        shift = place - to_base_frame(com, before)
        turn = gyration_radius * wrap(yaw - before[..., 2])
        motion = columns(dot(inward, shift), cross(inward, shift), turn)
        size = length(motion)
        lever = (place - rod) / gyration_radius[..., None]
        in_contact_frame = motion / size[..., None], columns(dot(inward, lever), cross(inward, lever))
        # The torque of a steady pull about the pusher depends on the lever, and on where the pull is attached.
        leverage = 1 / (1 + dot(lever, lever))[..., None]
        on_table = inward, lever * leverage, columns(xp.cos(yaw), xp.sin(yaw)) * leverage, place
        return cls(xp.concatenate([*in_contact_frame, *on_table], -1), size, after, rod, inward, gyration_radius)

    def changed(self, shares: AnyArray) -> AnyArray:
        """Return the pose (..., 3) after an extra turn and slide (..., 2), given as fractions of the motion."""
        turn = self.size * shares[..., 0] / self.gyration_radius
        slide = self.size * shares[..., 1]
        along = columns(-self.inward[..., 1], self.inward[..., 0])
        position = self.rod + rotate(self.after[..., :2] + slide[..., None] * along - self.rod, turn)
        return columns(position[..., 0], position[..., 1], self.after[..., 2] + turn)

    def corrected(self, network: ResidualNetwork) -> AnyArray:
        """Return the pose (..., 3) after the step, as the network corrects it."""
        return self.changed(network(self.features))


class Situation(Record):
    """The initial state of a logged episode, in the robot's base frame [m, rad]."""

    start: Vector3
    goal: Vector3
    rod: Point

    @property
    def is_plausible(self) -> bool:
        """Whether the positions are within an arm's reach, and the yaws could be (unwrapped) radians."""
        is_near = all(math.hypot(*point[:2]) <= FARTHEST_REACH for point in (self.start, self.goal, self.rod))
        return is_near and max(abs(self.start[2]), abs(self.goal[2])) < 3 * math.tau


class Focus(Record):
    """The measured conditions near which a share of the training episodes is drawn."""

    com: tuple[Point, ...] = ()
    """A convex polygon around the measured centre of mass, in the object's frame [m]."""
    situations: tuple[Situation, ...] = ()
    """The initial states of logged failures."""
    feet: Feet | None = None
    """The object's support in every episode whose centre of mass lies in `com`."""
    learned_correction: LearnedCorrection | None = None
    """The residual dynamics that the planar engine adds to every push."""


class TwinFit(Record):
    """The part of a task that was measured on one robot. By default it changes nothing."""

    correction: Offset = NO_OFFSET
    """The tracker's calibration error, which the run subtracts from every tracked pose."""
    focus: Focus = Focus()
