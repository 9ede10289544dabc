"""Mesh repair: making one closed solid of a surface that may be open, flipped, doubled or in several parts.

Seams are welded, small floating parts dropped, holes capped and normals turned outwards. If that does not give one
closed body, the surface is remeshed from its signed distance field, on a grid of 1 to 2 mm for a hand tool. A sealed
cavity counts as filled.

A file may hold several bodies, such as an assembly's parts or the objects on a build plate. `separate_bodies` tells
them apart, so that `import` can warn of them or take only one. Bodies within about 1 mm of each other count as one.
"""

import itertools
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from phys2real.core.errors import InputError
from phys2real.core.text import in_centimetres
from phys2real.geometry.raycasting import RayCaster
from phys2real.objects.meshes import marching_cubes, outward_mesh

WORKING_FACES = 40_000
"""Larger meshes are decimated to this; pushing cannot feel the difference."""
SPECK_AREA_SHARE = 0.02
"""The smallest parts, which together have less than this share of the area, are dropped if they float."""
SPECK_DISTANCE = 0.02
"""A part floats if it is farther from the rest than this share of their bounding box's diagonal."""
GRID_CELLS = 600_000
"""Remeshing samples the signed distance at about this many points."""
_RAY_DIRECTIONS = np.array([step for step in itertools.product((-1.0, 0.0, 1.0), repeat=3) if any(step)])
_RAY_DIRECTIONS += (0.013, 0.029, 0.021)  # so that no ray runs along an edge of a CAD model


def principal_axes(mesh: trimesh.Trimesh) -> NDArray[np.float64]:
    """A rotation whose rows are the directions along which the surface spreads, least first."""
    points = trimesh.sample.sample_surface(mesh, 4096, seed=0)[0]
    axes = np.linalg.eigh(np.cov(points.T)).eigenvectors.T
    return axes * np.linalg.det(axes)


def connected_parts(mesh: trimesh.Trimesh) -> NDArray[np.integer]:
    """For each vertex, the number of the connected part that it belongs to, counting from 0."""
    return trimesh.graph.connected_component_labels(mesh.edges, len(mesh.vertices))


def rim_edges(mesh: trimesh.Trimesh) -> NDArray[np.integer]:
    """The edges (n, 2) around the mesh's holes."""
    edges, uses = np.unique(mesh.edges_sorted, axis=0, return_counts=True)
    return edges[uses % 2 == 1]


