"""Operations on triangle meshes that importing and scanning share: extracting a surface, and colouring it.

Colours are stored at the vertices. Only the viewer and the videos use them.
"""

from pathlib import Path
from typing import TypeGuard

import numpy as np
import open3d
import trimesh
from scipy.spatial import KDTree

from phys2real.core.processes import STDERR, dropped
from phys2real.geometry.arrays import Array

_MIN_LEVEL = 0.02
"""Distances nearer to zero than this many cells are moved off it, as a zero would give faces without area."""


def marching_cubes(distance: Array) -> tuple[Array, np.ndarray]:
    """The vertices (n, 3) and faces (m, 3) of the zero level of a signed distance (x, y, z). Lengths are in cells."""
    distance = np.where(np.abs(distance) < _MIN_LEVEL, _MIN_LEVEL, distance)
    volume = open3d.core.Tensor(np.ascontiguousarray(distance.T, np.float32))
    surface = open3d.t.geometry.TriangleMesh.create_isosurfaces(volume)
    return surface.vertex.positions.numpy().astype(float), surface.triangle.indices.numpy()


def outward_mesh(vertices: Array, faces: np.ndarray) -> trimesh.Trimesh:
    """Make a mesh with outward normals from a closed surface whose faces are wound consistently."""
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    if mesh.volume < 0:
        mesh.invert()
    return mesh


COLOURED_SUFFIXES = (".obj", ".ply", ".gltf", ".glb")
MAX_BYTES = 50 * 10**6
"""The colours of a larger file are not read."""
_FACES = 20_000
_NO_COLOURS = ((255, 255, 255), (102, 102, 102))
"""A material has one of these when its texture could not be read."""


def coloured_copy(solid: trimesh.Trimesh, path: Path, object_from_file: Array) -> trimesh.Trimesh | None:
    """Colour a solid from the textures, materials or vertex colours of the file that it was imported from.

    Args:
        solid: The imported mesh, in the object's frame.
        path: The file.
        object_from_file: The transform (4, 4) from the file's coordinates to the object's frame.

    Returns:
        A copy with a colour at each vertex, or None if the file has no colours.
    """
    if path.suffix.lower() not in COLOURED_SUFFIXES or path.stat().st_size > MAX_BYTES:
        return None
    try:
        with dropped(STDERR):
            parts = [part for part in trimesh.load_scene(path, process=False).dump() if _has_colours(part)]
            samples = [_coloured_points(part, sum(each.area for each in parts)) for part in parts]
    except Exception:  # a missing texture or an odd material must not cost the import
        return None
    if not samples:
        return None
    points, colours = map(np.concatenate, zip(*samples, strict=True))
    return painted(solid, trimesh.transform_points(points, object_from_file), colours)


def painted(solid: trimesh.Trimesh, points: Array, colours: Array) -> trimesh.Trimesh:
    """Resample a mesh to about 20,000 faces at most, and give each vertex the colour of the nearest points.

    Args:
        solid: The mesh, which is not changed.
        points: (n, 3): points on its surface [m].
        colours: (n, 3): their RGB colours, from 0 to 255.
    """
    light = trimesh.Trimesh(solid.vertices, solid.faces)
    if len(light.faces) > _FACES:
        light = light.simplify_quadric_decimation(face_count=_FACES)
    vertices = light.vertices
    faces = light.faces
    while 4 * len(faces) <= _FACES:
        vertices, faces = trimesh.remesh.subdivide(vertices, faces)[:2]
    _, nearest = KDTree(points).query(vertices, k=min(3, len(points)))
    mean = colours[nearest].reshape(len(vertices), -1, 3).mean(axis=1)
    return trimesh.Trimesh(vertices, faces, vertex_colors=mean.astype(np.uint8), process=False)


def _has_colours(part: object) -> TypeGuard[trimesh.Trimesh]:
    if not isinstance(part, trimesh.Trimesh) or part.visual is None or not part.visual.defined:
        return False
    material = getattr(part.visual, "material", None)
    if isinstance(material, trimesh.visual.material.PBRMaterial):
        return material.baseColorTexture is not None or tuple(material.main_color[:3]) not in _NO_COLOURS
    image = getattr(material, "image", None)
    return image is None or min(image.size) > 2  # trimesh stands in for a missing texture with a tiny grey one


def _coloured_points(part: trimesh.Trimesh, whole_area: float) -> tuple[Array, Array]:
    count = max(round(3 * _FACES * part.area / whole_area), 1)
    points, faces = trimesh.sample.sample_surface(part, count, seed=0)[:2]
    weights = trimesh.triangles.points_to_barycentric(part.triangles[faces], points)[..., None]
    visual = part.visual
    if isinstance(visual, trimesh.visual.ColorVisuals):
        return points, np.sum(weights * visual.vertex_colors[part.faces[faces], :3], axis=1)
    assert isinstance(visual, trimesh.visual.TextureVisuals)
    textured = (
        None if visual.uv is None else visual.material.to_color(np.sum(weights * visual.uv[part.faces[faces]], axis=1))
    )
    colours = np.asarray(visual.material.main_color if textured is None else textured)
    return points, np.broadcast_to(colours[..., :3], points.shape)
