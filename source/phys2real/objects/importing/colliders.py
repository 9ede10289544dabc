"""Convex decomposition of a resting mesh into colliders, and the other geometry that `import` derives from the solid.

A rod feels only how an object is concave from above. So the outline is cut into nearly convex pieces, and each collider
is the convex hull of the mesh over one piece. A hull that would fill in the space under an overhang, where a pusher's
foot can go, is made in layers. The table is at z = 0, and lengths are in metres.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import shapely
import trimesh
from scipy.spatial import ConvexHull

from phys2real.geometry.arrays import Array
from phys2real.objects.model import PushObject
from phys2real.objects.outline import Moments, corners_of, narrowest, plausible_coms, volume_covariance
from phys2real.objects.prism import convex_pieces, extrude, split_into_cells
from phys2real.objects.pusher import FOOT_THICKNESS, TIP_CLEARANCE, Pusher
from phys2real.objects.resting import CONTACT_HEIGHT
from phys2real.objects.usd import PHYSX_CELL_SIZE
from phys2real.objects.vessels import open_cavity, vessel_coms


def clip(triangles: Array, normal: Array | tuple[float, ...], origin: Array | tuple[float, ...]) -> Array:
    """Cut triangles with a plane, and return the parts (m, 3, 3) on one side of it.

    Args:
        triangles: (n, 3, 3).
        normal: The plane's normal, which points to the side that is kept.
        origin: A point on the plane.
    """
    vertices, faces, _ = trimesh.intersections.slice_faces_plane(
        triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3), np.array(normal), np.array(origin)
    )
    return vertices[faces] if len(faces) else np.empty((0, 3, 3))


def beside_the_rod(triangles: Array) -> Array:
    """The parts of `triangles` (n, 3, 3), on a table at z = 0, that are between the pusher's tip and the flange."""
    above_tip = clip(triangles, (0.0, 0.0, 1.0), (0.0, 0.0, TIP_CLEARANCE))
    return clip(above_tip, (0.0, 0.0, -1.0), (0.0, 0.0, TIP_CLEARANCE + Pusher().length))


def com_region(solid: trimesh.Trimesh, support: shapely.Polygon, deviations: float) -> shapely.Polygon:
    """The region from which training draws a solid's centre of mass. See `vessel_coms` and `plausible_coms`.

    Args:
        solid: The closed mesh, in the object's frame.
        support: Its convex support polygon.
        deviations: The region's size, in standard deviations of the solid's volume.
    """
    if cavity := open_cavity(solid.triangles, solid.center_mass):
        return vessel_coms(solid.center_mass[:2], cavity, support, deviations)
    covariance = volume_covariance(solid.moment_inertia / solid.mass)
    return plausible_coms(Moments(solid.center_mass[:2], covariance[:2, :2]), support, deviations)


TOLERANCE = 0.0015
"""How far a piece may bulge past the outline, unless that takes more than `MAX_PIECES` [m]."""
MAX_PIECES = 24
LAYER_CUTS = tuple(TIP_CLEARANCE + FOOT_THICKNESS + offset for offset in (TIP_CLEARANCE + 0.001, 0.001, -0.002))
"""The heights at which a hull may be cut into layers [m]: just above a foot that is raised for a camera, just above one
at the usual height, and just below that one's upper edge."""
MAX_VERTICES = 48
"""The most vertices of one collider. Newton and PhysX simplify a hull of more than 64 in their own ways."""


