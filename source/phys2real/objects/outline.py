"""The planar geometry of an object: the properties of an outline, and finding the outline of a mesh.

An outline is a simple polygon. The first half of this module gives its moments, convex hull, concavities and symmetry.
The second half projects a mesh onto the table, at z = 0, and simplifies the result. Lengths are in metres.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely import affinity

from phys2real.geometry.arrays import Array, Corners, Point
from phys2real.geometry.poses import cross, rotate

SUPPORT_SHARE = 0.8
"""The centre of mass stays within this share of the way from the centroid to the support's edge."""
MAX_HULL_CORNERS = 20
MOST_HOLLOWS = 4
_LEAST_HOLLOW = 1e-4  # m²
ROUNDNESS = 0.93
"""An outline is round if the ratio of its least to its greatest distance from the centroid is at least this."""
MOST_EQUAL_YAWS = 12
"""The highest order of rotational symmetry that is looked for."""
SYMMETRY_TOLERANCE = 0.03
"""A rotated outline matches the original if their Hausdorff distance is at most this share of its radius."""


class Moments(NamedTuple):
    """The first and second moments of a polygon's area."""

    centroid: Array
    """(2,) [m]."""
    covariance: Array
    """(2, 2): the second moments about the centroid, per unit of area [m²]."""


def moments(outline: Sequence[Point]) -> Moments:
    """Compute a polygon's moments, by summing over a fan of triangles."""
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
    """The pose, in the outline's frame, of a frame that is at its centroid and has y along its long axis."""
    (x, y), ((xx, xy), (_, yy)) = moments(outline)
    return x, y, math.atan2(-2 * xy, yy - xx) / 2


def coarse_hull(outline: Sequence[Point]) -> Array:
    """The anticlockwise convex hull (corners, 2), simplified to at most `MAX_HULL_CORNERS` corners."""
    hull = np.array(shapely.orient_polygons(shapely.Polygon(outline).convex_hull).exterior.coords[:-1])
    while len(hull) > MAX_HULL_CORNERS:
        areas_lost = cross(hull - np.roll(hull, 1, axis=0), np.roll(hull, -1, axis=0) - hull)
        hull = np.delete(hull, areas_lost.argmin(), axis=0)
    return hull


def hollow_mouths(outline: Sequence[Point]) -> Array:
    """The midpoints (k, 2) of the openings of the largest concavities. A convex outline gives its centroid."""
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
    """The outline's least width, which is always perpendicular to an edge of its convex hull."""
    hull = np.array(shapely.Polygon(outline).convex_hull.exterior.coords)
    edge_x, edge_y = np.diff(hull, axis=0).T
    directions = np.arctan2(edge_x, -edge_y)
    widths = np.ptp(hull @ np.array([np.cos(directions), np.sin(directions)]), axis=0)
    return Width(float(widths.min()), float(directions[widths.argmin()]))


def is_round(outline: Sequence[Point]) -> bool:
    """Whether the outline is so nearly a disc that a push has almost no lever arm to turn it with."""
    centred = np.asarray(outline) - moments(outline).centroid
    polygon = shapely.Polygon(centred)
    centre = shapely.Point(0, 0)
    farthest = float(np.hypot(*centred.T).max())
    return polygon.contains(centre) and polygon.exterior.distance(centre) >= ROUNDNESS * farthest


def symmetry_order(outline: Sequence[Point]) -> int:
    """The order of the outline's rotational symmetry about its centroid: 2 for a rectangle, and 1 for a T."""
    centred = np.asarray(outline) - moments(outline).centroid
    ring = shapely.LinearRing(centred)
    tolerance = SYMMETRY_TOLERANCE * np.hypot(*centred.T).max()
    for order in range(MOST_EQUAL_YAWS, 1, -1):
        turned = (shapely.LinearRing(rotate(centred, math.tau * step / order)) for step in range(1, order))
        if all(ring.hausdorff_distance(each) <= tolerance for each in turned):
            return order
    return 1


def plausible_coms(spread: Moments, support: shapely.Polygon, deviations: float = 1.0) -> shapely.Polygon:
    """The region in which a body's centre of mass may be: an ellipse around its centroid, cut to its support.

    Along a bar, one standard deviation is 29% of the length each way, which covers a steel head on a wooden handle.

    Args:
        spread: The centroid and the covariance of the body, seen from above.
        support: The convex support polygon. The region stays within `SUPPORT_SHARE` of it.
        deviations: The ellipse's size, in standard deviations.
    """
    centroid = tuple(spread.centroid)
    disc = shapely.Point(0, 0).buffer(deviations, quad_segs=6)
    ellipse = affinity.affine_transform(disc, [*np.linalg.cholesky(spread.covariance).ravel(), *centroid])
    return ellipse.intersection(affinity.scale(support, SUPPORT_SHARE, SUPPORT_SHARE, origin=centroid))


