"""The contact frame, and the object's gaps to the workspace's edge and to obstacles.

The contact frame lies at the point of the outline nearest the pusher. Its x is the outward normal. Its y is the
tangent, on the side that makes the remaining turn positive. In this frame the object's own axes do not matter, and a
scene looks the same as its mirror image, even if the object is not symmetric.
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
"""With less than this turn left [rad], y points to the side that the object must move to. The turn's own sign would
flicker with the tracker's noise there, and send the pusher to and fro.
"""
_SHOULDER_TILT = 0.05
"""Breaks ties: of two corners equally far along the tangent, the one nearer the pusher is the shoulder."""


class Edge(NamedTuple):
    """The workspace's nearest edge, as seen from a point."""

    clearance: Tensor
    """(n,): the distance to the edge, negative outside the workspace [m]."""
    inward: Tensor
    """(n, 2): the unit vector away from that edge, in the object's frame."""


class Edges(NamedTuple):
    """The workspace's edge as seen from the pusher, the centroid and the two `ContactFrame.shoulders`."""

    rod: Edge
    centroid: Edge
    ahead: Edge
    behind: Edge


class ContactFrame:
    """The contact frame of each environment. Points and vectors (n, 2) are in the object's frame, unless stated."""

    def __init__(self, scene: Scene, pose: Tensor, goal: Tensor, rod: Tensor, nearest: Proximity, turn: Tensor) -> None:
        """Place the frame.

        Args:
            scene: The environments' geometry.
            pose: The object's pose (n, 3) in the base frame.
            goal: The goal pose (n, 3) in the base frame.
            rod: The pusher's position (n, 2) in the object's frame.
            nearest: The pusher's distance to the outline, and the outline's normal there.
            turn: The turn (n,) that the object has yet to make [rad].
        """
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
        """Convert a vector from the object's frame into the contact frame."""
        return columns(dot(vector, self.normal), dot(vector, self.tangent))

    def way_of(self, point: Tensor) -> Tensor:
        """Return the vector from a point of the object to that point's place at the goal, in the contact frame."""
        return self.local(self._way_in_object(point))

    def lever_from(self, point: Tensor) -> Tensor:
        """Return the vector from a point of the object to the contact, in the contact frame, in radii of gyration."""
        return self.local(self.point - point) / self._scene.gyration_radius[:, None]

    @cached_property
    def centroid_way(self) -> Tensor:
        return self.way_of(self._scene.centroid)

    @cached_property
    def shoulders(self) -> Tensor:
        """(n, 2, 2): the two corners that the pusher must pass to get around the object: towards +y, and towards -y."""
        tilt = _SHOULDER_TILT * self.normal
        return farthest_corner(self._scene.hull, _side_by_side(tilt + self.tangent, tilt - self.tangent))

    @cached_property
    def edges(self) -> Edges:
        centroid = self._scene.centroid.expand_as(self._rod)
        points = _side_by_side(self._rod, centroid, *self.shoulders.unbind(1))
        clearance, inward = edge_of(self._scene, points, self._pose)
        return Edges(*map(Edge, clearance.unbind(1), inward.unbind(1)))

    def probes(self, distance: float) -> Tensor:
        """Return the pusher's positions (n, 2, 2) after a move of `distance` [m] along the tangent, and against it."""
        return _side_by_side(self._rod + distance * self.tangent, self._rod - distance * self.tangent)

    def _way_in_object(self, point: Tensor) -> Tensor:
        return self._goal_in_object + rotate(point, self._turn) - point


def _side_by_side(*points: Tensor) -> Tensor:
    """Stack points (n, 2) into one array (n, k, 2), with the environments varying fastest in memory."""
    return torch.stack([point.T for point in points], dim=1).permute(2, 1, 0)


def edge_of(scene: Scene, points: Tensor, pose: Tensor) -> Edge:
    """Return the workspace's nearest edge as seen from some points of the object.

    Args:
        scene: The environments' geometry.
        points: The points (n, k, 2), in the object's frame.
        pose: The object's pose (n, 3).
    """
    in_base = to_base_frame(points, pose[:, None])
    clearance, inward = edge_clearance(in_base, scene.workspace, proximity(scene.boundary, in_base))
    return Edge(clearance, rotate(inward, -pose[:, 2:]))


def room_behind(scene: Scene, centroid: Edge) -> Tensor:
    """Return the spare room (n,) for the pusher to pass between the object and the edge nearest its centroid [m]."""
    rearmost = farthest_corner(scene.hull, -centroid.inward)
    return centroid.clearance + dot(rearmost - scene.centroid, centroid.inward) - scene.pusher_radius


class Gaps(NamedTuple):
    """The k places where the object's convex hull may touch an obstacle: one for each corner of either.

    Points and vectors are in the object's frame.
    """

    width: Tensor
    """(n, k): the gap there, negative where they overlap [m]."""
    point: Tensor
    """(n, k, 2): the point on the object's side of the gap."""
    towards: Tensor
    """(n, k, 2): the unit vector from there to the obstacle."""

    @classmethod
    def of(cls, scene: Scene, pose: Tensor) -> "Gaps":
        """Measure the gaps of objects at `pose` (n, 3)."""
        corners_in_base = to_base_frame(scene.hull, pose[:, None])
        to_obstacle, outward = obstacle_proximity(scene.obstacles, corners_in_base)
        their_corners = to_object_frame(scene.obstacles.flatten(1, 2), pose[:, None])
        to_hull, normal = proximity(scene.hull, their_corners)
        own_corners = scene.hull + torch.zeros_like(corners_in_base)
        return cls(
            width=_end_to_end(to_obstacle, to_hull),
            point=_end_to_end(own_corners, their_corners - normal * to_hull[..., None]),
            towards=_end_to_end(rotate(-outward, -pose[:, 2:]), normal),
        )

    @property
    def least(self) -> Tensor:
        """(n,): the narrowest gap [m]."""
        return self.width.amin(dim=1)


def _end_to_end(*parts: Tensor) -> Tensor:
    """Concatenate arrays (n, k, ...) along k, with the environments varying fastest in memory."""
    backwards = list(range(parts[0].ndim))[::-1]
    return torch.cat([part.permute(backwards) for part in parts], dim=-2).permute(backwards)
