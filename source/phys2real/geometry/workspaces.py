"""Keeping the rod in its workspace: a sector of a ring around the robot's base, centred on +x.

A workspace is (..., 3): the ring's inner and outer radius [m], and the sector's half angle [rad].
"""

from phys2real.geometry.arrays import AnyArray, library
from phys2real.geometry.poses import dot, length, limit_length, polar

ROUNDING_MARGIN = 1e-6
"""Keeps results in float32 on the inside of every limit [m, rad]."""


def clamp_to_workspace(point: AnyArray, workspace: AnyArray) -> AnyArray:
    """The point (..., 2), turned about the base into the sector and moved radially into the ring."""
    xp = library(point)
    inner = workspace[..., 0] + ROUNDING_MARGIN
    outer = workspace[..., 1] - ROUNDING_MARGIN
    half_angle = workspace[..., 2] - ROUNDING_MARGIN
    reach = xp.minimum(xp.maximum(length(point), inner), outer)
    bearing = xp.minimum(xp.maximum(xp.arctan2(point[..., 1], point[..., 0]), -half_angle), half_angle)
    return polar(reach, bearing)


def limited_target(rod: AnyArray, move: AnyArray, workspace: AnyArray, max_step: float) -> AnyArray:
    """Where a move (..., 2) takes the rod, once it is cut to `max_step` [m] and kept in the workspace."""
    target = rod + limit_length(move, max_step - 4 * ROUNDING_MARGIN)
    # Sliding along the inner circle's tangent keeps the step short; pushing out radially would lengthen it.
    outward = rod / length(rod)[..., None]
    intrusion = (workspace[..., 0] - dot(target, outward)).clip(min=0.0)
    return clamp_to_workspace(target + outward * intrusion[..., None], workspace)
