"""What a mesh looks like from a view, by casting rays."""

from typing import NamedTuple

import cv2
import numpy as np
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.objects.meshes import as_rays, raycasting_scene
from phys2real.scanning.view import Mask, View, pixels_of


class Hits(NamedTuple):
    """Where each of some rays first meets a mesh."""

    distance: Array
    """How far along the ray, in lengths of its direction; infinite if it misses."""
    face: np.ndarray
    """The index of the face that it meets, if it meets one."""

    @property
    def is_hit(self) -> Mask:
        return np.isfinite(self.distance)


class RayCaster:
    """Casts rays at one mesh."""

    def __init__(self, mesh: trimesh.Trimesh) -> None:
        self._hull_vertices = mesh.convex_hull.vertices
        self._scene = raycasting_scene(mesh)

    def cast(self, origins: Array, directions: Array) -> Hits:
        """Cast rays whose `origins` and `directions` (..., 3) broadcast together."""
        hits = self._scene.cast_rays(as_rays(origins, directions))
        return Hits(hits["t_hit"].numpy(), hits["primitive_ids"].numpy())

    def silhouette(self, view: View) -> Mask:
        """The mesh's mask (height, width) in a view. Rays are cast only within its convex hull."""
        convex_outline = cv2.convexHull(view.pixels(self._hull_vertices).clip(-3e4, 3e4).astype(np.int32))
        candidates = cv2.fillConvexPoly(np.zeros(view.size[::-1], np.uint8), convex_outline, 1).astype(bool)
        mask = np.zeros_like(candidates)
        if candidates.any():
            mask[candidates] = self.cast(view.position, view.rays(pixels_of(candidates))).is_hit
        return mask

    def is_visible(self, view: View, points: Array, tolerance: float) -> Mask:
        """Whether each surface point (n, 3) is in the picture, with nothing more than `tolerance` in front of it."""
        offsets = points - view.position
        distances = np.linalg.norm(offsets, axis=1)
        is_unoccluded = self.cast(view.position, offsets / distances[:, None]).distance > distances - tolerance
        return is_unoccluded & view.in_frame(view.pixels(points))
