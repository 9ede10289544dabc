"""A resting mesh as seen from above: the outline that the rod meets, and where the centre of mass may be."""

import numpy as np
import shapely
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.objects.model import Point
from phys2real.objects.outline import Moments, plausible_coms
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher

OUTLINE_TOLERANCE = 0.0004
"""How far a simplified outline may stray from the mesh's [m]."""
MAX_OUTLINE_CORNERS = 128
"""The most corners of an outline, as the planar engine's cost grows with their number."""
_SEAM = 0.0005


def clip(triangles: Array, normal: Array | tuple[float, ...], origin: Array | tuple[float, ...]) -> Array:
    """The parts of `triangles` (n, 3, 3) on the side of a plane that its normal points to."""
    vertices, faces, _ = trimesh.intersections.slice_faces_plane(
        triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3), np.array(normal), np.array(origin)
    )
    return vertices[faces] if len(faces) else np.empty((0, 3, 3))


def beside_the_rod(triangles: Array) -> Array:
    """The parts of `triangles` (n, 3, 3), on a table at z = 0, that are between the rod's tip and the flange."""
    above_tip = clip(triangles, (0.0, 0.0, 1.0), (0.0, 0.0, TIP_CLEARANCE))
    return clip(above_tip, (0.0, 0.0, -1.0), (0.0, 0.0, TIP_CLEARANCE + Pusher().length))


def shadow(triangles: Array) -> list[shapely.Polygon]:
    """The separate areas that `triangles` (n, 3, 3) cover from above, with their holes filled, largest first."""
    flat = shapely.polygons(triangles[..., :2])
    thin = shapely.area(flat) < 1e-12
    # An upright wall covers no area, but it may be all that there is between two heights.
    walls = shapely.buffer(shapely.convex_hull(flat[thin]), 1e-6, quad_segs=1)
    covered = shapely.union_all(np.concatenate([flat[~thin], walls]), grid_size=1e-7)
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


def corners_of(polygon: shapely.Polygon, most: int, tolerance: float = OUTLINE_TOLERANCE) -> tuple[Point, ...]:
    """At most `most` corners that follow `polygon`, to `tolerance` if so few can."""
    while True:
        corners = polygon.normalize().simplify(tolerance).exterior.coords[:-1]
        if len(corners) <= most:
            return tuple((round(x, 7) + 0.0, round(y, 7) + 0.0) for x, y in corners)
        tolerance *= 1.2


def com_region(solid: trimesh.Trimesh, support: shapely.Polygon, deviations: float) -> shapely.Polygon:
    """The `plausible_coms` of the solid's volume."""
    inertia = solid.moment_inertia / solid.mass
    covariance = np.trace(inertia) / 2 * np.eye(3) - inertia
    return plausible_coms(Moments(solid.center_mass[:2], covariance[:2, :2]), support, deviations)
