"""The outline of an object as a pusher with a foot meets it.

An object's stored outline is its projection over the standard rod's whole height. A foot meets only the object's base.
It slides under an overhang, such as a bowl's flare or a mug's handle, until its thin shank meets that higher up.

The planar engine, the policies and the filter know only a disc and an outline. So `as_met_by` finds the outline against
which a disc of the foot's radius stops where the real pusher stops:

1. Cut the mesh at many heights, and grow each cross-section by the pusher's radius at that height. Their union is the
   area that the pusher's axis cannot enter: the obstacle in configuration space.
2. Shrink that area by the disc's radius.
3. Shrinking loses any overhang that is narrower than the disc, such as a handle. Put each one back as a thin blade,
   whose end stops the disc where the overhang's end stops the shank. Beside a blade, the real pusher touches later.

Lengths are in metres, in the object's frame.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.objects.leaning import cross_sections
from phys2real.objects.model import MESH_FILE, PushObject, read_surface
from phys2real.objects.outline import MAX_OUTLINE_CORNERS, corners_of, join
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher, PusherShape

SAME_WITHIN = 0.0015
"""The stored outline is kept if the one that the pusher meets is nowhere farther from it than this [m]."""
LEAST_BLADE = 0.006
"""An overhang gets a blade if it stops the pusher this much earlier than the rest of the outline would [m]."""
MOST_BLADES = 8
_BLADE_WIDTH = 0.003
_LEVELS_APART = 0.002
_SIMPLIFIED = 0.0001
_NEWLY_SEEN = 0.005
"""What a camera adds to an outline within this distance of a known overhang is taken to overhang too [m]."""


def as_met_by(obj: PushObject, folder: Path | None, pusher: Pusher, clearance: float = TIP_CLEARANCE) -> PushObject:
    """The object with the outline that this pusher meets. Its `stored_outline` stays what it was.

    It is returned unchanged if the pusher cannot slide under anything, if there is no mesh to show an overhang, or if
    its outline has been replaced already.

    Args:
        obj: The object.
        folder: The object's folder, which holds its mesh; or None, for a prism of its outline.
        pusher: The pusher.
        clearance: Height of the pusher's tip above the table [m].
    """
    if not pusher.shape.has_foot or obj.whole_outline or folder is None or not (folder / MESH_FILE).is_file():
        return obj
    return _as_met_by(obj, folder.resolve(), (folder / MESH_FILE).stat().st_mtime_ns, pusher.shape, clearance)


@lru_cache(maxsize=64)
def _as_met_by(obj: PushObject, folder: Path, mesh_version: int, shape: PusherShape, clearance: float) -> PushObject:
    triangles = read_surface(obj, folder)
    if triangles is None:
        return obj
    radius = shape.parts[0].reach(0.0)
    blocked = _blocked_area(triangles, shape, clearance)
    # The disc cannot enter an inner corner, so shrinking fills it in. The footprint cuts it out again.
    met = _in_one_piece(blocked.buffer(_SIMPLIFIED - radius).intersection(shapely.Polygon(obj.footprint)))
    if met is None:
        return obj
    met = _with_blades(met, blocked, radius)
    if shapely.hausdorff_distance(met.exterior, shapely.LinearRing(obj.outline), densify=0.25) <= SAME_WITHIN:
        return obj
    return _with_outline(obj, met)


def with_known_overhangs(obj: PushObject, earlier: PushObject) -> PushObject:
    """A newer description of an object, whose outline leaves out what the pusher slid under in the `earlier` one."""
    if earlier.outline != earlier.stored_outline:
        known = shapely.Polygon(earlier.outline)
        overhangs = shapely.Polygon(earlier.stored_outline).difference(known.buffer(SAME_WITHIN)).buffer(_NEWLY_SEEN)
        if met := _in_one_piece(shapely.Polygon(obj.outline).difference(overhangs.difference(known))):
            return _with_outline(obj, met)
    return obj.model_copy(update={"whole_outline": obj.outline})


def _with_outline(obj: PushObject, met: shapely.Polygon) -> PushObject:
    return PushObject(**dict(obj) | {"outline": corners_of(met, MAX_OUTLINE_CORNERS), "whole_outline": obj.outline})


def _blocked_area(triangles: Array, shape: PusherShape, clearance: float) -> shapely.Geometry:
    """Where the axis of the upright pusher cannot be, because some part of it would be inside the surface (n, 3, 3)."""
    height = float(triangles[..., 2].max()) - 1e-5
    blocked = shapely.Polygon()
    for part in shape.working_parts:
        bottom, top = clearance + part.bottom, min(clearance + part.top, height)
        if top < bottom:
            break
        levels = np.linspace(bottom, top, int((top - bottom) / _LEVELS_APART) + 2)
        segments, segment_levels = cross_sections(triangles, levels)
        # The pusher is stopped by nothing that lies deep inside the area of its lower parts.
        hidden = blocked.buffer(-part.reach(top - clearance))
        shapely.prepare(hidden)
        is_exposed = ~shapely.covers(hidden, shapely.linestrings(segments))
        areas = [blocked]
        for level in np.unique(segment_levels[is_exposed]):
            lines = shapely.line_merge(shapely.multilinestrings(segments[is_exposed & (segment_levels == level)]))
            areas.append(lines.simplify(_SIMPLIFIED).buffer(part.reach(float(levels[level]) - clearance)))
        pieces = shapely.get_parts(shapely.union_all(areas))
        blocked = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(pieces[~shapely.is_empty(pieces)])))
    return blocked


def _in_one_piece(area: shapely.Geometry) -> shapely.Polygon | None:
    """The area's separate pieces, such as an object's legs, joined into one polygon; or None if it is empty."""
    pieces = sorted((piece for piece in shapely.get_parts(area) if piece.area > 1e-6), key=lambda piece: -piece.area)
    return join(pieces) if pieces else None


def _with_blades(met: shapely.Polygon, blocked: shapely.Geometry, radius: float) -> shapely.Polygon:
    """The outline, with a blade towards each place where a disc of this radius could get well inside `blocked`."""
    edge = shapely.points(shapely.get_coordinates(blocked.simplify(_SIMPLIFIED)))
    for _ in range(MOST_BLADES):
        distances = shapely.distance(met, edge)
        excess = distances.max() - radius
        if excess < LEAST_BLADE:
            break
        way = shapely.shortest_line(met, edge[distances.argmax()])
        blade = shapely.LineString(way.interpolate([0.0, excess - _BLADE_WIDTH / 2]))
        met = shapely.Polygon(met.union(blade.buffer(_BLADE_WIDTH / 2, cap_style="square")).exterior)
    return met
