"""Distances to obstacles, and keeping the pusher off them. For NumPy or torch, in the base frame.

`obstacles` are (n, k, corners, 2): k outlines for each of n environments. A single row serves all environments.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from phys2real.geometry.arrays import AnyArray, Array, library
from phys2real.geometry.outlines import Proximity, padded, signed_distance

ROD_MARGIN = 0.006
"""A target is moved until the pusher's surface is this far from every obstacle [m]."""
LEAST_ROD_MARGIN = 0.004
"""On its way to the target, the pusher may come this near to an obstacle [m]."""
NOWHERE = ((50.0, 50.0), (51.0, 50.0), (50.0, 51.0))
"""An obstacle far from any workspace. It pads the obstacles of all environments to one count."""
_CHECKS_ON_THE_WAY = 8

type Measure = Callable[[AnyArray, AnyArray], Proximity]
"""A function like `obstacle_distance`."""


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
