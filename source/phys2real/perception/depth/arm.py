"""The robot self-filter: convex volumes around an arm's links and its pusher, whose points are masked out."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import trimesh
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.geometry.boxes import tip_in
from phys2real.geometry.transforms import transform_points
from phys2real.objects.pusher import Pusher

LINK_MARGIN = 0.012
PUSHER_MARGIN = 0.005
"""Points within these margins of a link, or of the pusher, belong to the arm [m]. The pusher's is small because it
touches the object."""
LOOSE_LINK_MARGIN = 0.04
LOOSE_PUSHER_MARGIN = 0.009
"""The wider margins that obstacle detection uses, since the arm may carry cables and a mount [m]."""
_CUBE = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))


class ConvexSolid(NamedTuple):
    """A convex polyhedron: a part of the arm, or the convex hull of an object."""

    planes: Array
    """(k, 4): a point is inside if n · point + d <= 0 for every row (n, d)."""
    centre: Array
    radius: float
    """The radius of a bounding sphere around `centre` (3,) [m]."""
    corners: Array
    """(n, 3): the vertices of the shape itself, without any margin."""

    def grown(self, margin: float) -> "ConvexSolid":
        """The solid with each face moved out by `margin` [m]."""
        return self._replace(planes=self.planes - (0.0, 0.0, 0.0, margin), radius=self.radius + 2 * margin)

    def moved(self, new_from_old: Array) -> "ConvexSolid":
        """The same solid in another frame."""
        normals = self.planes[:, :3] @ new_from_old[:3, :3].T
        planes = np.column_stack([normals, self.planes[:, 3] - normals @ new_from_old[:3, 3]])
        centre = transform_points(new_from_old, self.centre)
        return ConvexSolid(planes, centre, self.radius, transform_points(new_from_old, self.corners))


def convex_solid(corners: Array, margin: float) -> ConvexSolid:
    """The convex hull of corners (n, 3), with each face moved out by `margin` [m]."""
    hull = trimesh.convex.convex_hull(corners)
    offsets = -np.sum(hull.face_normals * hull.triangles_center, axis=1) - margin
    planes = np.unique(np.column_stack([hull.face_normals, offsets]).round(6), axis=0)
    centre = hull.bounds.mean(axis=0)
    return ConvexSolid(planes, centre, float(np.linalg.norm(corners - centre, axis=1).max()) + 2 * margin, corners)


class ArmShape:
    """The convex volumes of an arm with this `pusher`, whose base has the pose `table_from_robot` (4, 4)."""

    def __init__(self, pusher: Pusher, table_from_robot: Array) -> None:
        self._table_from_robot = table_from_robot
        self._pusher = [convex_solid(part.corners(sides=12), PUSHER_MARGIN) for part in pusher.shape.parts]

    def at(self, posture: Array) -> list[ConvexSolid]:
        """The links and then the pusher's parts, in the table frame, at a posture as `posture_of` gives it."""
        boxes = self._table_from_robot[:3, :3] @ posture[1:]
        centres = boxes[..., 3] + self._table_from_robot[:3, 3]
        half_sides = boxes[..., :3].transpose(0, 2, 1)
        outwards = np.concatenate([half_sides, -half_sides], axis=1)
        lengths = np.linalg.norm(outwards, axis=-1, keepdims=True)
        normals = outwards / lengths
        planes = np.concatenate([normals, -(normals @ centres[..., None] + lengths + LINK_MARGIN)], axis=-1)
        radii = np.linalg.norm(half_sides, axis=(1, 2)) + 2 * LINK_MARGIN
        links = map(ConvexSolid, planes, centres, radii.tolist(), centres[:, None] + _CUBE @ half_sides)
        table_from_tip = self._table_from_robot @ tip_in(posture)
        return [*links, *(solid.moved(table_from_tip) for solid in self._pusher)]

    def loosened(self, arm: list[ConvexSolid]) -> list[ConvexSolid]:
        """The volumes that `at` gave, with the wider margins for obstacle detection."""
        links, parts = arm[: -len(self._pusher)], arm[-len(self._pusher) :]
        grown = [link.grown(LOOSE_LINK_MARGIN - LINK_MARGIN) for link in links]
        return grown + [part.grown(LOOSE_PUSHER_MARGIN - PUSHER_MARGIN) for part in parts]


def is_inside(solids: list[ConvexSolid], points: Array) -> NDArray[np.bool_]:
    """Whether each of the points (n, 3) is inside any of the solids."""
    inside = np.zeros(len(points), bool)
    if not len(points):
        return inside
    coordinates = np.ascontiguousarray(points.T)
    lower = coordinates.min(axis=1)
    upper = coordinates.max(axis=1)
    for planes, centre, radius, _ in solids:
        if math.dist(centre, centre.clip(lower, upper)) < radius:
            planes = planes.astype(points.dtype)
            inside |= (planes[:, :3] @ coordinates + planes[:, 3:]).max(axis=0) <= 0
    return inside
