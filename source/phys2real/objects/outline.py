"""What follows from an outline alone: its moments, hull and symmetry, and an object that has nothing but an outline."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely import affinity

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import cross, rotate
from phys2real.objects.model import MAX_CORNERS, Point, PushObject

SUPPORT_SHARE = 0.8
"""The centre of mass stays within this share of the way from the centroid to the support's edge."""
MAX_HULL_CORNERS = 20
MOST_HOLLOWS = 4
_LEAST_HOLLOW = 1e-4  # m²
ROUNDNESS = 0.93
"""An outline is round if its nearest point to the centroid is this share of the way to its farthest, or more."""
MOST_EQUAL_YAWS = 12
SYMMETRY_TOLERANCE = 0.03
"""A turned outline equals itself if it strays by at most this share of its radius."""
LARGEST_OBJECT = 1.0
"""An outline that is wider than this [m] is taken to be in another unit."""
SMALLEST_OBJECT = 0.002


class Moments(NamedTuple):
    """Of a polygon's area."""

    centroid: Array
    """(2,) [m]."""
    covariance: Array
    """(2, 2): the second moments about the centroid, per unit of area [m²]."""


def moments(outline: Sequence[Point]) -> Moments:
    """The polygon is summed as a fan of triangles from the mean of its corners."""
    apex = np.mean(outline, axis=0)
    starts = np.asarray(outline) - apex
    ends = np.roll(starts, -1, axis=0)
    shares = cross(starts, ends) / cross(starts, ends).sum()
    centroid = shares @ (starts + ends) / 3
    second = sum((part.T * shares) @ part for part in (starts, ends, starts + ends)) / 12
    return Moments(apex + centroid, second - np.outer(centroid, centroid))


def volume_covariance(unit_inertia: ArrayLike) -> Array:
    """A solid's second moments (3, 3) about its centroid, per unit of volume [m²], from its inertia per kilogram."""
    inertia = np.asarray(unit_inertia)
    return np.trace(inertia) / 2 * np.eye(3) - inertia


def principal_frame(outline: Sequence[Point]) -> tuple[float, float, float]:
    """The pose, in the outline's frame, of one that is at its centroid and has y along its long axis."""
    (x, y), ((xx, xy), (_, yy)) = moments(outline)
    return x, y, math.atan2(-2 * xy, yy - xx) / 2


def coarse_hull(outline: Sequence[Point]) -> Array:
    """The convex hull (corners, 2), anticlockwise, less the corners that matter least beyond `MAX_HULL_CORNERS`."""
    hull = np.array(shapely.orient_polygons(shapely.Polygon(outline).convex_hull).exterior.coords[:-1])
    while len(hull) > MAX_HULL_CORNERS:
        areas_lost = cross(hull - np.roll(hull, 1, axis=0), np.roll(hull, -1, axis=0) - hull)
        hull = np.delete(hull, areas_lost.argmin(), axis=0)
    return hull


def hollow_mouths(outline: Sequence[Point]) -> Array:
    """For each of the largest hollows, the middle (k, 2) of its opening in the convex hull; for none, the centroid."""
    polygon = shapely.Polygon(outline)
    hollows = sorted(shapely.get_parts(polygon.convex_hull.difference(polygon)), key=lambda hollow: -hollow.area)
    rim = polygon.buffer(1e-6)
    lids = [hollow.exterior.difference(rim) for hollow in hollows[:MOST_HOLLOWS] if hollow.area > _LEAST_HOLLOW]
    return shapely.get_coordinates([lid.centroid for lid in lids if not lid.is_empty] or polygon.centroid)


def width_across(outline: Sequence[Point]) -> float:
    """The diameter of the smallest circle around the outline [m]."""
    return 2 * float(shapely.minimum_bounding_radius(shapely.Polygon(outline)))


class Width(NamedTuple):
    """How wide an outline is in one direction."""

    metres: float
    direction: float
    """The angle of that direction, in the outline's frame [rad]."""


def narrowest(outline: Sequence[Point]) -> Width:
    """Its least width, which is across one of its convex hull's edges."""
    hull = np.array(shapely.Polygon(outline).convex_hull.exterior.coords)
    edge_x, edge_y = np.diff(hull, axis=0).T
    directions = np.arctan2(edge_x, -edge_y)
    widths = np.ptp(hull @ np.array([np.cos(directions), np.sin(directions)]), axis=0)
    return Width(float(widths.min()), float(directions[widths.argmin()]))


