"""The table's top, as a plane in the robot's base frame.

What a depth camera tells the arm besides the object's pose: the object's shape, and what else is on the table.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array, Point, Vector3
from phys2real.geometry.planes import fit_plane, plane_distances
from phys2real.task.surroundings import Obstacle

MIDDLE = (0.5, 0.0)
"""Where a table's height is stated [m]."""
MAX_SLOPE = 0.035
"""The steepest table that the rod follows, along each axis: 2°."""


class TablePlane(NamedTuple):
    """Its z at `MIDDLE` [m], and how much it rises with each metre along x and y."""

    height: float
    slope: tuple[float, float] = (0.0, 0.0)

    def height_at(self, point: Array) -> float:
        """Its z [m] under a point (2,) or (3,)."""
        return float(self.height + np.dot(self.slope, np.subtract(point[:2], MIDDLE)))


def fit_table(points: Array, noise: float = 0.0005) -> TablePlane:
    """The plane through points (n, 3). A few that hovered above it hardly count."""
    weights = np.ones(len(points))
    for _ in range(20):  # iteratively reweighted least squares, with a Cauchy loss
        plane = fit_plane(points, weights)
        weights = 1 / (noise**2 + plane_distances(plane, points) ** 2)
    slope_x, slope_y, height_at_origin = (
        -plane[[0, 1, 3]] / math.copysign(max(abs(plane[2]), 1e-9), plane[2])
    ).tolist()
    return TablePlane(height_at_origin + slope_x * MIDDLE[0] + slope_y * MIDDLE[1], (slope_x, slope_y))


class SeenShape(NamedTuple):
    """What a depth camera knows of an object that has no mesh. Both are polygons in the object's frame [m]."""

    outline: tuple[Point, ...]
    """Of what it has seen."""
    envelope: tuple[Point, ...]
    """Around that, and around all the hidden space in which there may be more of the object."""


@dataclass(frozen=True)
class Surroundings:
    """What a depth camera has found on the table beside the object, in the base frame [m]."""

    obstacles: tuple[Obstacle, ...]
    """Prisms that hold the things that it sees, and all the space that they hide from it."""
    things: tuple[Vector3, ...]
    """For the operator: the x and y of each thing's visible side, and its height."""
    table: tuple[Point, ...]
    """The table's top; empty if no edge is near the workspace."""
    field_of_view: tuple[Point, ...]
    """The part of the table's plane that is in the picture."""


class Disturbance(NamedTuple):
    """Something that a depth camera sees, and that is not in its `Surroundings` yet."""

    place: Point
    is_near: bool
    """Whether it has come near the arm or the object."""
