"""Distances from points to an outline: a simple polygon, convex or not, whose corners run anticlockwise.

An outline is (corners, 2), for points of any shape (..., 2); or (n, corners, 2), one for each row of points
(n, ..., 2), where a single row serves them all. A corner may repeat, which pads outlines to one length.
Time and memory are proportional to the number of corners times the number of points.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phys2real.geometry.arrays import AnyArray, Array, as_array, columns, library
from phys2real.geometry.poses import cross, length


class Proximity(NamedTuple):
    """The signed distance of points to an outline, and its gradient."""

    distance: AnyArray
    """(...): to the outline's nearest point [m], and negative inside."""
    normal: AnyArray
    """(..., 2): the outward unit normal at that point."""


def _corners(outline: AnyArray, points: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The corners' x and y, each (corners, ...), shaped to broadcast against the points' x and y."""
    outline = as_array(outline)
    corners = library(outline).moveaxis(outline, outline.ndim - 2, 0)
    new_axes = (None,) * (points.ndim + 1 - outline.ndim)
    return corners[..., 0][..., *new_axes], corners[..., 1][..., *new_axes]


def signed_distance(outline: AnyArray, points: AnyArray) -> Proximity:
    """How far each point is from the outline, and which way is out."""
    xp = library(points)
    corner_x, corner_y = _corners(outline, points)
    edge_x = xp.roll(corner_x, -1, 0) - corner_x
    edge_y = xp.roll(corner_y, -1, 0) - corner_y
    edge_squared = edge_x * edge_x + edge_y * edge_y + 1e-30

    # From each edge's start to the point, and then from each edge's nearest point to it.
    x = points[..., 0] - corner_x
    y = points[..., 1] - corner_y
    along = (x * (edge_x / edge_squared) + y * (edge_y / edge_squared)).clip(0.0, 1.0)
    away_x = x - along * edge_x
    away_y = y - along * edge_y
    squared = away_x * away_x + away_y * away_y

    # A mask of ones and zeros, as `argmin` is a hundred times slower. Edges that tie give the mean of their normals.
    least = xp.amin(squared, 0)
    is_nearest = 1.0 - xp.sign(squared - least)
    away = columns((away_x * is_nearest).sum(0), (away_y * is_nearest).sum(0))

    # Each edge that crosses the point's level winds half a turn around it, and a whole turn means inside.
    side = xp.sign(y)
    crossings = abs(xp.roll(side, -1, 0) - side)
    winding = (crossings * xp.sign(edge_x * y - edge_y * x)).sum(0) / 4
    sign = 1.0 - 2.0 * winding
    return Proximity(sign * xp.sqrt(least), away * (sign / length(away))[..., None])


def corner_distances(outline: AnyArray, points: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The distances (...) from each point to the outline's nearest corner, and to its farthest."""
    xp = library(points)
    corner_x, corner_y = _corners(outline, points)
    x = points[..., 0] - corner_x
    y = points[..., 1] - corner_y
    squared = x * x + y * y
    return xp.sqrt(xp.amin(squared, 0)), xp.sqrt(xp.amax(squared, 0))


def is_inside_convex(outline: Array, points: Array) -> NDArray[np.bool_]:
    """Whether each point (..., 2) lies inside one convex outline (corners, 2), in NumPy.

    Its time grows only with the logarithm of the corners' number. Threads may call it on one outline at once, which
    corrupts memory with `shapely.contains_xy`: GEOS builds a polygon's index on first use, with no lock.
    """
    middle = outline.mean(axis=0)
    corners = outline - middle
    bearings = np.arctan2(corners[:, 1], corners[:, 0])
    order = np.argsort(bearings)
    corners = corners[order]
    points = points - middle
    # Seen from the middle, each point lies between two neighbouring corners, and only their edge can shut it out.
    following = np.searchsorted(bearings[order], np.arctan2(points[..., 1], points[..., 0]))
    start = corners[following - 1]
    return cross(corners[following % len(corners)] - start, points - start) > 0


def first_exit(outline: AnyArray, start: AnyArray, move: AnyArray) -> AnyArray:
    """The multiple (...) of `move` at which a ray first passes out of the outline; 2 at most.

    Args:
        outline: The polygon (corners, 2) or (n, corners, 2).
        start: Each ray's origin (..., 2).
        move: Each ray's direction (..., 2).
    """
    xp = library(start)
    corner_x, corner_y = _corners(outline, start)
    x = corner_x - start[..., 0]
    y = corner_y - start[..., 1]
    next_x = xp.roll(x, -1, 0)
    next_y = xp.roll(y, -1, 0)
    # The line leaves through an edge that starts on its right and ends on its left.
    side = move[..., 0] * y - move[..., 1] * x
    next_side = xp.roll(side, -1, 0)
    multiple = (x * next_y - y * next_x) / (next_side - side).clip(min=1e-20)
    is_exit = (side <= 0) & (next_side > 0) & (multiple > -1e-4)
    return xp.amin(xp.where(is_exit, multiple.clip(max=2.0), 2.0), 0)


def farthest_corner(outline: AnyArray, direction: AnyArray) -> AnyArray:
    """The corner (..., 2) that lies farthest along each direction (..., 2). Corners that tie give their mean."""
    corner_x, corner_y = _corners(outline, direction)
    return _best_corner(corner_x, corner_y, corner_x * direction[..., 0] + corner_y * direction[..., 1])


def nearest_corner(outline: AnyArray, points: AnyArray) -> AnyArray:
    """The corner (..., 2) that lies nearest each point (..., 2). Corners that tie give their mean."""
    corner_x, corner_y = _corners(outline, points)
    x = points[..., 0] - corner_x
    y = points[..., 1] - corner_y
    return _best_corner(corner_x, corner_y, -(x * x + y * y))


def _best_corner(corner_x: AnyArray, corner_y: AnyArray, score: AnyArray) -> AnyArray:
    xp = library(score)
    is_best = 1.0 + xp.sign(score - xp.amax(score, 0))
    return columns((corner_x * is_best).sum(0), (corner_y * is_best).sum(0)) / is_best.sum(0)[..., None]


def padded(outlines: Sequence[ArrayLike]) -> Array:
    """Outlines as one array (n, corners, 2) in float32, with each one's last corner repeated.

    Rows vary fastest in memory, which is the order that the formulas here read them in.
    """
    arrays = [np.asarray(outline, np.float32) for outline in outlines]
    corners = np.arange(max(map(len, arrays)))
    return np.asfortranarray([outline[corners.clip(max=len(outline) - 1)] for outline in arrays])