OUTLINE_TOLERANCE = 0.0004
"""How far a simplified outline may stray from the mesh's [m]."""
MAX_OUTLINE_CORNERS = 128
"""The most corners of an outline, as the planar engine's cost grows with their number."""
_SEAM = 0.0005
_STL_HEADER_BYTES = 84
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def read_triangles(path: Path) -> Array | None:
    """The triangles (n, 3, 3) of a binary STL file, or None if it is missing or damaged.

    Loading an object calls this, so it does without trimesh, which takes longer to import than the file takes to read.
    """
    try:
        content = path.read_bytes()
    except OSError:
        return None
    count = int.from_bytes(content[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    if count == 0 or len(content) != _STL_HEADER_BYTES + count * _STL_FACE.itemsize:
        return None
    triangles = np.frombuffer(content, _STL_FACE, offset=_STL_HEADER_BYTES)["corners"]
    return triangles.astype(float) if np.isfinite(triangles).all() else None


def shadow(triangles: Array) -> list[shapely.Polygon]:
    """Project `triangles` (n, 3, 3) onto the table. Returns the separate areas with holes filled, largest first."""
    flat = shapely.polygons(triangles[..., :2])
    thin = shapely.area(flat) < 1e-12
    # An upright wall covers no area, but it may be all that there is between two heights.
    walls = shapely.buffer(shapely.convex_hull(flat[thin]), 1e-6, quad_segs=1)
    pieces = np.concatenate([flat[~thin], walls])
    try:
        covered = shapely.union_all(pieces, grid_size=1e-7)
    except shapely.errors.GEOSException:  # snapping to the grid can turn a sliver over
        covered = shapely.union_all(pieces)
    grown = shapely.get_parts(covered.buffer(_SEAM, join_style="mitre", mitre_limit=3))
    filled = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(grown)))
    areas = shapely.get_parts(filled.buffer(-_SEAM, join_style="mitre", mitre_limit=3).simplify(1e-5))
    return sorted((area for area in areas if not area.is_empty), key=lambda area: -area.area)


def join(areas: list[shapely.Polygon]) -> shapely.Polygon:
    """Join separate areas into one polygon, with thin bridges between them."""
    joined, *rest = areas
    while rest:
        area = rest.pop(int(shapely.distance(joined, rest).argmin()))
        bridge = shapely.shortest_line(joined, area).buffer(2 * _SEAM, quad_segs=1)
        joined = shapely.union_all([joined, area, bridge])
    return shapely.Polygon(joined.exterior)


def corners_of(polygon: shapely.Polygon, most: int, tolerance: float = OUTLINE_TOLERANCE) -> Corners:
    """Simplify a polygon by the Douglas-Peucker algorithm.

    Args:
        polygon: The polygon.
        most: The greatest number of corners.
        tolerance: How far the result may deviate [m]. It is widened if that needs more than `most` corners.
    """
    while True:
        corners = polygon.normalize().simplify(tolerance).exterior.coords[:-1]
        if len(corners) <= most:
            return tuple((round(x, 7) + 0.0, round(y, 7) + 0.0) for x, y in corners)
        tolerance *= 1.2


def footprint_of(triangles: Array, outline: Sequence[tuple[float, float]]) -> Corners:
    """An anticlockwise polygon around both `outline` and all that a closed mesh's `triangles` (n, 3, 3) cover.

    It is the outline itself, unless the mesh sticks out of that by more than a simplified outline may stray.
    """
    known = shapely.Polygon(outline)
    allowed = known.buffer(OUTLINE_TOLERANCE + _SEAM / 2)
    shapely.prepare(allowed)
    # A closed mesh covers the same area as its faces that point up.
    upward = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])[:, 2] > 1e-12
    faces = triangles[upward]
    sticking_out = faces[~shapely.covers(allowed, shapely.polygons(faces[..., :2]))]
    if not len(sticking_out):
        return tuple(outline)
    return enclosing([known, *shadow(sticking_out)])


def enclosing(areas: Sequence[shapely.Polygon]) -> Corners:
    """The anticlockwise corners, at most `MAX_OUTLINE_CORNERS`, of one polygon that closely contains all `areas`."""
    parts = shapely.get_parts(shapely.union_all(areas))
    whole = join(list(shapely.polygons(shapely.get_exterior_ring(parts))))
    margin = OUTLINE_TOLERANCE / 2
    while True:
        grown = shapely.Polygon(whole.buffer(margin, join_style="mitre", mitre_limit=2).exterior)
        corners = shapely.orient_polygons(grown.normalize().simplify(0.9 * margin)).exterior.coords[:-1]
        polygon = shapely.Polygon(np.round(corners, 7) + 0.0)
        if len(corners) <= MAX_OUTLINE_CORNERS and polygon.is_valid and polygon.covers(whole):
            return tuple((x, y) for x, y in polygon.exterior.coords[:-1])
        margin *= 1.3
