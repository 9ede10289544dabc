"""Keeping the pusher's target inside its workspace and off obstacles. For NumPy or torch, in the base frame.

A `workspace` is (..., 3): the inner and outer radius [m] of a ring around the robot's base, and the half angle [rad] of
the ring's sector, which is centred on +x. A polygon can restrict it further.

`obstacles` are (n, k, corners, 2): k outlines for each of n environments. A single row serves all environments.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from phys2real.geometry.arrays import AnyArray, Array, library
from phys2real.geometry.outlines import Proximity, first_exit, padded, signed_distance
from phys2real.geometry.poses import dot, length, limit_length, polar

ROUNDING_MARGIN = 1e-6
"""Keeps float32 results on the inside of the ring's limits [m, rad]."""
EDGE_MARGIN = 2e-5
"""Keeps float32 results on the inside of a polygon's edges [m]."""
ROD_MARGIN = 0.006
"""A target is moved until the pusher's surface is this far from every obstacle [m]."""
LEAST_ROD_MARGIN = 0.004
"""On its way to the target, the pusher may come this near to an obstacle [m]."""
NOWHERE = ((50.0, 50.0), (51.0, 50.0), (50.0, 51.0))
"""An obstacle far from any workspace. It pads the obstacles of all environments to one count."""
_CHECKS_ON_THE_WAY = 8

type Measure = Callable[[AnyArray, AnyArray], Proximity]
"""A function like `obstacle_distance`."""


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


def padded_obstacles(layouts: Sequence[Sequence[ArrayLike]]) -> Array:
    """Each environment's obstacle outlines, as one array (n, k, corners, 2) in float32, with k at least one."""
    count = max(1, *map(len, layouts))
    outlines = padded([outline for layout in layouts for outline in (*layout, *[NOWHERE] * (count - len(layout)))])
    return np.asfortranarray(np.ascontiguousarray(outlines).reshape(len(layouts), count, -1, 2))


def obstacle_distance(obstacles: AnyArray, points: AnyArray) -> Proximity:
    """The signed distance of points (n, p, 2) to the nearest obstacle. Ties give the mean of their normals."""
    xp = library(points)
    distance, normal = signed_distance(obstacles, points[:, None])
    least = xp.amin(distance, 1)
    is_nearest = 1.0 - xp.sign(distance - least[:, None])
    return Proximity(least, (normal * is_nearest[..., None]).sum(1) / is_nearest.sum(1)[..., None])


def slid_off(target: AnyArray, obstacles: AnyArray, radius: AnyArray, measure: Measure = obstacle_distance) -> AnyArray:
    """The target (n, 2), moved until the pusher there is `ROD_MARGIN` from the nearest obstacle.

    Args:
        target: The wanted target (n, 2) [m].
        obstacles: The obstacles' outlines (n or 1, k, corners, 2) [m].
        radius: The pusher's radius (n or 1,) [m].
        measure: `obstacle_distance`, or a faster kernel that does the same.
    """
    distance, normal = measure(obstacles, target[:, None])
    return target + normal[:, 0] * (radius + ROD_MARGIN - distance[:, 0]).clip(min=0.0)[:, None]


def stopped_short(
    rod: AnyArray, target: AnyArray, obstacles: AnyArray, radius: AnyArray, measure: Measure = obstacle_distance
) -> AnyArray:
    """The farthest point (n, 2) of the straight move to `target` that keeps `LEAST_ROD_MARGIN` from all obstacles.

    A pusher that is already nearer than that comes no nearer.

    Args:
        rod: The pusher's position (n, 2) [m].
        target: The wanted target (n, 2) [m].
        obstacles: The obstacles' outlines (n or 1, k, corners, 2) [m].
        radius: The pusher's radius (n or 1,) [m].
        measure: `obstacle_distance`, or a faster kernel that does the same.
    """
    xp = library(rod)
    move = (target - rod) / _CHECKS_ON_THE_WAY
    points = xp.stack([rod + check * move for check in range(_CHECKS_ON_THE_WAY + 1)], 1)
    distance, _ = measure(obstacles, points)
    # A corner that is this far from two checks in a row is far enough from the line between them.
    wanted = xp.sqrt((radius + LEAST_ROD_MARGIN) ** 2 + (move * move).sum(-1) / 4)
    is_blocked = ~(distance[:, 1:] >= xp.minimum(wanted, distance[:, 0])[:, None])
    is_reached = xp.cumsum(xp.where(is_blocked, 1.0, 0.0), 1) == 0
    return rod + move * is_reached.sum(1)[:, None]


def unpadded(obstacles: Array) -> list[tuple[tuple[float, float], ...]]:
    """The corners of one environment's obstacles (k, corners, 2), without those that are padding."""
    return [tuple((x, y) for x, y in outline.tolist()) for outline in obstacles if outline[0, 0] < NOWHERE[0][0]]
