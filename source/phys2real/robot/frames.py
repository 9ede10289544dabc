"""Transforms in three dimensions. `a_from_b` (4, 4) takes a point from frame b to frame a."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose

UPRIGHT = Rotation.from_euler("x", math.pi)
"""Of the rod: its z points down, and its x along the base's."""


def transform(position: ArrayLike, rotation: Rotation | None = None) -> Array:
    matrix = np.eye(4)
    matrix[:3, 3] = position
    if rotation is not None:
        matrix[:3, :3] = rotation.as_matrix()
    return matrix


def planar_transform(pose: Pose, z: float) -> Array:
    return transform((pose[0], pose[1], z), Rotation.from_euler("z", pose[2]))


def mean_transform(transforms: ArrayLike) -> Array:
    stack = np.asarray(transforms)
    return transform(stack[:, :3, 3].mean(axis=0), Rotation.from_matrix(stack[:, :3, :3]).mean())


def yaw_of(matrix: Array) -> float:
    """Of the turn about z that is nearest to this transform's rotation."""
    return math.atan2(matrix[1, 0] - matrix[0, 1], matrix[0, 0] + matrix[1, 1])
