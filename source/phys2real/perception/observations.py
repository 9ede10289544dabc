"""What perception measures besides poses: the table's plane, the objects' shapes and the other things nearby.

These values pass to the arm's process, so this module imports no vision library.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array, Point, Vector3
from phys2real.geometry.poses import Pose
from phys2real.geometry.vision import fit_plane, plane_distances
from phys2real.task.surroundings import Obstacle

MIDDLE = (0.5, 0.0)
"""The x and y in the base frame at which a table's height is stated [m]."""
MAX_SLOPE = 0.035
"""The steepest slope of the table that the pusher follows, along x and along y (2°)."""


class TablePlane(NamedTuple):
    """The table's top, as a plane in the base frame.

    Attributes:
        height: Its z at `MIDDLE` [m].
        slope: Its gradient along x and y.
    """

    height: float
    slope: tuple[float, float] = (0.0, 0.0)

    def height_at(self, point: Array) -> float:
        """The plane's z [m] under a point (2,) or (3,) of the base frame."""
        return float(self.height + np.dot(self.slope, np.subtract(point[:2], MIDDLE)))


def fit_table(points: Array, noise: float = 0.0005) -> TablePlane:
    """Fit the table's plane to points (n, 3) of the base frame, robustly against a few outliers.

    A point's weight falls off once it is farther from the plane than `noise` [m].
    """
    weights = np.ones(len(points))
    for _ in range(20):  # iteratively reweighted least squares, with a Cauchy loss
        plane = fit_plane(points, weights)
        weights = 1 / (noise**2 + plane_distances(plane, points) ** 2)
    slope_x, slope_y, height_at_origin = (
        -plane[[0, 1, 3]] / math.copysign(max(abs(plane[2]), 1e-9), plane[2])
    ).tolist()
    return TablePlane(height_at_origin + slope_x * MIDDLE[0] + slope_y * MIDDLE[1], (slope_x, slope_y))


class SeenShape(NamedTuple):
    """The shape that a depth camera has measured of an object with no mesh, as polygons in the object's frame [m]."""

    outline: tuple[Point, ...]
    """The outline of the surface that has been seen."""
    footprint: tuple[Point, ...]
    """A convex polygon around the outline, with room for a rounded back or a handle behind it. Plans use this."""
    envelope: tuple[Point, ...]
    """A convex polygon around the outline and all the occluded space that may hold more of the object.

    It says where the object may be now. It is no guide to later poses, since it shrinks as soon as the object turns.
    """
    height: float


type Presence = Literal["seen", "hidden", "gone", "ambiguous"]
"""What a look says of an object: it is measured; it may still be in its place; it is not on the table; or it cannot be
told from another thing."""


@dataclass(frozen=True)
class Sighting:
    """What a depth camera's look at the table has found out about one object."""

    name: str
    status: Presence
    pose: Pose | None
    """Its pose in the base frame; the last known one unless it is seen. None if it has never been found."""
    shape: SeenShape | None
    """Its shape so far, if it has no mesh."""
    problem: str = ""
    """Unless it is seen, a sentence for the user with the cause and the remedy."""


@dataclass(frozen=True)
class SeenSurroundings:
    """What a depth camera has found on the table besides the objects, in the base frame [m]."""

    obstacles: tuple[Obstacle, ...]
    """Prisms that contain each other thing in view, and all the space that it occludes."""
    things: tuple[Vector3, ...]
    """For messages: the x and y of each thing's visible side, and its height."""
    table: tuple[Point, ...]
    """The polygon of the table's top; empty if no edge is near the workspace."""
    field_of_view: tuple[Point, ...]
    """The polygon of the table's plane that the camera sees."""


class Disturbance(NamedTuple):
    """A change on the table that a depth camera has seen, and that is not yet in its `SeenSurroundings`."""

    place: Point
    """Its x and y in the base frame [m]."""
    is_near: bool
    """Whether it is near enough to the arm or an object to end the trial."""