def welded(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """A copy in which vertices that coincide, to a millionth of its size, are one."""
    mesh = mesh.copy()
    mesh.remove_unreferenced_vertices()
    mesh.merge_vertices(digits_vertex=int(6 - np.log10(mesh.scale)))
    return mesh


def tidy(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """A copy with its seams welded, without empty or repeated faces, and of a workable size. Any unit will do."""
    mesh = welded(mesh)
    if len(mesh.faces) > WORKING_FACES:
        scale = mesh.scale  # the decimator's thresholds are absolute
        mesh = mesh.apply_scale(1 / scale).simplify_quadric_decimation(face_count=WORKING_FACES).apply_scale(scale)
    has_three_corners = (mesh.faces != np.roll(mesh.faces, 1, axis=1)).all(axis=1)
    mesh.update_faces(has_three_corners & mesh.unique_faces())
    mesh.remove_unreferenced_vertices()
    return mesh


def drop_specks(mesh: trimesh.Trimesh) -> int:
    """Remove the small parts that float away from the rest, as scanners leave them, and return how many."""
    vertex_part = connected_parts(mesh)
    face_part = vertex_part[mesh.faces[:, 0]]
    areas = np.bincount(face_part, mesh.area_faces)
    by_area = np.argsort(areas)
    small_parts = by_area[np.cumsum(areas[by_area]) < SPECK_AREA_SHARE * mesh.area]
    in_small_part = np.isin(vertex_part, small_parts)
    if not in_small_part.any():
        return 0

    body = trimesh.Trimesh(mesh.vertices, mesh.faces[~np.isin(face_part, small_parts)], process=False)
    distances = RayCaster(body).distances(mesh.vertices[in_small_part])
    attached_parts = vertex_part[in_small_part][distances < SPECK_DISTANCE * body.scale]
    specks = np.setdiff1d(vertex_part[in_small_part], attached_parts)
    mesh.update_faces(~np.isin(face_part, specks))
    mesh.remove_unreferenced_vertices()
    return len(specks)


def cap_holes(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """Fan each hole's rim to its middle. Afterwards any line crosses the surface an even number of times."""
    rims = rim_edges(mesh)
    if not len(rims):
        return mesh.copy()
    labels = trimesh.graph.connected_component_labels(rims, len(mesh.vertices))
    _, hole = np.unique(labels[rims[:, 0]], return_inverse=True)
    middles = np.zeros((hole.max() + 1, 3))
    np.add.at(middles, hole, mesh.vertices[rims].mean(axis=1) / np.bincount(hole)[hole, None])
    caps = np.column_stack([rims, len(mesh.vertices) + hole])
    return trimesh.Trimesh(np.vstack([mesh.vertices, middles]), np.vstack([mesh.faces, caps]), process=False)


def close(capped: trimesh.Trimesh) -> trimesh.Trimesh:
    """The solid that a surface from `cap_holes` encloses, with outward normals."""
    if capped.is_watertight and capped.body_count == 1:
        solid = capped.copy()
        solid.fix_normals()
        if solid.is_volume and solid.volume > 0.01 * solid.convex_hull.volume:
            return solid
    return _remesh(capped)


def is_inside(scene: RayCaster, points: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Whether each point (n, 3) is inside the scene's surfaces, which may overlap or have small holes."""
    crossings = scene.crossings(points, _RAY_DIRECTIONS[:, None])
    is_mostly_odd = (crossings % 2).mean(axis=0) > 0.5
    is_enclosed = (crossings > 0).all(axis=0)  # where parts overlap the count is even, but there is no way out
    return is_mostly_odd | is_enclosed


def _remesh(capped: trimesh.Trimesh) -> trimesh.Trimesh:
    """Sample a signed distance on a grid and take its zero level, which unites parts and repairs any topology."""
    axes = principal_axes(capped)
    aligned = trimesh.Trimesh(capped.vertices @ axes.T, capped.faces, process=False)
    pitch = max((aligned.extents.prod() / GRID_CELLS) ** (1 / 3), aligned.extents.max() / 400)
    corner = aligned.bounds[0] - 2.3 * pitch
    cells = np.indices(np.ceil(aligned.extents / pitch).astype(int) + 5)
    points = (corner + pitch * np.moveaxis(cells, 0, -1)).astype(np.float32)

    scene = RayCaster(aligned)
    distance = scene.distances(points) / pitch
    at_surface = distance <= 0.51  # no step between neighbours crosses the surface without one of these
    inside = ndimage.binary_fill_holes(at_surface)
    inside[at_surface] = is_inside(scene, points[at_surface])
    field = np.where(inside, -distance, distance)
    # A wall thinner than a cell would be lost. In a shell all walls grow alike, so that the centroid stays put.
    is_shell = inside.sum() < at_surface.sum() / 2
    near_interior = ndimage.binary_dilation(inside, np.ones((3, 3, 3)))
    field[is_shell | ~near_interior] -= 0.6

    vertices, faces = marching_cubes(field)
    return outward_mesh((corner + pitch * vertices) @ axes, faces)


_SAMPLES = 100_000
_LISTED_BODIES = 6


def touching_groups(mesh: trimesh.Trimesh, face_part: NDArray[np.integer]) -> NDArray[np.integer]:
    """For each part of a mesh, the number of its group. Parts whose surfaces cross or nearly touch share a group.

    `face_part` gives each face's part, counting from 0. The gap that is bridged is 1.5 times the spacing of the points
    that are sampled on the surface: 0.8 mm for a block of 12 x 6 x 3 cm.
    """
    points, faces = trimesh.sample.sample_surface(mesh, _SAMPLES, seed=0)[:2]
    first_faces = np.unique(face_part, return_index=True)[1]  # so that the smallest part has a point too
    points = np.vstack([points, mesh.vertices[mesh.faces[first_faces, 0]]])
    point_part = face_part[np.concatenate([faces, first_faces])]
    pairs = point_part[KDTree(points).query_pairs(1.5 * np.sqrt(mesh.area / _SAMPLES), output_type="ndarray")]
    return trimesh.graph.connected_component_labels(pairs[pairs[:, 0] != pairs[:, 1]], len(first_faces))


def separate_bodies(mesh: trimesh.Trimesh) -> list[trimesh.Trimesh]:
    """The pieces of a welded mesh that neither touch nor enclose each other, in order of falling surface area.

    A crumb counts as part of the body that is nearest to it.
    """
    face_part = connected_parts(mesh)[mesh.faces[:, 0]]
    if not face_part.any():
        return [mesh]
    face_group = touching_groups(mesh, face_part)[face_part]
    bodies: list[trimesh.Trimesh] = []
    pieces = [_with_faces(mesh, face_group == group) for group in np.unique(face_group)]
    for piece in sorted(pieces, key=lambda piece: -piece.scale):
        around = next((index for index, body in enumerate(bodies) if _encloses(body, piece)), None)
        if around is None and bodies and piece.area < SPECK_AREA_SHARE * bodies[0].area:
            around = _nearest_body(bodies, piece.vertices[:1])[0]
        if around is None:
            bodies.append(piece)
        else:
            bodies[around] += piece
    return sorted(bodies, key=lambda body: -round(body.area / mesh.area, 6))


def _nearest_body(bodies: list[trimesh.Trimesh], points: NDArray[np.floating]) -> NDArray[np.integer]:
    """For each point (n, 3), the index of the body whose surface is nearest."""
    return RayCaster(*bodies).closest_meshes(points)


def _encloses(body: trimesh.Trimesh, piece: trimesh.Trimesh) -> bool:
    """Whether a piece that does not touch the body is inside it, as the wall of a sealed cavity is."""
    if not trimesh.bounds.contains(body.bounds, piece.bounds).all():
        return False
    return bool(is_inside(RayCaster(body), np.array(piece.vertices[:1], np.float32))[0])


def _with_faces(mesh: trimesh.Trimesh, is_kept: NDArray[np.bool_]) -> trimesh.Trimesh:
    part = trimesh.Trimesh(mesh.vertices, mesh.faces[is_kept], process=False)
    part.remove_unreferenced_vertices()
    return part


def _listed(bodies: list[trimesh.Trimesh]) -> str:
    sizes = [
        f"{number}: {in_centimetres(body.extents)}" for number, body in enumerate(bodies[:_LISTED_BODIES], start=1)
    ]
    return "; ".join(sizes) + "; and smaller ones" * (len(bodies) > _LISTED_BODIES)


def chosen_body(original: trimesh.Trimesh, bodies: list[trimesh.Trimesh], number: int, path: Path) -> trimesh.Trimesh:
    """Extract the body that `--body` names, with all the detail that it has in the file.

    Args:
        original: The mesh as it was read, scaled to metres.
        bodies: Its `separate_bodies`, which may be decimated [m].
        number: The body's place among those, counting from 1.
        path: The file, to name in a message.
    """
    if not 1 <= number <= len(bodies):
        raise InputError(f"{path} has no body {number}. Give --body the number of one of these: {_listed(bodies)}.")
    body = tidy(_with_faces(original, _nearest_body(bodies, original.triangles_center) == number - 1))
    drop_specks(body)
    return body


def joining_warning(bodies: list[trimesh.Trimesh], stated_parts: int) -> str | None:
    """What the user should know if several bodies become one object.

    Args:
        bodies: The `separate_bodies` of the mesh [m].
        stated_parts: How many solid parts the file lists. Welding hides those that share corners.
    """
    if len(bodies) > 1:
        return (
            f"The mesh is in {len(bodies)} parts, separate bodies that do not touch ({_listed(bodies)}). They are "
            "joined, and move as one. To import one alone, give --body and its number."
        )
    if (count := max(stated_parts, _closed_shells(bodies[0]))) > 1:
        return f"The file holds {count} bodies that touch or overlap. They are joined into one of uniform density."
    return None


def _closed_shells(mesh: trimesh.Trimesh) -> int:
    """How many closed surfaces of some size a welded mesh has, apart from cavities, which face the other way."""
    vertex_part = connected_parts(mesh)
    face_part = vertex_part[mesh.faces[:, 0]]
    volumes = np.bincount(face_part, np.linalg.det(mesh.triangles))
    volumes[vertex_part[rim_edges(mesh)[:, 0]]] = 0
    return int(np.sum(volumes * np.sign(volumes.sum()) > 0.01 * np.abs(volumes).sum()))
