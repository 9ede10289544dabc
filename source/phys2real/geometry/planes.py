"""Fitting planes to 3D points.

A plane is an array (4,): its unit normal n and its offset d. A point p lies at the signed distance n · p + d from it.
"""

import numpy as np

from phys2real.geometry.arrays import Array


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
