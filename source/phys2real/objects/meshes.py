"""Operations on triangle meshes that importing and scanning share."""

import numpy as np
import open3d
import trimesh

from phys2real.geometry.arrays import Array

_MIN_LEVEL = 0.02
"""Distances nearer to zero than this many cells are moved off it, as a zero would give faces without area."""


def raycasting_scene(*meshes: trimesh.Trimesh) -> open3d.t.geometry.RaycastingScene:
    """Open3D's scene of these meshes, for ray and distance queries. A mesh's id is its place in the arguments."""
    scene = open3d.t.geometry.RaycastingScene()
    for mesh in meshes:
        scene.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))
    return scene


def as_rays(origins: Array, directions: Array) -> Array:
    """Rays (..., 6) as Open3D takes them, from origins and directions (..., 3) that broadcast together."""
    return np.concatenate(np.broadcast_arrays(origins, directions), axis=-1, dtype=np.float32)


def marching_cubes(distance: Array) -> tuple[Array, np.ndarray]:
    """The vertices (n, 3) and faces (m, 3) of the zero level of a signed distance (x, y, z). Lengths are in cells."""
    distance = np.where(np.abs(distance) < _MIN_LEVEL, _MIN_LEVEL, distance)
    volume = open3d.core.Tensor(np.ascontiguousarray(distance.T, np.float32))
    surface = open3d.t.geometry.TriangleMesh.create_isosurfaces(volume)
    return surface.vertex.positions.numpy().astype(float), surface.triangle.indices.numpy()


def outward_mesh(vertices: Array, faces: np.ndarray) -> trimesh.Trimesh:
    """A closed surface whose faces are wound alike, as a mesh with its normals pointing out."""
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    if mesh.volume < 0:
        mesh.invert()
    return mesh
