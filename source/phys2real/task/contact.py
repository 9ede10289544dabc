"""The contact frame, in which every object looks alike to a policy, and the workspace's edge as it is seen from there.

The frame is at the outline's point nearest the rod. Its x is the outward normal, and its y is the tangent, to the side
that makes the turn still to make positive. So a scene and its mirror image look the same, even for a lopsided object.

How an object lies to the obstacles around it.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from phys2real.geometry.arrays import columns
from phys2real.geometry.outlines import Proximity, farthest_corner
from phys2real.geometry.poses import cross, dot, limit_length, rotate, to_base_frame, to_object_frame
from phys2real.geometry.workspaces import edge_clearance
from phys2real.task.proximity import obstacle_proximity, proximity
from phys2real.task.scene import Scene

SMALL_TURN = 0.2
"""With less of a turn than this left [rad], y leans to the side that the object must move to. The turn's own sign would
flicker with the tracker's noise there, and send the rod to and fro."""
_SHOULDER_TILT = 0.05
"""Of two corners that are equally far along the tangent, the shoulder is the one nearer the rod."""


class Edge(NamedTuple):
    """How a point lies to the workspace's nearest edge."""

    clearance: Tensor
    """(n,): negative outside [m]."""
    inward: Tensor
    """(n, 2): the unit vector away from that edge, in the object's frame."""


class Edges(NamedTuple):
    """The workspace's edge as seen from the rod, the centroid and the two `ContactFrame.shoulders`."""

    rod: Edge
    centroid: Edge
    ahead: Edge
    behind: Edge


class ContactFrame:
    """Its points and vectors (n, 2) are in the object's frame, until `local` turns them."""

    def __init__(self, scene: Scene, pose: Tensor, goal: Tensor, rod: Tensor, nearest: Proximity, turn: Tensor) -> None:
        """`rod` is in the object's frame, and `turn` (n,) is what the object has yet to make."""
        self._scene = scene
        self._pose = pose
        self._rod = rod
        self._goal_in_object = to_object_frame(goal[:, :2], pose)
        self._turn = turn
        self.normal = nearest.normal
        self.point = rod - nearest.normal * nearest.distance[:, None]
        heading = limit_length(self._way_in_object(scene.centroid) / 0.01, 1.0)
        side = torch.where(turn + SMALL_TURN * cross(self.normal, heading) < 0, -1.0, 1.0)
        self.tangent = columns(-self.normal[:, 1] * side, self.normal[:, 0] * side)
        self.turn = turn * side
        """(n,): the turn still to make, from x towards y."""

    def local(self, vector: Tensor) -> Tensor:
        """A vector's parts along the normal and the tangent."""
        return columns(dot(vector, self.normal), dot(vector, self.tangent))

    def way_of(self, point: Tensor) -> Tensor:
        """From a point of the object to where it is at the goal, in the contact frame."""
        return self.local(self._way_in_object(point))

    def lever_from(self, point: Tensor) -> Tensor:
        """From a point of the object to the contact, in the contact frame and in radii of gyration."""
        return self.local(self.point - point) / self._scene.gyration_radius[:, None]

    @cached_property
    def centroid_way(self) -> Tensor:
        return self.way_of(self._scene.centroid)

    @cached_property
    def shoulders(self) -> Tensor:
        """(n, 2, 2): the corners that the rod must pass to get around the object: along the tangent, and against it."""
        tilt = _SHOULDER_TILT * self.normal
        return farthest_corner(self._scene.hull, _side_by_side(tilt + self.tangent, tilt - self.tangent))

    @cached_property
    def edges(self) -> Edges:
        centroid = self._scene.centroid.expand_as(self._rod)
        points = _side_by_side(self._rod, centroid, *self.shoulders.unbind(1))
        clearance, inward = edge_of(self._scene, points, self._pose)
        return Edges(*map(Edge, clearance.unbind(1), inward.unbind(1)))

    def probes(self, distance: float) -> Tensor:
        """(n, 2, 2): where the rod would be after a move of `distance` [m] along the tangent, and against it."""
        return _side_by_side(self._rod + distance * self.tangent, self._rod - distance * self.tangent)

    def _way_in_object(self, point: Tensor) -> Tensor:
        return self._goal_in_object + rotate(point, self._turn) - point


def _side_by_side(*points: Tensor) -> Tensor:
    """Points (n, 2) as one array (n, k, 2), with the tables varying fastest in memory."""
    return torch.stack([point.T for point in points], dim=1).permute(2, 1, 0)


def edge_of(scene: Scene, points: Tensor, pose: Tensor) -> Edge:
    """The `Edge` of each of the points (n, k, 2) of an object at `pose` (n, 3)."""
    on_table = to_base_frame(points, pose[:, None])
    clearance, inward = edge_clearance(on_table, scene.workspace, proximity(scene.boundary, on_table))
    return Edge(clearance, rotate(inward, -pose[:, 2:]))


def room_behind(scene: Scene, centroid: Edge) -> Tensor:
    """(n,): the room to spare [m] if the rod passes between the object and the edge that is nearest its centroid."""
    rearmost = farthest_corner(scene.hull, -centroid.inward)
    return centroid.clearance + dot(rearmost - scene.centroid, centroid.inward) - scene.pusher_radius


class Gaps(NamedTuple):
    """The k places at which an object's hull may come to touch an obstacle: each corner of either.

    Points and vectors are in the object's frame.
    """

    width: Tensor
    """(n, k): the gap there, negative where they overlap [m]."""
    point: Tensor
    """(n, k, 2): the object's side of it."""
    towards: Tensor
    """(n, k, 2): the unit vector from there to the obstacle."""

    @classmethod
    def of(cls, scene: Scene, pose: Tensor) -> "Gaps":
        """For objects at `pose` (n, 3)."""
        corners_on_table = to_base_frame(scene.hull, pose[:, None])
        to_obstacle, outward = obstacle_proximity(scene.obstacles, corners_on_table)
        their_corners = to_object_frame(scene.obstacles.flatten(1, 2), pose[:, None])
        to_hull, normal = proximity(scene.hull, their_corners)
        own_corners = scene.hull + torch.zeros_like(corners_on_table)
        return cls(
            width=_end_to_end(to_obstacle, to_hull),
            point=_end_to_end(own_corners, their_corners - normal * to_hull[..., None]),
            towards=_end_to_end(rotate(-outward, -pose[:, 2:]), normal),
        )

    @property
    def least(self) -> Tensor:
        """(n,): the narrowest of them [m]."""
        return self.width.amin(dim=1)


def _end_to_end(*parts: Tensor) -> Tensor:
    """Arrays (n, k, ...) joined along k, with the tables varying fastest in memory."""
    backwards = list(range(parts[0].ndim))[::-1]
    return torch.cat([part.permute(backwards) for part in parts], dim=-2).permute(backwards)
