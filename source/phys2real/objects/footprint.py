"""What a mesh covers when it is seen from above. Lengths are in metres, and the table is at z = 0."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely

from phys2real.geometry.arrays import Array

OUTLINE_TOLERANCE = 0.0004
"""How far a simplified outline may stray from the mesh's [m]."""
MAX_OUTLINE_CORNERS = 128
"""The most corners of an outline, as the planar engine's cost grows with their number."""
_SEAM = 0.0005
_STL_HEADER_BYTES = 84
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])

type Corners = tuple[tuple[float, float], ...]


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
    """The separate areas that `triangles` (n, 3, 3) cover from above, with their holes filled, largest first."""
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
    """One polygon, with a thin bridge to each separate area."""
    joined, *rest = areas
    while rest:
        area = rest.pop(int(shapely.distance(joined, rest).argmin()))
        bridge = shapely.shortest_line(joined, area).buffer(2 * _SEAM, quad_segs=1)
        joined = shapely.union_all([joined, area, bridge])
    return shapely.Polygon(joined.exterior)


def corners_of(polygon: shapely.Polygon, most: int, tolerance: float = OUTLINE_TOLERANCE) -> Corners:
    """At most `most` corners that follow `polygon`, to `tolerance` if so few can."""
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