def is_round(outline: Sequence[Point]) -> bool:
    """Whether it is so nearly a disc that a push has almost no lever to turn it with."""
    centred = np.asarray(outline) - moments(outline).centroid
    polygon = shapely.Polygon(centred)
    centre = shapely.Point(0, 0)
    farthest = float(np.hypot(*centred.T).max())
    return polygon.contains(centre) and polygon.exterior.distance(centre) >= ROUNDNESS * farthest


def symmetry_order(outline: Sequence[Point]) -> int:
    """At how many yaws about its centroid the outline looks the same: 2 for a rectangle, and 1 for a T."""
    centred = np.asarray(outline) - moments(outline).centroid
    ring = shapely.LinearRing(centred)
    tolerance = SYMMETRY_TOLERANCE * np.hypot(*centred.T).max()
    for order in range(MOST_EQUAL_YAWS, 1, -1):
        turned = (shapely.LinearRing(rotate(centred, math.tau * step / order)) for step in range(1, order))
        if all(ring.hausdorff_distance(each) <= tolerance for each in turned):
            return order
    return 1


def plausible_coms(spread: Moments, support: shapely.Polygon, deviations: float = 1.0) -> shapely.Polygon:
    """So many standard deviations of a body around its centroid, as far as its convex `support` safely carries it.

    Along a bar, one is 29% of its length each way, which covers a steel head on a wooden handle.
    """
    centroid = tuple(spread.centroid)
    disc = shapely.Point(0, 0).buffer(deviations, quad_segs=6)
    ellipse = affinity.affine_transform(disc, [*np.linalg.cholesky(spread.covariance).ravel(), *centroid])
    return ellipse.intersection(affinity.scale(support, SUPPORT_SHARE, SUPPORT_SHARE, origin=centroid))


def flat_object(
    name: str, outline: Sequence[Point], height: float, mass: float, com_region: Sequence[Point] | None = None
) -> PushObject:
    """The prism on an outline. Its centre of mass is in `com_region`, or else among the `plausible_coms`."""
    spread = moments(outline)
    if com_region is None:
        com_region = plausible_coms(spread, shapely.Polygon(outline).convex_hull).exterior.coords[:-1]
    second = np.pad(spread.covariance, (0, 1)) + np.diag([0.0, 0.0, height**2 / 12])
    return PushObject(
        name=name,
        mass=mass,
        height=height,
        outline=tuple(outline),
        support=tuple(outline),
        centroid=(*spread.centroid, height / 2),
        unit_inertia=(np.trace(second) * np.eye(3) - second).tolist(),
        com_region=tuple(com_region),
    )


def read_polygon(corners: Any, what: str) -> tuple[Point, ...]:
    """A user's corners, in either order, as a simple polygon. One that repeats the corner before it is dropped."""
    try:
        points = np.array(corners, dtype=float)
    except (TypeError, ValueError):
        points = np.empty(0)
    if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
        raise InputError(f"The {what} must be a list of (x, y) corners, finite and in metres, not {corners!r:.80}.")
    points = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
    if not 3 <= len(points) <= MAX_CORNERS:
        raise InputError(f"The {what} has {len(points)} distinct corners. Give 3 to {MAX_CORNERS}.")
    polygon = shapely.Polygon(points)
    if not polygon.is_valid or polygon.area < 1e-6 * polygon.length**2:
        raise InputError(f"The {what} crosses itself or has no area. List its corners in order, once around it.")
    return tuple((x, y) for x, y in (points if polygon.exterior.is_ccw else points[::-1]).tolist())


def object_of_outline(corners: Any) -> PushObject:
    """An object from a user's outline, in that outline's frame. Its height and mass are nominal, and go unused."""
    outline = read_polygon(corners, "outline")
    across = width_across(outline)
    if not SMALLEST_OBJECT <= across <= LARGEST_OBJECT:
        guess = ", so it seems to be in millimetres or centimetres" if across > LARGEST_OBJECT else ""
        raise InputError(f"The outline is {across:.4g} m across{guess}. Give its corners in metres.")
    return flat_object("outline", outline, height=0.03, mass=0.2)
