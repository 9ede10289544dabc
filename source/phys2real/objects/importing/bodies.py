"""Telling apart the bodies in one mesh file: an assembly's parts, or the objects on a build plate."""

from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import NDArray
from scipy.spatial import KDTree

from phys2real.core.errors import InputError
from phys2real.objects.importing import repair
from phys2real.objects.importing.units import in_centimetres
from phys2real.objects.meshes import raycasting_scene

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
    face_part = repair.connected_parts(mesh)[mesh.faces[:, 0]]
    if not face_part.any():
        return [mesh]
    face_group = touching_groups(mesh, face_part)[face_part]
    bodies: list[trimesh.Trimesh] = []
    pieces = [_with_faces(mesh, face_group == group) for group in np.unique(face_group)]
    for piece in sorted(pieces, key=lambda piece: -piece.scale):
        around = next((index for index, body in enumerate(bodies) if _encloses(body, piece)), None)
        if around is None and bodies and piece.area < repair.SPECK_AREA_SHARE * bodies[0].area:
            around = _nearest_body(bodies, piece.vertices[:1])[0]
        if around is None:
            bodies.append(piece)
        else:
            bodies[around] += piece
    return sorted(bodies, key=lambda body: -round(body.area / mesh.area, 6))


def _nearest_body(bodies: list[trimesh.Trimesh], points: NDArray[np.floating]) -> NDArray[np.integer]:
    """For each point (n, 3), the index of the body whose surface is nearest."""
    return raycasting_scene(*bodies).compute_closest_points(np.array(points, np.float32))["geometry_ids"].numpy()


def _encloses(body: trimesh.Trimesh, piece: trimesh.Trimesh) -> bool:
    """Whether a piece that does not touch the body is inside it, as the wall of a sealed cavity is."""
    if not trimesh.bounds.contains(body.bounds, piece.bounds).all():
        return False
    return bool(repair.is_inside(raycasting_scene(body), np.array(piece.vertices[:1], np.float32))[0])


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
    """One of the `separate_bodies` [m], counting from 1, with all the detail that it has in the `original` mesh [m]."""
    if not 1 <= number <= len(bodies):
        raise InputError(f"{path} has no body {number}. Give --body the number of one of these: {_listed(bodies)}.")
    body = repair.tidy(_with_faces(original, _nearest_body(bodies, original.triangles_center) == number - 1))
    repair.drop_specks(body)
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
    vertex_part = repair.connected_parts(mesh)
    face_part = vertex_part[mesh.faces[:, 0]]
    volumes = np.bincount(face_part, np.linalg.det(mesh.triangles))
    volumes[vertex_part[repair.rim_edges(mesh)[:, 0]]] = 0
    return int(np.sum(volumes * np.sign(volumes.sum()) > 0.01 * np.abs(volumes).sum()))
