"""A small network that corrects the planar engine for one table: for a cable, a slope or a sticky patch.

It is told the motion that the physics predicts, in the frame of the contact, and where on the table that is. It adds
a turn about the rod and a slide along the outline, so the rod still touches, and an object at rest stays at rest.
These formulas serve NumPy and torch. Lengths are in radii of gyration unless they say otherwise.
"""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from phys2real.core.files import Record
from phys2real.geometry.arrays import AnyArray, columns, library
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import cross, dot, length, rotate, to_base_frame, to_object_frame, wrap

FEATURES = 13
PULL_FEATURES = slice(7, 11)
"""A steady pull turns the object in proportion to these."""
HIDDEN = 12
MOST_SIGMAS = 3.0
"""A feature counts as at most this far from those that the network was trained on."""

type _Row = tuple[Annotated[float, Field(ge=-1e4, le=1e4)], ...]


class ResidualNetwork(NamedTuple):
    """The weights, as arrays."""

    centre: AnyArray
    scale: AnyArray
    """These two (FEATURES,) standardise the features."""
    hidden: AnyArray
    """(FEATURES + 1, HIDDEN), with the biases last."""
    output: AnyArray
    """(FEATURES + HIDDEN + 1, 2): of the features themselves, of the hidden units, and the biases."""

    def standardised(self, features: AnyArray) -> AnyArray:
        return ((features - self.centre) * self.scale).clip(-MOST_SIGMAS, MOST_SIGMAS)

    def __call__(self, features: AnyArray) -> AnyArray:
        """The turn and the slide (..., 2), as shares of the motion."""
        inputs = self.standardised(features)
        units = library(inputs).tanh(inputs @ self.hidden[:-1] + self.hidden[-1])
        return (inputs @ self.output[:FEATURES] + units @ self.output[FEATURES:-1] + self.output[-1]).clip(-1, 1)


class LearnedCorrection(Record):
    """A `ResidualNetwork`, as a file holds it."""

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
        return ResidualNetwork(*(np.array(getattr(self, name)) for name in ResidualNetwork._fields))


class PredictedMotion(NamedTuple):
    """A motion that the physics predicts. Poses and points are in the robot's base frame [m, rad]."""

    features: AnyArray
    """(..., FEATURES)"""
    size: AnyArray
    """(...): how far it moves a typical point of the object [m]."""
    after: AnyArray
    """(..., 3): the pose that it leads to."""
    rod: AnyArray
    """(..., 2): where the rod ends."""
    inward: AnyArray
    """(..., 2): the outline's normal there."""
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
        """`outline` is as `signed_distance` takes it. The others broadcast against `after`."""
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
        # A steady pull turns the object about the rod by its torque: from the lever, and from where it is fastened.
        leverage = 1 / (1 + dot(lever, lever))[..., None]
        on_table = inward, lever * leverage, columns(xp.cos(yaw), xp.sin(yaw)) * leverage, place
        return cls(xp.concatenate([*in_contact_frame, *on_table], -1), size, after, rod, inward, gyration_radius)

    def changed(self, shares: AnyArray) -> AnyArray:
        """The pose (..., 3) after a further turn about the rod and slide (..., 2), as shares of the motion."""
        turn = self.size * shares[..., 0] / self.gyration_radius
        slide = self.size * shares[..., 1]
        along = columns(-self.inward[..., 1], self.inward[..., 0])
        position = self.rod + rotate(self.after[..., :2] + slide[..., None] * along - self.rod, turn)
        return columns(position[..., 0], position[..., 1], self.after[..., 2] + turn)

    def corrected(self, network: ResidualNetwork) -> AnyArray:
        """The pose (..., 3) that the network makes of `after`."""
        return self.changed(network(self.features))
