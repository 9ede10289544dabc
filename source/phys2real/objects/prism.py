"""Objects made by extruding an outline: their mesh, mass properties and convex pieces."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import shapely
import trimesh

from phys2real.geometry.arrays import Point
from phys2real.objects.model import PushObject, StoredScenario, rounded
from phys2real.objects.usd import PHYSX_CELL_SIZE


def _triangles(polygon: shapely.Polygon) -> list[shapely.Polygon]:
    return list(shapely.orient_polygons(shapely.constrained_delaunay_triangles(polygon)).geoms)


def extrude(polygon: shapely.Polygon, height: float) -> trimesh.Trimesh:
    """The closed prism that stands on `polygon`."""
    corners = np.concatenate([triangle.exterior.coords[:3] for triangle in _triangles(polygon)])
    vertices, faces = np.unique(corners, axis=0, return_inverse=True)
    return trimesh.creation.extrude_triangulation(vertices, faces.reshape(-1, 3), height)


def convex_pieces(polygon: shapely.Polygon, tolerance: float = 0.0) -> list[shapely.Polygon]:
    """Few convex polygons that cover `polygon` and reach at most `tolerance` [m] beyond it.

    They start as triangles, and are merged along their longest shared edges first.
    """
    allowed = polygon.buffer(tolerance + 1e-9)
    shapely.prepare(allowed)
    triangles = _triangles(polygon)
    touching = shapely.STRtree(triangles).query(triangles, "intersects").T
    shared_edges = [(triangles[i].intersection(triangles[j]).length, i, j) for i, j in touching if i < j]

    pieces = dict(enumerate(triangles))
    piece_of = np.arange(len(triangles))
    for length, i, j in sorted(shared_edges, reverse=True):
        kept = piece_of[i]
        absorbed = piece_of[j]
        if length == 0 or kept == absorbed:
            continue
        merged = pieces[kept].union(pieces[absorbed]).convex_hull
        if allowed.contains(merged):
            pieces[kept] = merged.simplify(1e-9)
            piece_of[piece_of == absorbed] = kept
            del pieces[absorbed]
    return list(pieces.values())


def split_into_cells(piece: shapely.Polygon, size: float) -> list[shapely.Polygon]:
    """Cut a convex piece along an even grid whose cells are at most `size` wide."""
    left, bottom, right, top = piece.bounds
    xs = np.linspace(left, right, math.ceil((right - left) / size - 1e-6) + 1)
    ys = np.linspace(bottom, top, math.ceil((top - bottom) / size - 1e-6) + 1)
    cells = (
        piece.intersection(shapely.box(x0, y0, x1, y1))
        for x0, x1 in itertools.pairwise(xs)
        for y0, y1 in itertools.pairwise(ys)
    )
    return [cell for cell in cells if cell.area > 1e-8]


def prism_pieces(obj: PushObject) -> list[trimesh.Trimesh]:
    """The few convex colliders of an object that is its outline extruded."""
    return [extrude(piece, obj.height) for piece in convex_pieces(shapely.Polygon(obj.outline))]


def prism_cells(obj: PushObject) -> list[trimesh.Trimesh]:
    """The colliders of `prism_pieces`, cut small enough for PhysX."""
    pieces = convex_pieces(shapely.Polygon(obj.outline))
    return [extrude(cell, obj.height) for piece in pieces for cell in split_into_cells(piece, PHYSX_CELL_SIZE)]


def prism_object(
    name: str,
    outline: Sequence[Point],
    height: float,
    mass: float,
    com_bounds: tuple[Point, Point],
    scenarios: Sequence[StoredScenario] = (),
) -> PushObject:
    """Describe a prism at uniform density, such as a built-in object.

    Args:
        name: The object's name.
        outline: The corners of a simple polygon [m].
        height: The prism's height [m].
        mass: Its mass [kg].
        com_bounds: The lower and the upper corner of the box from which training draws the centre of mass [m].
        scenarios: The known centres of mass to evaluate it with.
    """
    mesh = extrude(shapely.Polygon(outline), height)
    (left, bottom), (right, top) = com_bounds
    return PushObject(
        name=name,
        mass=mass,
        height=height,
        outline=tuple(outline),
        support=tuple(outline),
        centroid=rounded(mesh.center_mass, 9),
        unit_inertia=rounded(mesh.moment_inertia / mesh.mass, 12),
        com_region=((left, bottom), (right, bottom), (right, top), (left, top)),
        scenarios=tuple(scenarios),
    )
