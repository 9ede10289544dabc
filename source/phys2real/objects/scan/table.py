"""Finding the table. A table's frame has z up and the table at z = 0."""

import numpy as np
import open3d
import shapely
import trimesh

from phys2real.objects.importing.resting import levelling
from phys2real.objects.scan.cameras import Scene
from phys2real.objects.scan.hull import Caster
from phys2real.objects.scan.view import Array, Mask, View, focus, pixels_of

FLATNESS = 0.005
"""How near the table a matched point must be to count as part of it, as a share of the cameras' distance."""


def _frame(up: Array, on_table: Array) -> Array:
    transform = np.eye(4)
    transform[:3, :3] = levelling(up)
    transform[:3, 3] = -transform[:3, :3] @ on_table
    return transform


def _image_up(views: list[View]) -> Array:
    return -np.mean([view.rotation[1] for view in views], axis=0)


def seen_table(scene: Scene) -> Array | None:
    """The transform (4, 4) to the frame of a table whose pattern was matched; None if the table is plain."""
    centre, distance = focus(scene.views)
    points = scene.points[np.linalg.norm(scene.points - centre, axis=1) < distance]
    if len(points) < 100:
        return None
    open3d.utility.random.seed(0)
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    flat = points[cloud.segment_plane(FLATNESS * distance, 3, 1000)[1]]
    middle, up = trimesh.points.plane_fit(flat)
    cameras = (np.array([view.position for view in scene.views]) - middle) @ up
    up, cameras = (up, cameras) if np.median(cameras) > 0 else (-up, -cameras)
    heights = (points - middle) @ up / (3 * FLATNESS * distance)
    if len(flat) < 0.25 * len(points) or cameras.min() < 0 or np.mean(heights < -1) > 0.1:
        return None
    # The object's own flat top is no table: nothing stands on it, and it fills little of the picture.
    widths = [np.ptp(np.percentile(view.project(flat)[0], (2, 98), axis=0), axis=0) / view.size for view in scene.views]
    if np.mean(heights > 1) < 0.03 and np.median(np.max(widths, axis=1)) < 0.8:
        return None
    return _frame(up, centre - up * ((centre - middle) @ up))


def _base_area(hull: trimesh.Trimesh, up: Array) -> float:
    level = hull.vertices @ levelling(up).T
    lowest = level[level[:, 2] < level[:, 2].min() + 0.08 * np.ptp(level[:, 2])]
    return shapely.multipoints(lowest[:, :2]).convex_hull.area


def upright(views: list[View], hull: trimesh.Trimesh) -> Array:
    """A rotation (4, 4) that puts z up where no table can be seen, from how the camera was held."""
    # One of a camera's axes stays level as it goes around: x, or y if the pictures lie on their side.
    spreads = [np.linalg.svd([view.rotation[axis] for view in views])[1:] for axis in (0, 1)]
    on_its_side = spreads[1][0][2] / spreads[1][0][1] < spreads[0][0][2] / spreads[0][0][1]
    up = spreads[int(on_its_side)][1][2]
    looking_down = -np.mean([view.rotation[2] @ up for view in views])
    if not on_its_side:
        up = up * np.sign(up @ _image_up(views))
    elif abs(looking_down) > np.sin(np.radians(10)):
        up = up * np.sign(looking_down)
    else:
        up = max(up, -up, key=lambda way: _base_area(hull, way))
    return _frame(up, np.zeros(3))


def table_height(hull: trimesh.Trimesh, silhouettes: list[tuple[View, Mask]]) -> float:
    """The z of an unseen table. The hull goes on below it, but no ray through a mask first meets it there."""
    caster, heights = Caster(hull), []
    for view, mask in silhouettes:
        rays = view.rays(pixels_of(mask)[::7])
        hit = np.isfinite(depths := caster.cast(view.position, rays)["t_hit"])
        heights.append(view.position[2] + depths[hit] * rays[hit, 2])
    return float(np.percentile(np.concatenate(heights), 0.1))
