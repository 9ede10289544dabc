"""Where a calibration's touches are made: the spots around the object, and its places on the table."""

import math

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, dot
from phys2real.hardware.cell import Cell
from phys2real.objects.model import PushObject

SPOTS = 4
"""How many spots around the object are touched in each place."""
_CANDIDATES = 240
_STRAIGHT_SPAN = 0.012  # the outline should run straight for this far on either side of a spot [m]
_MAX_BEND = 0.001  # [m]
_MAX_BEARING = 0.6  # [rad]
_MIN_REACH_OFFSET = 0.07  # of the near and the far places from the workspace's middle [m]


def touch_spots(obj: PushObject, rod_radius: float) -> Array:
    """Where the rod's axis should stand (SPOTS, 2), in the object's frame.

    The spots keep away from corners, and pin the pose down best: they are a D-optimal design, found by exchange.
    """
    path = shapely.Polygon(obj.outline).buffer(rod_radius).exterior
    distances = np.linspace(0, path.length, _CANDIDATES, endpoint=False)

    def points_at(shift: float) -> Array:
        return shapely.get_coordinates(path.interpolate((distances + shift) % path.length))

    candidates = points_at(0.0)
    before = points_at(-_STRAIGHT_SPAN)
    after = points_at(_STRAIGHT_SPAN)
    tangents = (after - before) / np.linalg.norm(after - before, axis=1, keepdims=True)
    bend = np.linalg.norm(before + after - 2 * candidates, axis=1)
    is_straight = bend <= max(_MAX_BEND, float(np.median(bend)))

    # What a touch measures of a shift and a turn of the object, and of an error in the rod's size. With that last
    # column the spots come to oppose each other, so that such an error shows in the gaps and does not shift the fit.
    tangent_x, tangent_y = tangents.T
    lever = dot(candidates, tangents) / obj.radius
    sensitivities = np.column_stack([tangent_y, -tangent_x, lever, np.ones(_CANDIDATES)])

    chosen = list(range(0, _CANDIDATES, _CANDIDATES // SPOTS))
    for _ in range(5 * SPOTS):  # swap the oldest for the one that adds most to the rest
        chosen.pop(0)
        information = sensitivities[chosen].T @ sensitivities[chosen] + 0.01 * np.eye(4)
        variances = np.einsum("ni,ij,nj->n", sensitivities, np.linalg.inv(information), sensitivities)
        chosen.append(int(np.argmax(np.where(is_straight, variances, 0.0))))
    return candidates[sorted(chosen)]


def places(cell: Cell, obj: PushObject) -> dict[str, Pose]:
    """Four poses that span the workspace, with room for the rod all around, named as the robot sees them."""
    workspace = cell.workspace
    middle = (workspace.inner + workspace.outer) / 2
    offset = max((workspace.outer - workspace.inner) / 2 - obj.radius, _MIN_REACH_OFFSET)
    near = middle - offset
    far = middle + offset
    bearing = min(_MAX_BEARING, 0.6 * workspace.half_angle)

    def pose(reach: float, bearing: float, yaw: float) -> Pose:
        return reach * math.cos(bearing), reach * math.sin(bearing), yaw

    # The yaw changes only from side to side, or a marker far from the object's origin could undo the spread.
    return {
        "near left": pose(near, bearing, 0.0),
        "far left": pose(far, bearing, 0.0),
        "far right": pose(far, -bearing, math.pi),
        "near right": pose(near, -bearing, math.pi),
    }
