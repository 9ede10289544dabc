"""Flying the pusher from one object to the next, over whatever lies between.

Seen from above, the way is straight, unless it must bend to stay in the workspace or to pass an obstacle that is too
tall to reach over. Seen from the side, it is a taut string over the heights that the tip must keep along that way. Each
target is worked out anew from where the pusher really is, so a pusher that lags cuts no corner.

Positions are in the robot's base frame [m], and z is the tip's height above the table.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.sparse.csgraph import dijkstra

from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import length, limit_length, polar
from phys2real.objects.pusher import OVERHEAD_MARGIN
from phys2real.runs.run import ConfiguredRun
from phys2real.task.surroundings import Obstacle, reaches_forearm

OVERHEAD = 0.012
"""The tip passes this far over everything [m]."""
BESIDE = 0.007
"""Below that, the pusher keeps this far from it sideways [m]."""
_RELEASE = 0.012
"""The pusher backs this far off an object as it starts to rise [m]."""
_SAMPLE = 0.003
_CORNER_ROOM = 0.02
_HEADINGS = polar(1.0, math.tau * np.arange(16) / 16)
_CLIMBS = np.linspace(-math.pi / 2, math.pi / 2, 61)


class _Zone(NamedTuple):
    """While the pusher's axis is within `reach` of `area`, the tip must be at `height` or above [m]."""

    area: shapely.Polygon
    reach: float
    height: float


class Airspace:
    """Where the pusher may fly.

    Args:
        run: Gives the pusher, the workspace and the longest step.
        bodies: Everything on the table.
        pushed: The one of them that the pusher lands beside, which its wrist is taken to pass over.
    """

    def __init__(self, run: ConfiguredRun, bodies: Sequence[Obstacle], pushed: Obstacle | None = None) -> None:
        pusher = run.settings.pusher
        self._floor = run.tip_clearance
        self._step = run.greatest_lead(run.settings.max_step) * (1 - 1e-6)
        self._has_foot = pusher.shape.has_foot
        self._zones = []
        self._workspace = run.workspace.region
        self._free: shapely.Geometry = self._workspace
        for body in bodies:
            area = shapely.Polygon(body.polygon)
            reach = pusher.reach(min(body.top, pusher.shape.overhang_height))
            self._zones.append(_Zone(area, reach + BESIDE, body.top + OVERHEAD))
            if body is pushed:
                continue
            if reaches_forearm(body, pusher):
                self._free = self._free.difference(
                    shapely.Polygon(body.keep_out(pusher)).buffer(pusher.radius + BESIDE / 2)
                )
            elif body.top + OVERHEAD_MARGIN > self._floor + pusher.shape.overhang_height + 1e-6:
                lowest = body.top + OVERHEAD - pusher.shape.overhang_height
                self._zones.append(_Zone(area, pusher.shape.overhang_reach + BESIDE / 2, lowest))

    def release(self, pusher: Array) -> Array:
        """Return the target (3,) with which a pusher at (3,) leaves the object that it has pushed.

        A foot may be under the object's overhang, so it rises only once it is clear.
        """
        here = pusher[:2]
        is_under = self._is_under(pusher)
        ends = np.vstack([here, here + (2 * _RELEASE if is_under else _RELEASE) * _HEADINGS])
        room = np.where(shapely.contains_xy(self._free, ends), self._room(ends, pusher[2]), -1.0)
        end = ends[room.argmax()]
        rise = 0.0 if is_under else math.sqrt(max(self._step**2 - length(end - here) ** 2, 0.0))
        return pusher + limit_length(np.append(end - here, rise), self._step)

    def rest_above(self, pusher: Array) -> Array:
        """Return the point (3,) over the pusher at (3,) at which it is higher than everything near it."""
        near = (zone.height for zone in self._zones if zone.area.dwithin(shapely.Point(pusher[:2]), zone.reach + 0.05))
        return np.append(pusher[:2], max(pusher[2], max(near, default=0.0)))

    def towards(self, pusher: Array, landing: Point) -> Array | None:
        """Return the next target (3,) from the pusher at (3,) to the table at `landing`, or None if there is no way."""
        if self._is_under(pusher):
            return self.release(pusher)
        corners = self._way(pusher[:2], np.array(landing))
        if corners is None:
            return None
        leg = corners[1] - corners[0]
        way = shapely.LineString(corners)
        along = np.linspace(0.0, way.length, math.ceil(way.length / _SAMPLE) + 1)
        heights = self._heights(
            shapely.line_interpolate_point(way, along) if way.length else shapely.points(corners[:1])
        )
        forward, z = _climb(along, heights, float(pusher[2]), self._floor, self._step, float(length(leg)))
        return np.append(pusher[:2] + forward * leg / length(leg), z)

    def is_clear(self, point: Point) -> bool:
        """Whether the pusher may come down to the table at this point."""
        return bool(self._heights(shapely.points([point]))[0] <= self._floor)

    def _heights(self, points: np.ndarray) -> Array:
        """The least height (k,) of the tip at each of the shapely points (k,)."""
        heights = np.full(len(points), self._floor)
        for zone in self._zones:
            heights = np.maximum(heights, zone.height * shapely.dwithin(zone.area, points, zone.reach))
        return heights

    def _room(self, places: Array, z: float) -> Array:
        """How far (k,) places (k, 2) are outside the zones that reach above the height z."""
        points = shapely.points(places)
        gaps = [shapely.distance(zone.area, points) - zone.reach for zone in self._zones if zone.height > z]
        return np.min(gaps, axis=0) if gaps else np.zeros(len(places))

    def _is_under(self, pusher: Array) -> bool:
        """Whether a foot near the table may be under an overhang, and can get farther out."""
        if not self._has_foot or pusher[2] > self._floor + 0.005:
            return False
        here, *around = self._room(np.vstack([pusher[:2], pusher[:2] + 2 * _RELEASE * _HEADINGS]), pusher[2])
        return bool(here < -BESIDE / 2 and max(around) > here + 0.002)

    def _way(self, start: Array, end: Array) -> Array | None:
        """The corners (k, 2) of the shortest way within the free part of the workspace, on a visibility graph."""
        outside = self._free.distance(shapely.Point(start))
        allowed = self._free.buffer(outside + 1e-4) if outside else self._free
        if allowed.covers(shapely.LineString([start, end])) or np.array_equal(start, end):
            return np.array([start, end])
        corners = shapely.get_coordinates(self._free.buffer(-_CORNER_ROOM, quad_segs=2).simplify(_CORNER_ROOM / 2))
        nodes = np.vstack([start, end, corners[length(corners - start) > _CORNER_ROOM / 2]])
        pairs = np.stack(np.broadcast_arrays(nodes[:, None], nodes[None]), axis=2)
        shapely.prepare(allowed)
        distances = length(nodes[:, None] - nodes) * shapely.covers(allowed, shapely.linestrings(pairs))
        _, following = dijkstra(distances, indices=1, return_predecessors=True)
        way = [0]
        while following[way[-1]] >= 0:
            way.append(following[way[-1]])
        return nodes[way] if way[-1] == 1 else None


