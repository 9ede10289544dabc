"""Where obstacles forbid the rod's axis to be. Like `safety`, it keeps its own geometry, apart from the planner's."""

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.objects.pusher import Pusher
from phys2real.task.obstacles import HEIGHT_MARGIN, Layout, reaches_forearm

FENCE_MARGIN = 0.003
"""The pusher, and the wrist beside a tall obstacle, is commanded no nearer to it than this [m]."""
_FAR = 100.0


class Fence:
    """The zone around each obstacle; and behind one that the forearm could meet, as seen from the base."""

    def __init__(self, obstacles: Layout, pusher: Pusher) -> None:
        zones = []
        for obstacle in obstacles:
            reach = max(pusher.reach(obstacle.top + HEIGHT_MARGIN), pusher.radius)
            zone = shapely.Polygon(obstacle.polygon).buffer(reach + FENCE_MARGIN, quad_segs=32)
            if reaches_forearm(obstacle, pusher):
                corners = shapely.get_coordinates(zone)
                zone = shapely.multipoints(np.vstack([corners, _FAR * corners])).convex_hull
            zones.append(zone)
        self._zone = shapely.union_all(zones)
        self._rim = self._zone.buffer(1e-6).boundary
        shapely.prepare(self._zone)

    def forbids(self, point: Array, margin: float = 0.0) -> bool:
        """Whether the point (2,) is in the zone, or within `margin` [m] of it."""
        return bool(shapely.dwithin(self._zone, shapely.Point(point), margin))

    def slid_out(self, point: Array) -> Array:
        """The point (2,) itself if it is allowed, and else the nearest that is."""
        if not self.forbids(point):
            return point
        return np.array(shapely.shortest_line(self._rim, shapely.Point(point)).coords[0])
