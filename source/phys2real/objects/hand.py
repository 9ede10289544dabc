"""The Franka Hand with its stock fingers closed, as a pusher. Lengths are in metres.

The mass properties are those that Desk enters for the Hand. The sizes are measured on the meshes of Franka Robotics'
franka_description. The tip's frame is the flange's, moved along its z to the end of the fingers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.geometry.arrays import Array

MASS = 0.73
"""With the fingers [kg]."""
COM = (-0.01, 0.0, 0.03)
"""The centre of mass, in the flange's frame."""
MOMENTS_OF_INERTIA = (0.001, 0.0025, 0.0017)
"""About the centre of mass, along the flange's axes [kg m²]."""
MOUNTING_YAW = -math.pi / 4
"""The Hand is turned by this about the flange's z [rad]."""
LENGTH = 0.1123
"""From the flange to the end of the fingers."""
GRASP_DEPTH = 0.1034
"""From the flange to the middle of the fingers' pads, where Desk puts the end effector's frame."""
RADIUS = 0.023
"""The radius of the disc that stands for the fingers in the plane. It has the perimeter of their widest section, since
a disc that is too small costs a policy more than one that is too large."""


class Section(NamedTuple):
    """A rectangle across the Hand's axis, `height` above the tip. Its width is along the fingers' travel."""

    height: float
    thickness: float
    width: float

    @property
    def corners(self) -> Array:
        """(4, 3), in the tip's frame."""
        signs = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
        unturned = (self.thickness * signs.real + 1j * self.width * signs.imag) / 2
        turned = unturned * np.exp(1j * MOUNTING_YAW)
        return np.column_stack([turned.real, turned.imag, np.full(4, -self.height)])


FINGERTIPS = (
    Section(0.0, 0.018, 0.0288),
    Section(0.0171, 0.018, 0.0288),
)
FINGERS = (
    FINGERTIPS[-1],
    Section(0.0199, 0.0184, 0.0336),
    Section(0.0348, 0.021, 0.0506),
    Section(0.0463, 0.021, 0.0506),
)
PALM = (
    Section(FINGERS[-1].height, 0.024, 0.188),
    Section(0.0514, 0.036, 0.2),
    Section(LENGTH, 0.064, 0.208),
)
PARTS = {"fingertips": FINGERTIPS, "fingers": FINGERS, "palm": PALM}
"""Each part is the convex hull of its sections."""
PALM_HEIGHT = PALM[0].height
"""From the tip up to the palm's underside."""
OUT_OF_ROUND = RADIUS - FINGERTIPS[0].thickness / 2
"""The fingers touch an object up to this far from where the disc of `RADIUS` would: with their flat side."""
_BELOW_PALM = (FINGERTIPS[0], *FINGERS)


def corners(part: Sequence[Section]) -> Array:
    """The corners (n, 3) of one of `PARTS`, in the tip's frame."""
    return np.concatenate([section.corners for section in part])


def reach(height: float) -> float:
    """How far from its axis the Hand sticks out, between its tip and `height` above that."""
    if height > PALM_HEIGHT:
        return math.hypot(PALM[-1].thickness, PALM[-1].width) / 2
    heights, thicknesses, widths = np.array(_BELOW_PALM).T
    return math.hypot(np.interp(height, heights, thicknesses), np.interp(height, heights, widths)) / 2


def lowest_point(robot_from_tip: Array) -> float:
    """The least z of the fingertips in the base frame, with the tip at this pose (4, 4)."""
    return float(_in_base_frame(FINGERTIPS[0].corners, robot_from_tip)[:, 2].min())


def finger_shadow(robot_from_tip: Array, top: float) -> shapely.Polygon:
    """What the fingers cover from above, of their part below z = `top`, with the tip at this pose (4, 4).

    That is what meets the side of an object whose top is there. The Hand must point down, within 45°.
    """
    edges = _in_base_frame(np.stack([section.corners for section in _BELOW_PALM], axis=1), robot_from_tip)
    points = []
    for x, y, z in edges.transpose(0, 2, 1):
        cut = np.minimum(z, top)
        points.append(np.column_stack([np.interp(cut, z, x), np.interp(cut, z, y)]))
    return shapely.Polygon(shapely.MultiPoint(np.concatenate(points)).convex_hull)


def _in_base_frame(points: Array, robot_from_tip: Array) -> Array:
    return points @ robot_from_tip[:3, :3].T + robot_from_tip[:3, 3]
