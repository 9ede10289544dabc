"""The rod's own way to the object, where an obstacle stands between them."""

import numpy as np
from scipy import ndimage

from phys2real.control.routing.chart import PIXELS_IN_CELL, Chart
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.poses import length, to_base_frame

FAR = 0.06
"""A rod that is nearer the object than this [m] is left to the policy."""


def detour(chart: Chart, pose: Array, rod: Array, max_step: float) -> Array | None:
    """The rod's next target (2,) on its way to an object whose centroid is at `pose` (3,).

    It is None if the rod is near the object, has a straight way there, or has no way.
    """
    if not chart.obstacles:
        return None
    rim = to_base_frame(chart.rim, pose)
    apart = length(rim - rod)
    if apart.min() < FAR or chart.distance(np.linspace(rod, rim[apart.argmin()], 64)).min() > chart.rod_radius:
        return None
    cell = PIXELS_IN_CELL * chart.pixel
    shape = chart.millimetres[::PIXELS_IN_CELL, ::PIXELS_IN_CELL].shape
    centres = chart.corner + cell * np.moveaxis(np.indices(shape), 0, -1)
    is_open = chart.workspace_pixels[::PIXELS_IN_CELL, ::PIXELS_IN_CELL].copy()
    is_open &= chart.distance(centres) >= chart.rod_radius + 2 * ROD_MARGIN

    # A wave spreads from the object until it meets the rod, which then heads for the oldest part that it can see.
    from_rod = length(centres - rod)
    is_near = is_open & (from_rod <= 2 * cell)
    reached = is_open & (length(centres - pose[:2]) <= chart.radius) & ~is_near
    waves = [reached]
    while not (reached & is_near).any():
        reached = ndimage.binary_dilation(reached, mask=is_open)
        if reached.sum() == waves[-1].sum():
            return None
        waves.append(reached)
    within_a_step = waves[-1 - int(max_step / cell) :]
    ends = np.array([centres[wave][from_rod[wave].argmin()] for wave in within_a_step if wave.any()])
    is_in_sight = chart.distance(np.linspace(rod, ends, 9)[1:]).min(axis=0) >= chart.rod_radius + ROD_MARGIN
    return ends[is_in_sight.argmax() if is_in_sight.any() else -1]
