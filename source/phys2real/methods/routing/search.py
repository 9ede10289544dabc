"""The cheapest way to a goal from every pose on a grid of x, y and yaw, by Dijkstra's algorithm.

A move costs more the nearer it passes to an obstacle or to the workspace's edge. One that leaves the rod no room behind
the object is not made. Poses are those of the object's centroid, as in `chart`.
"""

import math
from functools import lru_cache

import numpy as np
import shapely
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import ROD_MARGIN
from phys2real.geometry.outlines import first_exit
from phys2real.geometry.poses import length, rotate, wrap
from phys2real.methods.routing.chart import PIXELS_IN_CELL, Chart
from phys2real.task.goals import FREE

YAWS = 48
ROUTE_GAP = 0.016
"""A route keeps the object at least this far from every obstacle [m]."""
GOAL_GAP = 0.01
"""A goal must be this far from them [m]."""
_COMFORTABLE_GAP = 0.05
"""At this gap a move costs twice what it does in the open [m]."""
_EDGE_GAP = 0.02
"""The centroid stays this far inside the workspace [m]."""
_JOINING_CELLS = 3
"""A start or a goal is joined to a pose of the grid that is less than this many cells and yaws away."""
_MOVES = np.array([(x, y, 0) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y] + [(0, 0, -1), (0, 0, 1)])
_UNREACHED = -1
_ARRIVED = len(_MOVES)
_YAW_STEP = math.tau / YAWS
_NEARBY = np.indices((2 * _JOINING_CELLS + 1,) * 3).reshape(3, -1).T - _JOINING_CELLS


class NoRouteError(InputError):
    """The object cannot be taken to its goal without a touch."""


