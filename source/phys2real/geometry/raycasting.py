"""Ray casting and distance queries against triangle meshes, on Open3D's `RaycastingScene` (Embree), in float32."""

from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
import open3d
import trimesh
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.geometry.vision import Intrinsics, project, unproject


class RayHits(NamedTuple):
    """Where some rays (...) first meet the meshes. For a ray that misses, only `distance` has a meaning."""

    distance: Array
    """How far along each ray, in multiples of its direction vector; infinite for a miss."""
    mesh: NDArray[np.uint32]
    """The index of the mesh that was hit."""
    face: NDArray[np.uint32]
    """The index of the face that was hit, within that mesh."""
    normal: Array
    """(..., 3): the unit normal of that face."""
    barycentric: Array
    """(..., 2): the barycentric weights of that face's second and third vertex."""

    @property
    def is_hit(self) -> NDArray[np.bool_]:
        """Whether each ray meets a mesh."""
        return np.isfinite(self.distance)


class VisiblePixels(NamedTuple):
    """The n pixels of an image that show a mesh, in row-major order."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    directions: Array
    """(n, 3): each pixel's ray in the meshes' frame, scaled so that `hits.distance` is the depth."""
    hits: RayHits


class RayCaster:
    """Answers ray and distance queries about one or more meshes that share a frame.

    Ray origins and directions are arrays (..., 3) that broadcast together.

    Args:
        meshes: The meshes. Results number them in this order.
        threads: How many threads a query uses; 0 for one on each core.
    """

    def __init__(self, *meshes: trimesh.Trimesh, threads: int = 0) -> None:
        self._meshes = meshes
        self._threads = threads
        self._scene = open3d.t.geometry.RaycastingScene()
        for mesh in meshes:
            self._scene.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))

    @cached_property
    def hull(self) -> Array:
        """The vertices (n, 3) of the meshes' convex hulls."""
        return np.concatenate([mesh.convex_hull.vertices for mesh in self._meshes])

    def cast(self, origins: Array, directions: Array) -> RayHits:
        """The first hit of each ray."""
        hits = self._scene.cast_rays(_rays(origins, directions), nthreads=self._threads)
        names = "t_hit", "geometry_ids", "primitive_ids", "primitive_normals", "primitive_uvs"
        return RayHits(*(hits[name].numpy() for name in names))

    def is_occluded(self, origins: Array, directions: Array) -> NDArray[np.bool_]:
        """Whether each ray meets a mesh. This is quicker than `cast`, and suits shadow rays."""
        return self._scene.test_occlusions(_rays(origins, directions), nthreads=self._threads).numpy()

    def crossings(self, origins: Array, directions: Array) -> NDArray[np.int32]:
        """How many surfaces each ray passes through."""
        return self._scene.count_intersections(_rays(origins, directions), nthreads=self._threads).numpy()

    def render(self, intrinsics: Intrinsics, shape: tuple[int, int], mesh_from_camera: Array) -> VisiblePixels:
        """What a pinhole camera sees of the meshes. Rays are cast only inside the image of their convex hull.

        Args:
            intrinsics: The camera's, with the first pixel's centre at (0, 0).
            shape: The image's rows and columns.
            mesh_from_camera: The camera's pose (4, 4) in the meshes' frame.
        """
        pose = mesh_from_camera.astype(np.float32)
        rotation, position = pose[:3, :3], pose[:3, 3]
        corners = project(intrinsics, (self.hull - position) @ rotation).round().clip(-1e4, 1e4).astype(np.int32)
        left, top = corners.min(axis=0).clip(0, shape[::-1])
        right, bottom = (corners.max(axis=0) + 1).clip(0, shape[::-1])
        window = np.zeros((bottom - top, right - left), np.uint8)
        if window.size:
            cv2.fillConvexPoly(window, cv2.convexHull(corners) - np.array([left, top], np.int32), 1)
        rows, columns = np.nonzero(window)
        rows, columns = rows + top, columns + left
        directions = unproject(intrinsics, np.column_stack([columns, rows])).astype(np.float32) @ rotation.T
        hits = self.cast(position, directions)
        seen = np.flatnonzero(hits.is_hit)
        visible = RayHits._make(field.take(seen, axis=0) for field in hits)
        return VisiblePixels(rows[seen], columns[seen], directions.take(seen, axis=0), visible)

    def distances(self, points: Array) -> Array:
        """The unsigned distance (...) from each point (..., 3) to the nearest surface."""
        return self._scene.compute_distance(np.array(points, np.float32), nthreads=self._threads).numpy()

    def closest_points(self, points: Array) -> Array:
        """The point (..., 3) of the surfaces that is nearest each point (..., 3)."""
        return self._closest(points)["points"].numpy()

    def closest_meshes(self, points: Array) -> NDArray[np.uint32]:
        """The index (...) of the mesh whose surface is nearest each point (..., 3)."""
        return self._closest(points)["geometry_ids"].numpy()

    def _closest(self, points: Array) -> Any:
        return self._scene.compute_closest_points(np.array(points, np.float32), nthreads=self._threads)


def _rays(origins: Array, directions: Array) -> Array:
    """Rays (..., 6) as Open3D takes them."""
    return np.concatenate(np.broadcast_arrays(origins, directions), axis=-1, dtype=np.float32)
