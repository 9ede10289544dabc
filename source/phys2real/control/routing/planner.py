"""Route planning: Dijkstra's algorithm over a grid of object poses, with cells of 1.25 cm and 7.5°.

The search runs backwards from the goal and covers every pose, so an object that strays gets a new route at no further
cost. A move costs more the closer it passes to an obstacle, the table's edge or the workspace's edge. A move is not
allowed if the pusher has no room behind the object to make it. Poses are those of the object's centroid.
"""

import math
from functools import lru_cache

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from phys2real.control.routing.clearance import PIXELS_IN_CELL, ClearanceMap
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.outlines import first_exit
from phys2real.geometry.poses import length, rotate, wrap

YAWS = 48
"""The number of yaws in the grid."""
ROUTE_GAP = 0.016
"""A route keeps the object this far from every obstacle, and its centre of mass from the table's edge [m]."""
COMFORTABLE_GAP = 0.05
"""At this gap a move costs about twice what it does in the open [m]."""
_TIGHTNESS = 0.15
_EDGE_GAP = 0.02
"""The centroid stays this far inside the workspace [m]."""
_JOINING_CELLS = 3
"""A start or a goal is joined to a pose of the grid that is less than this many cells and yaws away."""
_ESCAPE_CELLS = 7
"""The same limit for a pose with no free neighbour, as when an obstacle was put down beside the object."""
_MOVES = np.array([(x, y, 0) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y] + [(0, 0, -1), (0, 0, 1)])
_UNREACHED = -1
_ARRIVED = len(_MOVES)
_YAW_STEP = math.tau / YAWS


class NoRouteError(InputError):
    """The object cannot be taken to its goal without touching an obstacle or falling off the table."""


class BlockedByObstacleError(NoRouteError):
    """There is no route, and an obstacle is among the causes."""


