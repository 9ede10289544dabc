"""Route planning: Dijkstra's algorithm over a grid of object poses, with cells of 1.25 cm and 7.5°.

The search runs backwards from the goal and covers every pose, so an object that strays gets a new route at no further
cost. A move costs more the closer it passes to an obstacle, the table's edge or the workspace's edge. A move is not
allowed if the pusher has no room behind the object to make it. Poses are those of the object's centroid.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from phys2real.control.routing.clearance import PIXELS_IN_CELL, ClearanceMap, signed_distance_to
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.outlines import first_exit
from phys2real.geometry.poses import length, rotate, wrap

YAWS = 48
"""The number of yaws in the finest grid."""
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

type Node = tuple[int, int, int]


class NoRouteError(InputError):
    """The object cannot be taken to its goal without touching an obstacle or falling off the table."""


class BlockedByObstacleError(NoRouteError):
    """There is no route, and an obstacle is among the causes."""


class PoseGrid:
    """The poses that routes are made of. A node is the index (x, y, yaw) of one."""

    def __init__(self, clearance: ClearanceMap) -> None:
        self.clearance = clearance
        yaws = YAWS // clearance.coarseness
        self._origin = np.array([*clearance.workspace.region.bounds[:2], 0.0])
        self.spacing = np.array([PIXELS_IN_CELL * clearance.pixel] * 2 + [math.tau / yaws])
        rows, columns = (
            (size - 2 * clearance.border - 1) // PIXELS_IN_CELL + 1 for size in clearance.millimetres.shape
        )
        self.shape: Node = (rows, columns, yaws)
        self.yaws = self.spacing[2] * np.arange(yaws)

    def poses(self, nodes: ArrayLike) -> Array:
        """Return the poses (..., 3) of nodes (..., 3)."""
        return self._origin + self.spacing * nodes

    @property
    def centres(self) -> Array:
        """(x, y, 2): the position of each cell."""
        return self._origin[:2] + self.spacing[:2] * np.moveaxis(np.indices(self.shape[:2]), 0, -1)

    def depth_in(self, area: shapely.Geometry) -> Array:
        """Return how far inside an area each cell (x, y) lies [m]. It is negative outside."""
        return _depth_in(area, self.centres.tobytes()).reshape(self.shape[:2])

    def node(self, pose: Array) -> Node:
        """Return the node that is nearest to a pose (3,)."""
        x, y, yaw = np.rint((pose - self._origin) / self.spacing).astype(int)
        return np.clip(x, 0, self.shape[0] - 1), np.clip(y, 0, self.shape[1] - 1), yaw % self.shape[2]

    def joined(self, pose: Array, is_usable: np.ndarray, cells: int = _JOINING_CELLS) -> list[Node]:
        """Return a few usable nodes that can be reached from a pose in a straight line, the nearest first.

        Args:
            pose: The pose (3,).
            is_usable: A mask (x, y, yaw) of the nodes.
            cells: The nodes are less than this many of the finest cells away.
        """
        span = math.ceil(cells / self.clearance.coarseness)
        nearby = np.indices((2 * span + 1,) * 3).reshape(3, -1).T - span
        nodes = np.rint((pose - self._origin) / self.spacing).astype(int) + nearby
        nodes = nodes[((nodes[:, :2] >= 0) & (nodes[:, :2] < self.shape[:2])).all(axis=1)]
        nodes[:, 2] %= self.shape[2]
        nodes = nodes[is_usable[tuple(nodes.T)]]
        poses = self.poses(nodes)
        apart = separation(poses, pose, self.clearance.lever)
        tried = apart.argsort()[: min(cells**2, np.sum(apart < cells * self.spacing[0] / self.clearance.coarseness))]
        # The way must not lead through a thin wall. It may begin within a pixel or two of one.
        gaps = self.clearance.obstacle_gap(straight_way(pose, poses[tried]))
        has_left = np.logical_or.accumulate(gaps > 0, axis=1) | (
            np.linspace(0, 1, gaps.shape[1]) * apart[tried, None] > 0.01
        )
        is_clear = ((gaps > 0) | ~has_left).all(axis=1)
        return list(map(tuple, nodes[tried[is_clear]].tolist()))

    def entries(self, start: Array, is_usable: np.ndarray, is_free: np.ndarray) -> list[Node]:
        """Like `joined`, for an object's start. One that lies too near to a hazard may go farther to join the grid.

        Args:
            start: The pose (3,).
            is_usable: A mask (x, y, yaw) of the nodes that may be joined.
            is_free: A mask (x, y, yaw) of the nodes at which the object may be.
        """
        nodes = self.joined(start, is_usable)
        if not nodes and (not is_free[self.node(start)] or self.clearance.gap(start) < ROUTE_GAP):
            return self.joined(start, is_usable, _ESCAPE_CELLS)
        return nodes

    def least_at(self, pixels: np.ndarray, offsets: Array) -> np.ndarray:
        """For each node, return the least of the pixels at that yaw's `offsets` (yaws, k, 2) from the cell [m]."""
        # Pixels that are a cell apart are put side by side in memory, which makes each offset a plain copy.
        padded = np.pad(pixels, [(0, -size % PIXELS_IN_CELL) for size in pixels.shape], mode="edge")
        phases = padded.reshape(len(padded) // PIXELS_IN_CELL, PIXELS_IN_CELL, -1, PIXELS_IN_CELL).transpose(1, 3, 0, 2)
        windows = sliding_window_view(phases.copy(), self.shape[:2], axis=(2, 3))
        cells, phase = np.divmod(
            self.clearance.border + np.rint(offsets / self.clearance.pixel).astype(int), PIXELS_IN_CELL
        )
        return np.stack([windows[*within.T, *at.T].min(axis=0) for within, at in zip(phase, cells, strict=True)], -1)

    def gaps(self, millimetres: np.ndarray, points: Array) -> Array:
        """The least distance [m] in a distance field of the object's `points` (k, 2), at each node (x, y, yaw)."""
        return self.least_at(millimetres, rotate(points, self.yaws[:, None])) / 1000


@lru_cache(maxsize=16)
def _depth_in(area: shapely.Geometry, centres: bytes) -> Array:
    """It is cached, since the grids of one workspace share their cells."""
    return -signed_distance_to(area, np.frombuffer(centres).reshape(-1, 2))


class Search(NamedTuple):
    """The cheapest routes between some nodes, the sources, and every node (x, y, yaw) of a grid."""

    cost: Array
    """The route's cost, in metres of travel in the open. It is infinite if there is no route."""
    towards_source: np.ndarray
    """The index in `_MOVES` of the step that leads towards the source, or `_ARRIVED`, or `_UNREACHED`."""


def nodes_to_source(towards_source: np.ndarray, node: Node) -> list[Node]:
    """Follow a `Search` from a node that it has reached to its source."""
    nodes = [node]
    while (move := towards_source[node]) != _ARRIVED:
        x, y, yaw = (node + _MOVES[move]).tolist()
        node = x, y, yaw % towards_source.shape[2]
        nodes.append(node)
    return nodes


class MoveGraph:
    """The moves that an object can be pushed through, between the nodes of a grid, and their costs."""

    def __init__(self, clearance: ClearanceMap) -> None:
        self.grid = PoseGrid(clearance)
        self.obstacle_gaps = self.grid.gaps(clearance.millimetres, clearance.rim)
        """(x, y, yaw): the object's distance from the nearest obstacle [m]."""
        self.price = self._price()
        """(x, y, yaw): the cost of one metre of travel. It is infinite where the object may not be."""
        self.is_free = np.isfinite(self.price)

    def search_to(self, goals: Sequence[Node]) -> Search:
        """Find the routes from every node to whichever of these free nodes is cheapest to reach."""
        return self._search(self._backwards, goals)

    def search_from(self, starts: Sequence[Node]) -> Search:
        """Find the routes to every node from whichever of these free nodes is cheapest."""
        return self._search(self._backwards.T, starts)

    def _price(self) -> Array:
        grid, clearance = self.grid, self.grid.clearance
        gap = wished_gap = self.obstacle_gaps
        if clearance.table:
            # Where there is room, all of the object stays on the table, in case the belief is wrong.
            wished_gap = np.minimum(gap, grid.gaps(clearance.edge_millimetres, clearance.rim) + ROUTE_GAP)
            gap = np.minimum(gap, grid.gaps(clearance.edge_millimetres, clearance.com_rim))
        inside = grid.depth_in(clearance.workspace.region)[..., None]
        cramped = (clearance.radius + 2 * clearance.pusher_radius + 0.01 - inside).clip(min=0.0) / COMFORTABLE_GAP
        nearness = np.square(COMFORTABLE_GAP / np.minimum(gap, wished_gap).clip(min=ROUTE_GAP))
        # The guard slows a push down in a tight place, so a long way round is worth taking.
        price = 1 + nearness + _TIGHTNESS * np.square(nearness) + 6 * np.square(cramped)
        return np.where((gap >= ROUTE_GAP) & (inside >= _EDGE_GAP), price, np.inf)

    def _can_push(self, rod_fits: np.ndarray, heading: Array) -> np.ndarray:
        """Whether the pusher fits behind the object at each node (x, y, yaw), to push it along the unit `heading`."""
        clearance = self.grid.clearance
        backwards = rotate(-heading, -self.grid.yaws)
        hull = shapely.get_coordinates(shapely.orient_polygons(clearance.hull))[:-1]
        depths = clearance.radius * first_exit(hull, np.zeros_like(backwards), clearance.radius * backwards)
        return self.grid.least_at(rod_fits, -heading * (depths[:, None, None] + clearance.pusher_radius))

    @cached_property
    def _numbers(self) -> np.ndarray:
        """(x, y, yaw): each free node's row in the graph, and -1 for the others."""
        numbers = np.full(self.grid.shape, -1, np.int32)
        numbers[self.is_free] = np.arange(self.is_free.sum())
        return numbers

    @cached_property
    def _backwards(self) -> sparse.csr_array:
        """The graph in which each free node has an edge to those that a move leads to it from."""
        clearance, is_free = self.grid.clearance, self.is_free
        count = int(is_free.sum())
        rod_fits = clearance.workspace_pixels & (clearance.millimetres >= 1000 * (clearance.pusher_radius + ROD_MARGIN))
        # No free node is on the grid's rim, so rolling wraps only the yaw.
        comes_from = np.empty((count, len(_MOVES)), np.int32)
        lengths = np.linalg.norm(_MOVES * self.grid.spacing * (1, 1, clearance.lever), axis=1)
        for index, move in enumerate(_MOVES):
            is_possible = is_free if move[2] else self._can_push(rod_fits, move[:2] / length(move[:2]))
            comes_from[:, index] = np.roll(np.where(is_possible, self._numbers, -1), move, axis=(0, 1, 2))[is_free]
        is_edge = comes_from >= 0
        costs = (self.price[is_free][:, None] * lengths)[is_edge]
        starts = np.concatenate([[0], is_edge.sum(axis=1).cumsum()])
        return sparse.csr_array((costs, comes_from[is_edge], starts.astype(np.int32)), shape=(count, count))

    def _search(self, graph: sparse.sparray, sources: Sequence[Node]) -> Search:
        found = Search(np.full(self.grid.shape, np.inf), np.full(self.grid.shape, _UNREACHED, np.int8))
        if not sources:
            return found
        rows = [self._numbers[node] for node in sources]
        cost, previous, _ = dijkstra(graph, indices=rows, min_only=True, return_predecessors=True)
        flat = np.flatnonzero(self.is_free)
        moves = _moves_by_offset(self.grid.shape)[np.where(previous >= 0, flat[previous.clip(min=0)] - flat, 0)]
        found.cost[self.is_free] = cost
        found.towards_source[self.is_free] = np.where(np.isfinite(cost), moves, _UNREACHED)
        return found


def _moves_by_offset(shape: Node) -> np.ndarray:
    """A table from the change of a node's flat index, which may be negative, to the index of that move."""
    _, rows, yaws = shape
    table = np.full(2 * (rows + 2) * yaws, _ARRIVED, np.int8)
    table[_MOVES @ (rows * yaws, yaws, 1)] = np.arange(len(_MOVES))
    table[[yaws - 1, 1 - yaws]] = table[[-1, 1]]  # the yaw wraps
    return table


class RouteMap:
    """The cheapest routes from every pose of the grid to a goal."""

    def __init__(self, clearance: ClearanceMap, goals: Array) -> None:
        """Search for routes to whichever of the `goals` (k, 3) is cheapest to reach."""
        self.clearance = clearance
        graph = MoveGraph(clearance)
        self._grid, self._is_free = graph.grid, graph.is_free
        self._goals = {node: goal for goal in goals for node in self._grid.joined(goal, self._is_free)[:1]}
        self._next_move = graph.search_to(list(self._goals)).towards_source

    def trace(self, pose: Array) -> Array | None:
        """Return the route (k, 3) from near `pose` (3,) to the exact goal, with unwrapped yaws; or None."""
        entries = self._grid.entries(pose, self._next_move != _UNREACHED, self._is_free)
        if not entries:
            return None
        nodes = nodes_to_source(self._next_move, entries[0])
        route = np.vstack([self._grid.poses(nodes), self._goals[nodes[-1]]])
        route[:, 2] = np.unwrap(route[:, 2])
        return route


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
