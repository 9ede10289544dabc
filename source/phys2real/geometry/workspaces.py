"""Keeping the pusher's target inside its workspace. For NumPy or torch, in the base frame.

A `workspace` is (..., 3): the inner and outer radius [m] of a ring around the robot's base, and the half angle [rad] of
the ring's sector, which is centred on +x. A polygon can restrict it further.
"""

from phys2real.geometry.arrays import AnyArray, library
from phys2real.geometry.outlines import Proximity, first_exit, signed_distance
from phys2real.geometry.poses import dot, length, limit_length, polar

ROUNDING_MARGIN = 1e-6
"""Keeps float32 results on the inside of the ring's limits [m, rad]."""
EDGE_MARGIN = 2e-5
"""Keeps float32 results on the inside of a polygon's edges [m]."""


def clamp_to_workspace(point: AnyArray, workspace: AnyArray) -> AnyArray:
    """The point (..., 2), turned about the base into the sector and moved radially into the ring."""
    xp = library(point)
    inner = workspace[..., 0] + ROUNDING_MARGIN
    outer = workspace[..., 1] - ROUNDING_MARGIN
    half_angle = workspace[..., 2] - ROUNDING_MARGIN
    reach = xp.minimum(xp.maximum(length(point), inner), outer)
    bearing = xp.minimum(xp.maximum(xp.arctan2(point[..., 1], point[..., 0]), -half_angle), half_angle)
    return polar(reach, bearing)


def limited_target(rod: AnyArray, move: AnyArray, workspace: AnyArray, max_step: float) -> AnyArray:
    """The pusher's target (..., 2) for a move, limited in length and kept in the workspace.

    Args:
        rod: The pusher's position (..., 2) [m].
        move: The wanted displacement (..., 2) [m].
        workspace: The ring's sector (..., 3).
        max_step: The longest move allowed [m].
    """
    target = rod + limit_length(move, max_step - 4 * ROUNDING_MARGIN)
    # Sliding along the inner circle's tangent keeps the step short; pushing out radially would lengthen it.
    outward = rod / length(rod)[..., None]
    intrusion = (workspace[..., 0] - dot(target, outward)).clip(min=0.0)
    return clamp_to_workspace(target + outward * intrusion[..., None], workspace)


def kept_in_polygon(rod: AnyArray, target: AnyArray, polygon: AnyArray, max_step: float) -> AnyArray:
    """The target (n, 2), brought into a polygon that need not be convex.

    A target outside is projected onto the nearest edge. The straight move to it then ends where it first leaves the
    polygon.

    Args:
        rod: The pusher's position (n, 2) [m].
        target: The wanted target (n, 2) [m].
        polygon: The allowed region (n or 1, corners, 2) [m].
        max_step: The longest move allowed [m].
    """
    xp = library(rod)
    points = xp.stack([rod, target], 1)
    distance, normal = signed_distance(polygon, points)
    points = points - normal * (distance + EDGE_MARGIN).clip(min=0.0)[..., None]
    start = points[:, 0]
    move = limit_length(points[:, 1] - start, max_step - 4 * ROUNDING_MARGIN)
    share = (first_exit(polygon, start, move) - EDGE_MARGIN / length(move)).clip(0.0, 1.0)
    return start + move * share[:, None]


def edge_clearance(points: AnyArray, workspace: AnyArray, to_polygon: Proximity) -> tuple[AnyArray, AnyArray]:
    """How far points lie inside both the workspace's two circles and a polygon.

    Args:
        points: The points (n, k, 2) [m].
        workspace: The ring's sector (n or 1, 3). Its half angle is ignored.
        to_polygon: The points' `signed_distance` to the polygon.

    Returns:
        The distance (n, k) to the nearest edge [m], negative outside, and that edge's inward unit normal (n, k, 2).
    """
    xp = library(points)
    reach = length(points)
    from_inner = reach - workspace[:, :1]
    from_outer = workspace[:, 1:2] - reach
    from_ring = xp.minimum(from_inner, from_outer)
    ring_inward = points * (xp.sign(from_outer - from_inner) / reach)[..., None]
    outside, outward = to_polygon
    is_ring_nearer = (0.5 - 0.5 * xp.sign(from_ring + outside))[..., None]
    return xp.minimum(from_ring, -outside), is_ring_nearer * (ring_inward + outward) - outward
