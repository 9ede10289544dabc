"""Finding the table's plane in a depth frame by RANSAC, among walls, boards and the floor.

The camera must be upright, and aimed anywhere from 10° above the horizon to straight down.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform
from phys2real.geometry.vision import fit_plane, plane_distances, ransac_plane
from phys2real.perception.depth.view import Mask
from phys2real.perception.frames import USUAL_RANGE, DepthFrame, require_usable_depth

LEAST_TABLE_SHARE = 0.04
"""The table must fill at least this fraction of the frame."""
AMPLE_TABLE_SHARE = 0.1
"""A plane that fills this fraction of the frame is more than a box's top, or a slice through several things."""
CAMERA_LEAP = 0.03
"""A plane whose normal [rad] or distance [m] changes by more than this between two frames counts as another plane."""
_THICKNESS = 0.005
_SAMPLES = 5000
_PLANES = 5


class _Plane(NamedTuple):
    equation: Array
    """(4,): the unit normal in the camera's frame, which points to the camera's side, and the camera's distance [m]."""
    share: float
    """The fraction of the frame that the plane fills."""

    @property
    def normal(self) -> Array:
        return self.equation[:3]

    @property
    def may_be_level(self) -> bool:
        """Whether this could be a level plane, given how the camera may be held."""
        across, down, forward = self.normal
        return bool(forward < 0.17 and down < 0.2 and abs(across) < 0.5)

    def is_wall_behind(self, other: "_Plane") -> bool:
        """Whether this plane looks like a wall that stands on the `other`, which the camera sees at a shallow angle."""
        _, down, forward = other.normal
        return bool(abs(self.normal @ other.normal) < 0.5 and down < forward < 0.02)


def _sample(frame: DepthFrame) -> tuple[Array, Mask]:
    """The points (rows, columns, 3) of an even grid of pixels, and which of them have a depth within range."""
    step = max(1, round((frame.depth.size / _SAMPLES) ** 0.5))
    depth = frame.depth[::step, ::step]
    return (frame.rays[::step, ::step] * depth[..., None]).astype(float), (depth > 0) & (depth < USUAL_RANGE[1])


def _refined(points: Array, plane: Array) -> tuple[Array, int]:
    """Refit `plane` (4,) to its inliers, with its normal towards the camera. Returns it, and the number of inliers."""
    for thickness in (2 * _THICKNESS, _THICKNESS, _THICKNESS, _THICKNESS):
        near = points[np.abs(plane_distances(plane, points)) < thickness]
        if len(near) < 3:
            break
        plane = fit_plane(near)
    return plane * np.sign(plane[3]), len(near)


def _table_frame(plane: Array) -> Array:
    """The transform (4, 4) to a frame on the plane, under the camera, whose x is to the camera's right."""
    up = plane[:3]
    right = np.array([1.0, 0.0, 0.0]) - up[0] * up
    right /= np.linalg.norm(right)
    return transform((0.0, 0.0, plane[3]), Rotation.from_matrix([right, np.cross(up, right), up]))


def _planes(grid: Array, is_left: Mask) -> list[_Plane]:
    """The large planes in a `_sample`, by sequential RANSAC, the largest first."""
    planes: list[_Plane] = []
    for _ in range(_PLANES):
        if is_left.mean() < LEAST_TABLE_SHARE:
            break
        points = grid[is_left]
        plane, count = _refined(points, ransac_plane(points, _THICKNESS, iterations=300))
        share = count / is_left.size
        if share < LEAST_TABLE_SHARE:
            break
        distances = np.abs(plane_distances(plane, grid))
        # A slice through several things shows as thin strips, of which erosion leaves little.
        inner = ndimage.binary_erosion(is_left & (distances < 2 * _THICKNESS), np.ones((3, 3)))
        if share >= AMPLE_TABLE_SHARE or inner.mean() > LEAST_TABLE_SHARE / 2:
            planes.append(_Plane(plane, share))
        is_left = is_left & (distances > 3 * _THICKNESS)
    return sorted(planes, key=lambda plane: -plane.share)


def find_tables(frame: DepthFrame) -> list[Array]:
    """The camera's pose (4, 4) in the table frame of each plane that may be the table, the likeliest first.

    The planes alone can be ambiguous: a level camera in front of a wall sees what a camera on the wall would see of the
    table below. So the caller should take the first plane on which it finds the object or the pusher.

    Raises:
        InputError: No plane could be a table.
    """
    require_usable_depth(frame)
    planes = [plane for plane in _planes(*_sample(frame)) if plane.may_be_level]
    if not planes:
        raise InputError("No table is in view. Hold the camera upright, and aim it down at a matt table.")
    large = [plane for plane in planes if plane.share >= AMPLE_TABLE_SHARE]
    planes.sort(key=lambda plane: any(plane.is_wall_behind(other) for other in large))
    # A floor may fill more of the frame, so a parallel plane that is higher wins if it is a third as large.
    parallel = [each for each in large if each.normal @ planes[0].normal > 0.99 and 3 * each.share >= planes[0].share]
    first = min(parallel, key=lambda plane: plane.equation[3], default=planes[0])
    return [_table_frame(plane.equation) for plane in (first, *(each for each in planes if each is not first))]


def find_table(frame: DepthFrame) -> Array:
    """The likeliest of `find_tables`."""
    return find_tables(frame)[0]


def is_same_table(table_from_camera: Array, other: Array) -> bool:
    """Whether two poses (4, 4) of the camera are within `CAMERA_LEAP` of each other, in its height and its tilt."""
    return bool(np.abs(table_from_camera[2] - other[2]).max() <= CAMERA_LEAP)


def follow_table(frame: DepthFrame, table_from_camera: Array) -> Array:
    """The camera's pose (4, 4) in the table frame, given its pose a moment ago. This is quicker than `find_table`."""
    grid, is_known = _sample(frame)
    plane, count = _refined(grid[is_known], table_from_camera[2])
    if count >= AMPLE_TABLE_SHARE * is_known.size:
        return _table_frame(plane)
    tables = find_tables(frame)
    return next((table for table in tables if is_same_table(table, table_from_camera)), tables[0])
