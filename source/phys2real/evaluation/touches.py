"""Whether anything touched an obstacle in a simulated step, or the object fell off the table, by the true poses.

Either ends its trial, so neither engine has to model what would follow it.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import Pusher
from phys2real.task.surroundings import Layout, TablePolygon

TOUCHED = "touched"
FELL = "fell"
"""Why such trials stopped."""


class Touches:
    """There is one of the `layouts` for each table."""

    def __init__(self, obj: PushObject, pusher: Pusher, layouts: Sequence[Layout]) -> None:
        self.layouts = layouts
        self._footprint = np.array(obj.footprint)
        self._rod_radius = pusher.radius
        self._has_any = np.array(list(map(bool, layouts)))
        solids = {
            layout: [
                shapely.union_all([shapely.Polygon(each.polygon) for each in layout]),
                shapely.union_all([shapely.Polygon(each.keep_out(pusher)) for each in layout]),
            ]
            for layout in set(layouts)
        }
        self._for_object, self._for_pusher = np.array([solids[layout] for layout in layouts]).T
        shapely.prepare([self._for_object, self._for_pusher])

    def find(self, trail: Array, is_checked: np.ndarray) -> np.ndarray:
        """The indices of the checked tables (n,) whose `trail` (n, k, 5), of the pose and the rod, touches."""
        tables = np.flatnonzero(is_checked & self._has_any)
        if len(tables) == 0:
            return tables
        outlines = shapely.polygons(to_base_frame(self._footprint, trail[tables, :, None, :3]))
        by_object = shapely.intersects(self._for_object[tables, None], outlines).any(axis=1)
        ways = shapely.linestrings(trail[tables, :, 3:])
        return tables[by_object | (shapely.distance(self._for_pusher[tables], ways) <= self._rod_radius)]


def find_falls(table: TablePolygon, coms: Array, trail: Array, is_checked: np.ndarray) -> np.ndarray:
    """The indices of the checked tables (n,) whose true centre of mass left the table's polygon along the `trail`.

    `coms` (n, 2) are in the object's frame, and `trail` is as in `Touches.find`.
    """
    if not table:
        return np.zeros(0, int)
    points = to_base_frame(coms[:, None], trail[..., :3])
    is_on_table = shapely.contains_xy(shapely.Polygon(table), points[..., 0], points[..., 1]).all(axis=1)
    return np.flatnonzero(is_checked & ~is_on_table)
