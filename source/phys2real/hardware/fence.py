"""Where obstacles forbid the rod's axis to be. Like `safety`, it keeps its own geometry, apart from the planner's."""

import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.objects import hand
from phys2real.objects.pusher import Pusher
from phys2real.task.obstacles import FOREARM_CLEARANCE, HEIGHT_MARGIN, Layout, Obstacle, reaches_forearm
from phys2real.task.workspace import Workspace

FENCE_MARGIN = 0.003
"""The pusher, and the wrist beside a tall obstacle, is commanded no nearer to it than this [m]."""
SWEPT_BY_ARM = (("shoulder", 0.13, 0.15), ("elbow", 0.3, 0.28))
"""Wherever the rod is, these parts may swing above this z, and within this distance of the base's axis [m]."""
_FAR = 100.0


class Fence:
    """The zone around each obstacle; and behind one that the forearm could meet, as seen from the base."""

    def __init__(self, obstacles: Layout, pusher: Pusher) -> None:
        self._zone = shapely.union_all([forbidden_zone(obstacle, pusher) for obstacle in obstacles])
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


def forbidden_zone(obstacle: Obstacle, pusher: Pusher) -> shapely.Polygon:
    """Where the pusher's axis may not be while its tip is below the obstacle's top."""
    reach = max(pusher.reach(obstacle.top + HEIGHT_MARGIN), pusher.radius)
    zone = shapely.Polygon(obstacle.polygon).buffer(reach + FENCE_MARGIN, quad_segs=32)
    if not reaches_forearm(obstacle, pusher):
        return zone
    corners = shapely.get_coordinates(zone)
    return shapely.multipoints(np.vstack([corners, _FAR * corners])).convex_hull


def hazard_heights(pusher: Pusher) -> tuple[float, float]:
    """The greatest height [m] of an obstacle that the wrist, or the palm, passes over; and the same for the forearm."""
    wrist = hand.PALM_HEIGHT if pusher.kind == "hand" else pusher.length
    below = HEIGHT_MARGIN + 1e-4
    return round(wrist - below, 4), round(pusher.length + FOREARM_CLEARANCE - below, 4)


def obstacles_in_reach(obstacles: Layout, pusher: Pusher, workspace: Workspace) -> list[Obstacle]:
    """Those that the arm could meet with its pusher in the workspace. A camera stand beside the table is not one."""
    region = workspace.region
    return [obstacle for obstacle in obstacles if forbidden_zone(obstacle, pusher).intersects(region)]


def require_room_at_base(obstacles: Layout, table_height: float) -> None:
    """Refuse an obstacle that the shoulder or the elbow could swing into. `table_height` is the table's z [m]."""
    for obstacle in obstacles:
        outline = shapely.Polygon(obstacle.polygon)
        for part, lowest, reach in SWEPT_BY_ARM:
            if table_height + obstacle.top > lowest and outline.distance(shapely.Point(0, 0)) < reach:
                raise InputError(
                    f"The arm's {part} could hit the obstacle at {place_of(obstacle)}. Keep what is over "
                    f"{100 * (lowest - table_height):.0f} cm high at least {100 * reach:.0f} cm from the base's axis."
                )


def place_of(obstacle: Obstacle) -> str:
    """Its middle, as words."""
    return "({:z.2f}, {:z.2f})".format(*shapely.Polygon(obstacle.polygon).centroid.coords[0])