def _climb(along: Array, heights: Array, z: float, floor: float, step: float, farthest: float) -> tuple[float, float]:
    """Return how far forward the next target lies, and its height [m].

    Args:
        along: The distances (k,) of samples along the way, from the pusher to the landing.
        heights: The least height (k,) of the tip at each.
        z: The tip's height now.
        floor: Its height when it has landed.
        step: The longest move.
        farthest: The distance to the way's next corner.
    """
    top = float(heights.max())
    if heights[0] > z + OVERHEAD / 2:
        return 0.0, z + min(step, top - z)
    forwards = np.minimum(step * np.cos(_CLIMBS), farthest)
    ends = np.clip(z + step * np.sin(_CLIMBS), floor, max(z, top))
    if math.hypot(farthest, z - floor) <= step:
        forwards, ends = np.append(forwards, farthest), np.append(ends, floor)
    # A tip that has sagged a little may go on, as long as it rises.
    needed = np.where(heights <= z + OVERHEAD / 2, np.minimum(heights, z), heights)
    passed = z + (ends - z)[:, None] * (along / forwards.clip(min=1e-9)[:, None]).clip(max=1.0)
    at_end = heights[np.searchsorted(along, forwards).clip(max=len(along) - 1)]
    is_safe = ((passed >= needed - 1e-9) | (along > forwards[:, None])).all(axis=1) & (ends >= at_end - 1e-9)
    if not is_safe.any():
        return 0.0, z + min(step, top - z)
    is_corner = np.append(np.diff(heights) < 0, False) | np.append(False, np.diff(heights) > 0)
    corners = [*zip(along[is_corner].tolist(), heights[is_corner].tolist(), strict=True), (float(along[-1]), floor)]
    choices = zip(forwards[is_safe].tolist(), ends[is_safe].tolist(), strict=True)
    return min(choices, key=lambda choice: _string_length(choice, corners))


def _string_length(start: Point, corners: Sequence[Point]) -> float:
    """The length of a taut string from `start` over the corners ahead, to the last. Each is (distance, height)."""
    hull = [start]
    for corner in [*(each for each in corners[:-1] if each[0] > start[0]), corners[-1]]:
        while len(hull) > 1 and _is_below(hull[-1], hull[-2], corner):
            hull.pop()
        hull.append(corner)
    return sum(map(math.dist, hull, hull[1:]))


def _is_below(point: Point, start: Point, end: Point) -> bool:
    return (end[0] - start[0]) * (point[1] - start[1]) <= (end[1] - start[1]) * (point[0] - start[0])
