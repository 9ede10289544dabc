"""Where the centre of mass (CoM) of an upright, open vessel may be, such as that of a mug, a tumbler or a jug.

A solid's CoM may be a standard deviation of its volume from its centroid, since one end may be steel and the other
wood. All of a vessel's volume is in its wall, so that rule would put its CoM almost at the wall. But the wall is of one
material, and has no inside in which weight could hide. Only the vessel's contents move its CoM.

Lengths are in metres, and the table is at z = 0.
"""

import shapely
from shapely import affinity

from phys2real.geometry.arrays import Array
from phys2real.objects.leaning import cross_sections
from phys2real.objects.outline import SUPPORT_SHARE, narrowest

LOAD_SHARE = 0.1
"""Something that lies against the wall, such as a spoon, has at most this share of the whole weight."""
LEAST_CAVITY = 0.5
"""A vessel's cavity takes up at least this share of the area inside its outer wall."""
LEAST_DEPTH = 0.75
"""A vessel is at least this high, in widths of its cavity. A pan is not one: its long handle may be of anything."""


def open_cavity(triangles: Array, centroid: Array) -> shapely.Polygon | None:
    """The cross-section of a vessel's cavity at the height of its centroid (3,), or None if the solid is no vessel.

    `triangles` (n, 3, 3) are the solid's closed surface. The cavity must surround the centroid, and be open above.
    """
    segments, _ = cross_sections(triangles, centroid[2:])
    areas = shapely.get_parts(shapely.polygonize(shapely.linestrings(segments.round(9))))
    around = [shapely.Polygon(area.exterior) for area in areas]
    around = sorted((area for area in around if shapely.contains_xy(area, *centroid[:2])), key=lambda area: area.area)
    if len(around) != 2:
        return None
    cavity, outer_wall = around
    above = triangles[triangles[..., 2].min(axis=1) > centroid[2]]
    is_open = not shapely.intersects(shapely.polygons(above[..., :2]), cavity.centroid).any()
    is_deep = triangles[..., 2].max() >= LEAST_DEPTH * narrowest(cavity.exterior.coords).metres
    return cavity if is_open and is_deep and cavity.area >= LEAST_CAVITY * outer_wall.area else None


def vessel_coms(centroid: Array, cavity: shapely.Polygon, support: shapely.Polygon, scale: float) -> shapely.Polygon:
    """The convex region of a vessel's CoM: empty, filled to any level, or with a load anywhere in its cavity.

    Args:
        centroid: (2,): the CoM of the empty vessel.
        cavity: The cross-section of its cavity.
        support: The convex support polygon. The region stays within `SUPPORT_SHARE` of it.
        scale: A factor on the region's size.
    """
    origin = tuple(centroid)
    loaded = affinity.scale(cavity, LOAD_SHARE, LOAD_SHARE, origin=origin)
    region = affinity.scale(loaded.union(cavity.centroid).convex_hull, scale, scale, origin=origin)
    return region.intersection(affinity.scale(support, SUPPORT_SHARE, SUPPORT_SHARE, origin=origin))
