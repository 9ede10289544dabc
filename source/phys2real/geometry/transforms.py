"""Rigid transforms in 3D, as homogeneous matrices. One that is named `a_from_b` (4, 4) maps points from frame b to a.

Rotations are SciPy's `Rotation`. Its `RigidTransform` is too slow for the arm's 5 ms loop and the tracker's ICP steps:
in SciPy 1.18, building one from a matrix or from components took 0.3 to 0.4 ms, and these functions take under 0.01 ms.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import RigidTransform, Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose

UPRIGHT = Rotation.from_euler("x", math.pi)
"""The orientation in which the pusher works: its z points down, and its x along the base's."""


def transform(position: ArrayLike, rotation: Rotation | None = None) -> Array:
    """The transform (4, 4) that turns by `rotation`, and then shifts by `position` (3,)."""
    matrix = np.eye(4)
    matrix[:3, 3] = position
    if rotation is not None:
        matrix[:3, :3] = rotation.as_matrix()
    return matrix


def planar_transform(pose: Pose, z: float) -> Array:
    """The transform (4, 4) of a level frame at this pose and height."""
    x, y, yaw = pose
    return transform((x, y, z), Rotation.from_euler("z", yaw))


def transform_points(a_from_b: Array, points: Array) -> Array:
    """Points (..., 3) of frame b, expressed in frame a."""
    return points @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def inverse_transform_points(a_from_b: Array, points: Array) -> Array:
    """Points (..., 3) of frame a, expressed in frame b."""
    return (points - a_from_b[:3, 3]) @ a_from_b[:3, :3]


def mean_transform(transforms: ArrayLike) -> Array:
    """The mean position and the mean rotation of transforms (n, 4, 4), as one."""
    return RigidTransform.from_matrix(transforms).mean().as_matrix()


def nearest_rigid(matrix: Array) -> Array:
    """The transform (4, 4) with the same shift, and the exact rotation that is nearest to a rounded one."""
    return transform(matrix[:3, 3], Rotation.from_matrix(matrix[:3, :3]))


def yaw_of(matrix: Array) -> float:
    """The angle [rad] of the turn about z that is nearest to this matrix's rotation."""
    return math.atan2(matrix[1, 0] - matrix[0, 1], matrix[0, 0] + matrix[1, 1])