def make_colliders(
    obj: PushObject, triangles: Array, contact_height: float = CONTACT_HEIGHT
) -> tuple[list[trimesh.Trimesh], list[trimesh.Trimesh]]:
    """Decompose an object into convex colliders.

    Args:
        obj: The object, which gives the outline and the support.
        triangles: (n, 3, 3): its surface, in the object's frame.
        contact_height: What is below this height is made flat, so that a scan does not rock on its noise [m].

    Returns:
        A few hulls for Newton and MuJoCo, and small ones for PhysX.
    """
    outline = shapely.Polygon(obj.outline)
    support = shapely.Polygon(obj.support)
    tolerance = TOLERANCE
    while len(pieces := convex_pieces(outline.simplify(tolerance / 2), tolerance)) > MAX_PIECES:
        tolerance *= 1.5
    cells = [cell for piece in pieces for cell in split_into_cells(piece, PHYSX_CELL_SIZE)]

    triangles = triangles.copy()
    heights = triangles[..., 2]
    heights[heights <= contact_height] = 0.0  # or it would rock on the scan's noise
    # Whether an upright object topples depends on the slope of its wall at the foot's upper edge.
    is_upright = obj.height > narrowest(obj.support).metres and obj.height > 3 * LAYER_CUTS[0]
    piece_hulls = _hulls_over(pieces, triangles, tolerance, LAYER_CUTS if is_upright else LAYER_CUTS[:1])
    cell_hulls = _hulls_over(cells, triangles, tolerance, LAYER_CUTS[:1])
    if not outline.convex_hull.buffer(2 * tolerance).contains(support):  # it stands on a flange below the pusher
        foot = shapely.Polygon(corners_of(support, MAX_VERTICES // 2))
        piece_hulls.append(extrude(foot, CONTACT_HEIGHT))
        cell_hulls += [extrude(cell, CONTACT_HEIGHT) for cell in split_into_cells(foot, PHYSX_CELL_SIZE)]
    return piece_hulls, cell_hulls


def _hulls_over(
    areas: list[shapely.Polygon], triangles: Array, tolerance: float, cuts: Sequence[float]
) -> list[trimesh.Trimesh]:
    hulls = []
    for area in areas:
        part = _part_over(area, triangles, tolerance)
        is_low = part[..., 2].max(initial=0.0) < 2 * cuts[0]  # so low a hull has little space under it to fill in
        hulls += _in_layers(part, () if is_low else cuts)
    return hulls


def _in_layers(triangles: Array, cuts: Sequence[float]) -> list[trimesh.Trimesh]:
    """The hull of a part of the surface; or those of its layers, if a foot would meet one hull in the wrong place.

    `cuts` are the heights at which layers may part, from the highest down [m].
    """
    if (whole := _hull_of(triangles)) is None:
        return []
    if not cuts:
        return [whole]
    cut = (0.0, 0.0, cuts[0])
    lower = clip(triangles, (0.0, 0.0, -1.0), cut)
    filled = clip(whole.triangles, (0.0, 0.0, -1.0), cut)
    real, convex = (shapely.multipoints(each[..., :2].reshape(-1, 2)).convex_hull for each in (lower, filled))
    fills_in = not real.buffer(2 * TOLERANCE).covers(convex)
    cuts_off_heel = len(cuts) > 1 and not convex.buffer(0.7 * TOLERANCE).covers(real)  # for want of corners
    if not (fills_in or cuts_off_heel):
        return [whole]
    return _in_layers(lower, cuts[1:]) + _in_layers(clip(triangles, (0.0, 0.0, 1.0), cut), ())


def _part_over(area: shapely.Polygon, triangles: Array, tolerance: float) -> Array:
    # The pieces follow a simplified outline, so the mesh reaches a little beyond them.
    margin = tolerance / 2 + 0.0004
    border = shapely.orient_polygons(area.buffer(margin, join_style="mitre", mitre_limit=1.5))
    lower, upper = np.reshape(border.bounds, (2, 2))
    from_above = triangles[..., :2]
    is_near = ((from_above.max(axis=1) >= lower) & (from_above.min(axis=1) <= upper)).all(axis=1)
    triangles = triangles[is_near]
    for (x, y), (next_x, next_y) in itertools.pairwise(border.exterior.coords):
        triangles = clip(triangles, trimesh.unitize((y - next_y, next_x - x, 0.0)), (x, y, 0.0))
    return triangles


def _hull_of(triangles: Array) -> trimesh.Trimesh | None:
    points = np.unique(triangles.reshape(-1, 3).round(6), axis=0)
    if len(points) < 3:
        return None
    thickness = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)[-1] / len(points) ** 0.5
    if thickness < 1e-4:  # a sheet has no hull until it is thickened
        offsets = 0.0005 * np.vstack([np.zeros(3), np.eye(3)])
        points = (points[:, None] + offsets).reshape(-1, 3)
    return trimesh.convex.convex_hull(_few_corners(points))


def _few_corners(points: Array) -> Array:
    """The points that matter most to the hull: its underside, then one by one whichever sticks out farthest."""
    points = points[ConvexHull(points).vertices]
    axes = np.linalg.svd(points - points.mean(axis=0), full_matrices=False).Vh
    along_axes = points @ axes.T
    chosen = points[np.concatenate([along_axes.argmin(axis=0), along_axes.argmax(axis=0)])]
    underside = shapely.multipoints(points[points[:, 2] == 0, :2]).convex_hull
    if isinstance(underside, shapely.Polygon):
        chosen = np.vstack([chosen, [(x, y, 0.0) for x, y in corners_of(underside, 12, 0.0002)]])
    while len(chosen) < MAX_VERTICES:
        planes = ConvexHull(chosen, qhull_options="QJ").equations
        outside = (points @ planes[:, :3].T + planes[:, 3]).max(axis=1)
        if outside.max() < 0.0002:
            break
        chosen = np.vstack([chosen, points[outside.argmax()]])
    return chosen
