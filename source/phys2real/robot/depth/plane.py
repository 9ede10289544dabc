"""Finding the table's plane in a frame."""

import numpy as np
import open3d

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.robot.depth.frame import USUAL_RANGE, DepthFrame, require_usable_depth

LEAST_TABLE_SHARE = 0.1
"""The table must fill this share of the frame."""
STEEPEST_VIEW = 0.17
"""The camera's axis must point down at the table by an angle with this sine: 10°."""
_THICKNESS = 0.005
_SAMPLES = 5000
_PLANES = 3


def _sample(frame: DepthFrame) -> tuple[Array, int]:
    """The points (n, 3) of an even grid of pixels that are within range, and how many pixels that grid has."""
    step = max(1, round((frame.depth.size / _SAMPLES) ** 0.5))
    depth = frame.depth[::step, ::step]
    points = frame.rays[::step, ::step] * depth[..., None]
    return points[(depth > 0) & (depth < USUAL_RANGE[1])].astype(float), depth.size


def _refined(points: Array, plane: Array) -> tuple[Array, int]:
    """The least-squares plane (4,) of the points near `plane`, with the camera above it, and how many they are."""
    for thickness in (2 * _THICKNESS, _THICKNESS, _THICKNESS, _THICKNESS):
        near = points[np.abs(points @ plane[:3] + plane[3]) < thickness]
        if len(near) < 3:
            break
        middle = near.mean(axis=0)
        normal = np.linalg.eigh(np.cov(near.T)).eigenvectors[:, 0]
        plane = np.append(normal, -normal @ middle)
    return plane * np.sign(plane[3]), len(near)


def _table_frame(plane: Array) -> Array:
    """The transform (4, 4) to a frame on the plane, under the camera, whose x is to the camera's right."""
    up = plane[:3]
    right = np.array([1.0, 0.0, 0.0]) - up[0] * up
    right /= np.linalg.norm(right)
    table_from_camera = np.eye(4)
    table_from_camera[:3, :3] = right, np.cross(up, right), up
    table_from_camera[2, 3] = plane[3]
    return table_from_camera


def find_table(frame: DepthFrame) -> Array:
    """The camera's pose (4, 4) in the frame of the table: the largest plane that it looks down on.

    A floor may fill more of the frame. So a parallel plane that is higher wins if it is a third as large.
    """
    require_usable_depth(frame)
    points, pixels = _sample(frame)
    open3d.utility.random.seed(0)
    planes: list[tuple[Array, int]] = []
    while len(planes) < _PLANES and len(points) >= LEAST_TABLE_SHARE * pixels:
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
        plane, count = _refined(points, cloud.segment_plane(_THICKNESS, 3, 300, probability=1.0)[0])
        planes.append((plane, count))
        points = points[np.abs(points @ plane[:3] + plane[3]) > 3 * _THICKNESS]

    # Seen from an upright camera, a wall's normal points down the picture or across it, and a table's does not.
    def is_table(plane: Array, count: int) -> bool:
        across, down, forward = plane[:3]
        return count >= LEAST_TABLE_SHARE * pixels and -forward > STEEPEST_VIEW and down < 0.2 and abs(across) < 0.5

    tables = sorted((each for each in planes if is_table(*each)), key=lambda each: -each[1])
    if not tables:
        raise InputError("No table is in view. Hold the camera upright, and aim it down at a matt table.")
    largest, largest_count = tables[0]
    level = [plane for plane, count in tables if plane[:3] @ largest[:3] > 0.99 and 3 * count >= largest_count]
    return _table_frame(min(level, key=lambda plane: plane[3]))


def follow_table(frame: DepthFrame, table_from_camera: Array) -> Array:
    """As `find_table`, for a camera that was at this pose (4, 4) a moment ago."""
    points, pixels = _sample(frame)
    plane, count = _refined(points, table_from_camera[2])
    return _table_frame(plane) if count >= LEAST_TABLE_SHARE * pixels else find_table(frame)
