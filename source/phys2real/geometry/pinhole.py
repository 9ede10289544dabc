"""The pinhole camera model, without lens distortion.

The camera frame is OpenCV's: x to the right, y down and z along the optical axis. A pixel is given as (column, row).
Where the first pixel's centre lies is a matter of the principal point alone: it is at (0, 0) for OpenCV and for depth
cameras, and at (0.5, 0.5) for COLMAP.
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
