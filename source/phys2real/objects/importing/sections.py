"""The part of a resting mesh that the rod meets, and where the centre of mass may be."""

import numpy as np
import shapely
import trimesh

from phys2real.geometry.arrays import Array
from phys2real.objects.outline import Moments, plausible_coms, volume_covariance
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher


def clip(triangles: Array, normal: Array | tuple[float, ...], origin: Array | tuple[float, ...]) -> Array:
    """The parts of `triangles` (n, 3, 3) on the side of a plane that its normal points to."""
    vertices, faces, _ = trimesh.intersections.slice_faces_plane(
        triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3), np.array(normal), np.array(origin)
    )
    return vertices[faces] if len(faces) else np.empty((0, 3, 3))


def beside_the_rod(triangles: Array) -> Array:
    """The parts of `triangles` (n, 3, 3), on a table at z = 0, that are between the rod's tip and the flange."""
    above_tip = clip(triangles, (0.0, 0.0, 1.0), (0.0, 0.0, TIP_CLEARANCE))
    return clip(above_tip, (0.0, 0.0, -1.0), (0.0, 0.0, TIP_CLEARANCE + Pusher().length))


def com_region(solid: trimesh.Trimesh, support: shapely.Polygon, deviations: float) -> shapely.Polygon:
    """The `plausible_coms` of the solid's volume."""
    covariance = volume_covariance(solid.moment_inertia / solid.mass)
    return plausible_coms(Moments(solid.center_mass[:2], covariance[:2, :2]), support, deviations)
