"""Boxes in 3D, by which an arm describes its body, and the posture that a depth camera is told of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from phys2real.geometry.arrays import Array

MAX_BOXES = 64
"""An arm's body may have this many boxes."""


class Box(NamedTuple):
    """A box in the robot's base frame."""

    centre: ArrayLike
    """(3,) [m]."""
    size: ArrayLike
    """(3,): the length of its sides, along its own axes [m]."""
    orientation: ArrayLike = np.eye(3)
    """(3, 3): its axes, as columns."""


def posture_of(robot_from_tip: Array, boxes: Sequence[Box]) -> Array:
    """An arm's posture (1 + k, 3, 4), which is all that a depth camera needs to know of it.

    The first entry is the top three rows of the tip's pose. Each of the others maps the cube from -1 to 1 onto a box.
    """
    posture = np.empty((1 + len(boxes), 3, 4))
    posture[0] = robot_from_tip[:3]
    for entry, (centre, size, orientation) in zip(posture[1:], boxes, strict=True):
        entry[:, :3] = np.multiply(orientation, size) / 2
        entry[:, 3] = centre
    return posture


def tip_in(posture: Array) -> Array:
    """The pose (4, 4) of the pusher's tip in a posture."""
    return np.vstack([posture[0], (0.0, 0.0, 0.0, 1.0)])
