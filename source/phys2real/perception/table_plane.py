"""The table's top, as a plane in the robot's base frame."""

from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array

MIDDLE = (0.5, 0.0)
"""Where a table's height is stated [m]."""
MAX_SLOPE = 0.035
"""The steepest table that the rod follows, along each axis: 2°."""
_TOUCH_SIGMA = 0.0005
_REWEIGHTINGS = 20


class Table(NamedTuple):
    """Its z at `MIDDLE` [m], and how much it rises with each metre along x and y."""

    height: float
    slope: tuple[float, float] = (0.0, 0.0)

    def height_at(self, point: Array) -> float:
        """Its z [m] under a point (2,) or (3,)."""
        return float(self.height + np.dot(self.slope, np.subtract(point[:2], MIDDLE)))


def fit_table(points: Array) -> Table:
    """The plane through points (n, 3). A few that hovered above it hardly count."""
    terms = np.column_stack([np.ones(len(points)), points[:, :2] - MIDDLE])
    heights = points[:, 2]
    weights = np.ones(len(points))
    for _ in range(_REWEIGHTINGS):
        plane, *_ = np.linalg.lstsq(terms * weights[:, None], heights * weights)
        weights = 1 / np.hypot(_TOUCH_SIGMA, terms @ plane - heights)  # a Cauchy loss
    height, slope_x, slope_y = plane.tolist()
    return Table(height, (slope_x, slope_y))
