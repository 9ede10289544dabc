"""Finding the table in a scan that has no marker sheet. The table frame has z up, and the table at z = 0.

A textured table is a RANSAC plane in the sparse point cloud. For a plain one, the vertical comes from how the camera
was held, and the table is put under the lowest part of the object that was seen.
"""

import numpy as np
import shapely
import trimesh
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import transform
from phys2real.geometry.vision import fit_plane, plane_distances, ransac_plane
from phys2real.objects.resting import levelling
from phys2real.scanning.sfm import SparseScene
from phys2real.scanning.views import CameraView, Silhouette, look_at_point, pixels_of

FLATNESS = 0.005
"""How near the table a matched point must be to count as part of it, as a share of the cameras' distance."""


def _frame(up: Array, on_table: Array) -> Array:
    return transform((0.0, 0.0, 0.0), Rotation.from_matrix(levelling(up))) @ transform(-on_table)


def _span(view: CameraView, points: Array) -> float:
    """The share of the picture's width or height, whichever is more, that most of the points (n, 3) spread over."""
    low, high = np.percentile(view.pixels(points), (2, 98), axis=0)
    return ((high - low) / view.size).max()


def find_table_frame(scene: SparseScene) -> Array | None:
    """The transform (4, 4) from the scene's frame to the table frame, by RANSAC; None if no plane can be the table."""
    centre, distance = look_at_point(scene.views)
    points = scene.points[np.linalg.norm(scene.points - centre, axis=1) < distance]
    if len(points) < 100:
        return None
    tolerance = FLATNESS * distance
    flat = points[np.abs(plane_distances(ransac_plane(points, tolerance, iterations=1000), points)) < tolerance]
    middle, up = flat.mean(axis=0), fit_plane(flat)[:3]
    cameras = np.array([view.position for view in scene.views]) - middle
    if np.median(cameras @ up) <= 0:
        up = -up
    heights = (points - middle) @ up
    clearance = 3 * tolerance
    if len(flat) < 0.25 * len(points) or (cameras @ up).min() < 0 or np.mean(heights < -clearance) > 0.1:
        return None
    # The object's own flat top is no table: nothing stands on it, and it fills little of the picture.
    span = np.median([_span(view, flat) for view in scene.views])
    if np.mean(heights > clearance) < 0.03 and span < 0.8:
        return None
    return _frame(up, centre - up * ((centre - middle) @ up))


def _base_area(hull: trimesh.Trimesh, up: Array) -> float:
    level = hull.vertices @ levelling(up).T
    heights = level[:, 2]
    lowest = level[heights < heights.min() + 0.08 * np.ptp(heights)]
    return shapely.multipoints(lowest[:, :2]).convex_hull.area


def _common_normal(directions: list[Array]) -> tuple[Array, float]:
    """The normal of the plane that fits the directions best, and how far they stray from it, from 0 to 1."""
    _, (_, middle, least), axes = np.linalg.svd(directions)
    return axes[-1], least / middle


def upright(views: list[CameraView], hull: trimesh.Trimesh) -> Array:
    """A rotation (4, 4) that puts z up where no table can be seen, from how the camera was held."""
    # One of a camera's axes stays level as it goes around: x, or y if the pictures lie on their side.
    normal_to_x, x_scatter = _common_normal([view.right for view in views])
    normal_to_y, y_scatter = _common_normal([view.down for view in views])
    if x_scatter <= y_scatter:
        picture_up = -np.mean([view.down for view in views], axis=0)
        return _frame(normal_to_x * np.sign(normal_to_x @ picture_up), np.zeros(3))

    looking_down = -np.mean([view.forward @ normal_to_y for view in views])
    if abs(looking_down) > np.sin(np.radians(10)):
        up = normal_to_y * np.sign(looking_down)
    else:
        up = max(normal_to_y, -normal_to_y, key=lambda direction: _base_area(hull, direction))
    return _frame(up, np.zeros(3))


def table_height(hull: trimesh.Trimesh, silhouettes: list[Silhouette]) -> float:
    """The z of a plain table, in a frame whose z is up.

    The visual hull continues below the table. But no ray through a mask first meets it there, so the lowest such hit is
    taken.
    """
    caster = RayCaster(hull)
    heights = []
    for view, mask in silhouettes:
        rays = view.rays(pixels_of(mask)[::7])
        hits = caster.cast(view.position, rays)
        points = view.position + hits.distance[hits.is_hit, None] * rays[hits.is_hit]
        heights.append(points[:, 2])
    return float(np.percentile(np.concatenate(heights), 0.1))