class RouteMap:
    """The cheapest routes from every pose of the grid to a goal."""

    def __init__(self, clearance: ClearanceMap, goals: Array) -> None:
        """Search for routes to whichever of the `goals` (k, 3) is cheapest to reach."""
        self.clearance = clearance
        self._origin = np.array([*(clearance.corner + clearance.border * clearance.pixel), 0.0])
        self._spacing = np.array([PIXELS_IN_CELL * clearance.pixel] * 2 + [_YAW_STEP])
        self._cells = (np.array(clearance.millimetres.shape) - 2 * clearance.border - 1) // PIXELS_IN_CELL + 1
        price = self._price()
        self._is_free = np.isfinite(price)
        joined = ((self._nearest(goal, self._is_free, _JOINING_CELLS), goal) for goal in goals)
        self._goals = {node: goal for node, goal in joined if node is not None}
        self._next_move = self._search(price)

    def trace(self, pose: Array) -> Array | None:
        """Return the route (k, 3) from near `pose` (3,) to the exact goal, with unwrapped yaws; or None."""
        is_reached = self._next_move != _UNREACHED
        node = self._nearest(pose, is_reached, _JOINING_CELLS)
        if node is None and (not self._is_free[self._cell(pose)] or self.clearance.gap(pose) < ROUTE_GAP):
            node = self._nearest(pose, is_reached, _ESCAPE_CELLS)
        if node is None:
            return None
        nodes = [node]
        while (move := self._next_move[node]) != _ARRIVED:
            x, y, yaw = (node + _MOVES[move]).tolist()
            node = x, y, yaw % YAWS
            nodes.append(node)
        route = np.vstack([self._origin + self._spacing * nodes, self._goals[node]])
        route[:, 2] = np.unwrap(route[:, 2])
        return route

    def _cell(self, pose: Array) -> tuple[int, int, int]:
        x, y, yaw = np.rint((pose - self._origin) / self._spacing).astype(int)
        return np.clip(x, 0, self._cells[0] - 1), np.clip(y, 0, self._cells[1] - 1), yaw % YAWS

    def _nearest(self, pose: Array, is_usable: np.ndarray, cells: int) -> tuple[int, int, int] | None:
        """Return the nearest usable grid pose within `cells` cells that can be reached in a straight line."""
        nearby = np.indices((2 * cells + 1,) * 3).reshape(3, -1).T - cells
        nodes = np.rint((pose - self._origin) / self._spacing).astype(int) + nearby
        nodes = nodes[((nodes[:, :2] >= 0) & (nodes[:, :2] < self._cells)).all(axis=1)]
        nodes[:, 2] %= YAWS
        nodes = nodes[is_usable[tuple(nodes.T)]]
        poses = self._origin + self._spacing * nodes
        apart = separation(poses, pose, self.clearance.lever)
        tried = apart.argsort()[: min(cells**2, np.sum(apart < cells * self._spacing[0]))]
        # The way must not lead through a thin wall. It may begin within a pixel or two of one.
        gaps = self.clearance.obstacle_gap(straight_way(pose, poses[tried]))
        has_left = np.logical_or.accumulate(gaps > 0, axis=1) | (
            np.linspace(0, 1, gaps.shape[1]) * apart[tried, None] > 0.01
        )
        is_clear = ((gaps > 0) | ~has_left).all(axis=1)
        return tuple(nodes[tried[is_clear.argmax()]].tolist()) if is_clear.any() else None

    def _least_at(self, pixels: np.ndarray, offsets: Array) -> np.ndarray:
        """For each grid pose, return the least of the pixels at that yaw's `offsets` (yaws, k, 2) from the cell [m]."""
        # Pixels that are a cell apart are put side by side in memory, which makes each offset a plain copy.
        padded = np.pad(pixels, [(0, -size % PIXELS_IN_CELL) for size in pixels.shape], mode="edge")
        phases = padded.reshape(len(padded) // PIXELS_IN_CELL, PIXELS_IN_CELL, -1, PIXELS_IN_CELL).transpose(1, 3, 0, 2)
        windows = sliding_window_view(phases.copy(), tuple(self._cells), axis=(2, 3))
        cells, phase = np.divmod(
            self.clearance.border + np.rint(offsets / self.clearance.pixel).astype(int), PIXELS_IN_CELL
        )
        return np.stack([windows[*within.T, *at.T].min(axis=0) for within, at in zip(phase, cells, strict=True)], -1)

    def _gaps(self, millimetres: np.ndarray, rim: Array) -> Array:
        """The least distance [m] of the points `rim` (k, 2) of the object, at each pose (x, y, yaw)."""
        return self._least_at(millimetres, rotate(rim, _YAW_STEP * np.arange(YAWS)[:, None])) / 1000

    def _price(self) -> Array:
        """Return the cost of one metre of travel at each grid pose. It is infinite where the object may not be."""
        clearance = self.clearance
        gap = wished_gap = self._gaps(clearance.millimetres, clearance.rim)
        if clearance.table:
            # Where there is room, all of the object stays on the table, in case the belief is wrong.
            wished_gap = np.minimum(gap, self._gaps(clearance.edge_millimetres, clearance.rim) + ROUTE_GAP)
            gap = np.minimum(gap, self._gaps(clearance.edge_millimetres, clearance.com_rim))
        centres = shapely.points(self._origin[:2] + self._spacing[:2] * np.moveaxis(np.indices(self._cells), 0, -1))
        region = clearance.workspace.region
        inside = (shapely.distance(region.exterior, centres) * shapely.contains(region, centres))[..., None]
        cramped = (clearance.radius + 2 * clearance.pusher_radius + 0.01 - inside).clip(min=0.0) / COMFORTABLE_GAP
        nearness = np.square(COMFORTABLE_GAP / np.minimum(gap, wished_gap).clip(min=ROUTE_GAP))
        # The guard slows a push down in a tight place, so a long way round is worth taking.
        price = 1 + nearness + _TIGHTNESS * np.square(nearness) + 6 * np.square(cramped)
        return np.where((gap >= ROUTE_GAP) & (inside >= _EDGE_GAP), price, np.inf)

    def _can_push(self, rod_fits: np.ndarray, heading: Array) -> np.ndarray:
        """Whether the pusher fits behind the object at each pose (x, y, yaw), to push it along the unit `heading`."""
        clearance = self.clearance
        backwards = rotate(-heading, -_YAW_STEP * np.arange(YAWS))
        hull = shapely.get_coordinates(shapely.orient_polygons(clearance.hull))[:-1]
        depths = clearance.radius * first_exit(hull, np.zeros((YAWS, 2)), clearance.radius * backwards)
        return self._least_at(rod_fits, -heading * (depths[:, None, None] + clearance.pusher_radius))

    def _search(self, price: Array) -> np.ndarray:
        """For each pose (x, y, yaw): the index of its next move, `_ARRIVED` or `_UNREACHED`."""
        clearance = self.clearance
        next_move = np.full(price.shape, _UNREACHED, np.int8)
        if not self._goals:
            return next_move
        is_free = self._is_free
        count = int(is_free.sum())
        number = np.full(price.shape, -1, np.int32)
        number[is_free] = np.arange(count)
        rod_fits = clearance.workspace_pixels & (clearance.millimetres >= 1000 * (clearance.pusher_radius + ROD_MARGIN))

        # The search runs backwards, so each pose has an edge to those that a move leads to it from. No free pose is on
        # the grid's rim, so rolling wraps only the yaw.
        comes_from = np.empty((count, len(_MOVES)), np.int32)
        lengths = np.linalg.norm(_MOVES * self._spacing * (1, 1, clearance.lever), axis=1)
        for index, move in enumerate(_MOVES):
            is_possible = is_free if move[2] else self._can_push(rod_fits, move[:2] / length(move[:2]))
            comes_from[:, index] = np.roll(np.where(is_possible, number, -1), move, axis=(0, 1, 2))[is_free]
        is_edge = comes_from >= 0
        costs = (price[is_free][:, None] * lengths)[is_edge]
        starts = np.concatenate([[0], is_edge.sum(axis=1).cumsum()])
        graph = sparse.csr_array((costs, comes_from[is_edge], starts.astype(np.int32)), shape=(count, count))
        goals = [number[node] for node in self._goals]
        cost, leads_to, _ = dijkstra(graph, indices=goals, min_only=True, return_predecessors=True)

        moves = (comes_from[leads_to.clip(min=0)] == np.arange(count)[:, None]).argmax(axis=1)
        next_move[is_free] = np.where(leads_to >= 0, moves, np.where(cost == 0, _ARRIVED, _UNREACHED))
        return next_move


@lru_cache(maxsize=256)
def plan_routes(clearance: ClearanceMap, goals: tuple[tuple[float, ...], ...]) -> RouteMap:
    """Return the `RouteMap` for these goal poses. Recent searches are cached."""
    return RouteMap(clearance, np.array(goals))


def separation(poses: Array, others: Array, lever: float) -> Array:
    """Return the distance (...) between poses, with the difference in yaw converted to a length [m].

    Args:
        poses: Poses (..., 3).
        others: Poses that broadcast against them.
        lever: The distance that one radian counts as [m].
    """
    return np.hypot(length(poses[..., :2] - others[..., :2]), lever * wrap(poses[..., 2] - others[..., 2]))


def straight_way(pose: Array, ends: Array, count: int = 12) -> Array:
    """Interpolate linearly between poses, turning the shorter way.

    Args:
        pose: The start (3,).
        ends: The ends (..., 3).
        count: The number of poses on each way, including its start and end.

    Returns:
        The poses (..., count, 3).
    """
    change = ends - pose
    change[..., 2] = wrap(change[..., 2])
    return pose + np.linspace(0, 1, count)[:, None] * change[..., None, :]
