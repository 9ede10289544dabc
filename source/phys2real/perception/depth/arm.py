"""The robot self-filter: convex volumes around the FR3's links and its pusher, whose points are masked out."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import trimesh
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform, transform_points
from phys2real.objects.fr3 import FLANGE_OFFSET, link_poses
from phys2real.objects.pusher import Pusher

LINK_BOXES = (
    ((-0.153, -0.094, 0.0), (0.070, 0.094, 0.140)),
    ((-0.055, -0.130, -0.192), (0.055, 0.055, 0.055)),
    ((-0.055, -0.194, -0.055), (0.056, 0.056, 0.129)),
    ((-0.056, -0.055, -0.123), (0.138, 0.112, 0.054)),
    ((-0.138, -0.055, -0.055), (0.055, 0.124, 0.110)),
    ((-0.055, -0.054, -0.259), (0.055, 0.132, 0.052)),
    ((-0.048, -0.051, -0.046), (0.132, 0.081, 0.056)),
    ((-0.044, -0.044, 0.045), (0.081, 0.081, FLANGE_OFFSET)),
)
"""The lower and upper corner of each link's bounding box in the link's frame [m], from franka_description's meshes."""
LINK_MARGIN = 0.012
PUSHER_MARGIN = 0.005
"""Points within these margins of a link, or of the pusher, belong to the arm [m]. The pusher's is small because it
touches the object."""
LOOSE_LINK_MARGIN = 0.04
LOOSE_PUSHER_MARGIN = 0.009
"""The wider margins that obstacle detection uses, since the arm may carry cables and a mount [m]."""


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


def tip_pose(joints: Array, pusher: Pusher) -> Array:
    """The pose (4, 4) of the pusher's tip in the base frame, at these joint angles (7,)."""
    return link_poses(joints)[-1] @ transform((0.0, 0.0, FLANGE_OFFSET + pusher.length))


class ArmShape:
    """The convex volumes of an FR3 with this `pusher`, whose base has the pose `table_from_robot` (4, 4)."""

    def __init__(self, pusher: Pusher, table_from_robot: Array) -> None:
        self._table_from_robot = table_from_robot
        self._links = [
            convex_solid(np.array(list(itertools.product(*zip(*box, strict=True)))), LINK_MARGIN) for box in LINK_BOXES
        ]
        link_from_tip = transform((0.0, 0.0, FLANGE_OFFSET + pusher.length))
        self._pusher = [
            convex_solid(part.corners(sides=12), PUSHER_MARGIN).moved(link_from_tip) for part in pusher.shape.parts
        ]

    def at(self, joints: Array) -> list[ConvexSolid]:
        """The links and then the pusher's parts, in the table frame, at these joint angles (7,)."""
        poses = [self._table_from_robot @ pose for pose in link_poses(joints)]
        links = [solid.moved(pose) for solid, pose in zip(self._links, poses, strict=True)]
        return links + [solid.moved(poses[-1]) for solid in self._pusher]


def loosened(arm: list[ConvexSolid]) -> list[ConvexSolid]:
    """The volumes that `ArmShape.at` gave, with the wider margins for obstacle detection."""
    links = [link.grown(LOOSE_LINK_MARGIN - LINK_MARGIN) for link in arm[: len(LINK_BOXES)]]
    return links + [part.grown(LOOSE_PUSHER_MARGIN - PUSHER_MARGIN) for part in arm[len(LINK_BOXES) :]]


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
