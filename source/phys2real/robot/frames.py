"""Poses and transforms in numpy. `a_from_b` (4, 4) takes a point from frame b to frame a."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from phys2real.estimation.belief import Array
from phys2real.objects.model import Vector3

type Pose = Vector3
"""x, y and yaw in the robot's base frame."""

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


def turned(points: ArrayLike, yaw: float) -> Array:
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.asarray(points) @ np.array([[cos, sin], [-sin, cos]])


def to_base(points: ArrayLike, pose: Pose) -> Array:
    """Points (..., 2), from the frame of an object at `pose`."""
    return turned(points, pose[2]) + np.array(pose[:2])


def to_object(points: ArrayLike, pose: Pose) -> Array:
    return turned(np.subtract(points, pose[:2]), -pose[2])


def pose_error(pose: Pose, other: Pose) -> tuple[float, float]:
    """Distance [m] and angle [rad]."""
    return math.dist(pose[:2], other[:2]), abs(math.remainder(pose[2] - other[2], math.tau))


def within(pose: Pose, other: Pose, tolerance: tuple[float, float]) -> bool:
    distance, angle = pose_error(pose, other)
    return distance <= tolerance[0] and angle <= tolerance[1]
