"""The geometry of 3D vision: the pinhole camera model, without lens distortion, and planes fitted to point clouds.

The camera frame is OpenCV's: x to the right, y down and z along the optical axis. A pixel is given as (column, row).
Where the first pixel's centre lies is a matter of the principal point alone: it is at (0, 0) for OpenCV and for depth
cameras, and at (0.5, 0.5) for COLMAP.

A plane is an array (4,): its unit normal n and its offset d. A point p lies at the signed distance n · p + d from it.
"""

import functools

import numpy as np
from numpy.typing import ArrayLike, NDArray

from phys2real.geometry.arrays import Array

type Intrinsics = tuple[float, float, float, float]
"""The focal lengths and the principal point: fx, fy, cx, cy [px]."""

NEAR_PLANE = 1e-3
"""A point with a smaller depth than this is projected as if it had this depth."""


def camera_matrix(intrinsics: Intrinsics) -> Array:
    """The camera matrix K (3, 3) of these intrinsics."""
    fx, fy, cx, cy = intrinsics
    return np.array([[fx, 0.0, cx], [0.0, fy, cy], [0.0, 0.0, 1.0]])


def intrinsics_of(matrix: ArrayLike) -> Intrinsics:
    """The intrinsics in a camera matrix K, given as (3, 3) or as nine numbers by rows. Skew is ignored."""
    fx, _, cx, _, fy, cy, *_ = np.ravel(matrix).tolist()
    return fx, fy, cx, cy


def project(intrinsics: Intrinsics, points: Array) -> Array:
    """The pixels (..., 2) at which points (..., 3) of the camera frame appear."""
    fx, fy, cx, cy = intrinsics
    return points[..., :2] / np.maximum(points[..., 2:], NEAR_PLANE) * (fx, fy) + (cx, cy)


def unproject(intrinsics: Intrinsics, pixels: np.ndarray) -> Array:
    """The rays (..., 3) through pixels (..., 2), in the camera frame and scaled to a depth of one."""
    fx, fy, cx, cy = intrinsics
    x = (pixels[..., 0] - cx) / fx
    return np.stack([x, (pixels[..., 1] - cy) / fy, np.ones_like(x)], axis=-1)


@functools.lru_cache(maxsize=4)
def image_rays(intrinsics: Intrinsics, shape: tuple[int, int]) -> NDArray[np.float32]:
    """The rays (rows, columns, 3) through every pixel of an image of this `shape`. The result is cached."""
    rows, columns = np.indices(shape)
    return unproject(intrinsics, np.stack([columns, rows], axis=-1)).astype(np.float32)


def plane_distances(plane: Array, points: Array) -> Array:
    """The signed distances (...) of points (..., 3) from the plane."""
    return points @ plane[:3] + plane[3]


def fit_plane(points: Array, weights: Array | None = None) -> Array:
    """The total least-squares plane of points (n, 3), which may have `weights` (n,). The normal's sign is arbitrary."""
    normal = np.linalg.eigh(np.cov(points.T, aweights=weights, bias=True)).eigenvectors[:, 0]
    return np.append(normal, -normal @ np.average(points, axis=0, weights=weights))


def ransac_plane(points: Array, tolerance: float, iterations: int) -> Array:
    """The plane that has the most inliers, by Open3D's RANSAC with a fixed seed. Refine it with `fit_plane`.

    Args:
        points: The point cloud (n, 3).
        tolerance: The largest distance of an inlier from the plane, in the points' unit.
        iterations: How many random triples of points to try.
    """
    import open3d  # the arm's process fits planes too, and does without this large library

    open3d.utility.random.seed(0)
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    return cloud.segment_plane(tolerance, 3, iterations, probability=1.0)[0]