class RouteMap:
    """The routes from anywhere to one goal."""

    def __init__(self, chart: Chart, goals: Array) -> None:
        """Any of the `goals` (k, 3) will do."""
        self.chart = chart
        self._origin = np.array([*(chart.corner + chart.border * chart.pixel), 0.0])
        self._spacing = np.array([PIXELS_IN_CELL * chart.pixel] * 2 + [_YAW_STEP])
        self._cells = (np.array(chart.millimetres.shape) - 2 * chart.border - 1) // PIXELS_IN_CELL + 1
        price = self._price()
        joined = ((self._nearest(goal, np.isfinite(price)), goal) for goal in goals)
        self._goals = {node: goal for node, goal in joined if node is not None}
        self._next_move = self._search(price)

    def trace(self, pose: Array) -> Array | None:
        """The poses (k, 3) of the route from near `pose` to the goal itself, with no jump in yaw; None for no route."""
        node = self._nearest(pose, self._next_move != _UNREACHED)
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

    def route_from(self, start: Array) -> Array:
        """As `trace`, but a start that has no route is refused."""
        gaps = self.chart.exact_gaps(start)
        x, y, _ = self.chart.of_origin(start)
        if gaps.min() <= 0:
            raise NoRouteError(
                f"Obstacle {gaps.argmin() + 1} is over the object's start, at ({x:z.3f}, {y:z.3f}), or in a hollow of "
                "it. Move one of them."
            )
        route = self.trace(start)
        if route is None:
            raise NoRouteError(
                f"There is no route from ({x:z.3f}, {y:z.3f}) to the goal that keeps {100 * ROUTE_GAP:g} cm from the "
                "obstacles and leaves the pusher room. Move an obstacle, the object or the goal."
            )
        return route

    def _nearest(self, pose: Array, is_usable: np.ndarray) -> tuple[int, int, int] | None:
        nodes = np.rint((pose - self._origin) / self._spacing).astype(int) + _NEARBY
        nodes = nodes[((nodes[:, :2] >= 0) & (nodes[:, :2] < self._cells)).all(axis=1)]
        nodes[:, 2] %= YAWS
        nodes = nodes[is_usable[tuple(nodes.T)]]
        poses = self._origin + self._spacing * nodes
        apart = separation(poses, pose, self.chart.lever)
        for index in apart.argsort()[: min(8, np.sum(apart < _JOINING_CELLS * self._spacing[0]))]:
            if self.chart.gap(straight_way(pose, poses[index]))[1:].min() > 0:  # not beyond a thin wall
                return tuple(nodes[index].tolist())
        return None

    def _at(self, pixels: np.ndarray, offset: Array) -> np.ndarray:
        """The values (x, y) of the pixels that lie `offset` (2,) [m] from each cell's centre."""
        x, y = (self.chart.border + np.rint(offset / self.chart.pixel).astype(int)).tolist()
        return pixels[x::PIXELS_IN_CELL, y::PIXELS_IN_CELL][: self._cells[0], : self._cells[1]]

    def _price(self) -> Array:
        """What a metre costs at each pose (x, y, yaw). It is infinite where the object may not be."""
        chart = self.chart
        gaps = [
            np.min([self._at(chart.millimetres, point) for point in rotate(chart.rim, yaw)], axis=0)
            for yaw in _YAW_STEP * np.arange(YAWS)
        ]
        gap = np.stack(gaps, axis=-1) / 1000
        centres = shapely.points(self._origin[:2] + self._spacing[:2] * np.moveaxis(np.indices(self._cells), 0, -1))
        region = chart.workspace.region
        inside = (shapely.distance(region.exterior, centres) * shapely.contains(region, centres))[..., None]
        cramped = (chart.radius + 2 * chart.rod_radius + 0.01 - inside).clip(min=0.0) / _COMFORTABLE_GAP
        price = 1 + np.square(_COMFORTABLE_GAP / gap.clip(min=ROUTE_GAP)) + 6 * np.square(cramped)
        return np.where((gap >= ROUTE_GAP) & (inside >= _EDGE_GAP), price, np.inf)

    def _can_push(self, rod_fits: np.ndarray, heading: Array) -> np.ndarray:
        """Whether the rod fits behind the object at each pose (x, y, yaw), to push it along the unit `heading`."""
        chart = self.chart
        backwards = rotate(-heading, -_YAW_STEP * np.arange(YAWS))
        hull = shapely.get_coordinates(shapely.orient_polygons(chart.hull))[:-1]
        depths = chart.radius * first_exit(hull, np.zeros((YAWS, 2)), chart.radius * backwards)
        return np.stack([self._at(rod_fits, -heading * (depth + chart.rod_radius)) for depth in depths], axis=-1)

    def _search(self, price: Array) -> np.ndarray:
        """For each pose (x, y, yaw): the index of its next move, `_ARRIVED` or `_UNREACHED`."""
        chart = self.chart
        next_move = np.full(price.shape, _UNREACHED, np.int8)
        if not self._goals:
            return next_move
        is_free = np.isfinite(price)
        count = int(is_free.sum())
        number = np.full(price.shape, -1, np.int32)
        number[is_free] = np.arange(count)
        rod_fits = chart.workspace_pixels & (chart.millimetres >= 1000 * (chart.rod_radius + ROD_MARGIN))

        # The search runs backwards, so each pose has an edge to those that a move leads to it from. No free pose is on
        # the grid's rim, so rolling wraps only the yaw.
        comes_from = np.empty((count, len(_MOVES)), np.int32)
        lengths = np.linalg.norm(_MOVES * self._spacing * (1, 1, chart.lever), axis=1)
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
def plan_routes(chart: Chart, goal: tuple[float, ...], equal_yaws: int) -> RouteMap:
    """The routes to a `goal` pose of the object's origin, which so many yaws satisfy, as in `Scene.equal_yaws`."""
    count = YAWS if equal_yaws == FREE else min(equal_yaws, YAWS)
    turns = np.outer(np.arange(count), (0, 0, math.tau / count))
    goals = chart.of_centroid(goal + turns) if equal_yaws == FREE else chart.of_centroid(np.array(goal)) + turns
    gaps = np.array([chart.exact_gaps(each) for each in goals])
    is_clear = gaps.min(axis=1) >= GOAL_GAP
    if not is_clear.any():
        raise NoRouteError(
            f"Obstacle {gaps[0].argmin() + 1} is over the goal ({goal[0]:g}, {goal[1]:g}), or within "
            f"{100 * GOAL_GAP:g} cm of the object there. Move one of them."
        )
    return RouteMap(chart, goals[is_clear])


def separation(poses: Array, others: Array, lever: float) -> Array:
    """How far apart (...) poses are, with a turn counted by the `lever` [m]."""
    return np.hypot(length(poses[..., :2] - others[..., :2]), lever * wrap(poses[..., 2] - others[..., 2]))


def straight_way(pose: Array, ends: Array, count: int = 12) -> Array:
    """Poses (..., count, 3) from `pose` (3,) to each of `ends` (..., 3), by the shorter turn."""
    change = ends - pose
    change[..., 2] = wrap(change[..., 2])
    return pose + np.linspace(0, 1, count)[:, None] * change[..., None, :]
