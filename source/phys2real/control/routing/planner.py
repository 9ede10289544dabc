"""One table's obstacles and its edge as fields of distances, and how much room they leave an object and a rod.

Poses here are those of the object's centroid, in the robot's base frame [m, rad].

The cheapest way to a goal from every pose on a grid of x, y and yaw, by Dijkstra's algorithm.

A move costs more the nearer it passes to an obstacle, to the table's edge or to the workspace's. One that leaves the
rod no room behind the object is not made. Poses are those of the object's centroid, as in `chart`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import shapely
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.outlines import first_exit
from phys2real.geometry.poses import length, rotate, to_base_frame, wrap
from phys2real.geometry.workspaces import ROD_MARGIN, unpadded
from phys2real.objects.outline import is_round, moments
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Scene
from phys2real.task.surroundings import TablePolygon
from phys2real.task.workspace import Workspace

FINEST_PIXEL = 0.0025
PIXELS_IN_CELL = 5
"""Routes are searched on cells that are this many pixels wide."""
MOST_CELLS = 8000
"""A workspace whose bounds would hold more cells than this gets larger ones."""
ROOM = 0.03
"""A method that chooses its own pushes would rather keep the object this far from obstacles [m]."""
_RIM_SPACING = 0.006
_MILLIMETRE = 0.001


def rim_of(polygon: shapely.Polygon) -> Array:
    """Points (k, 2) close together along the polygon's edge."""
    return shapely.get_coordinates(polygon.exterior.segmentize(_RIM_SPACING))[:-1]


def edges_of(polygons: Sequence[ArrayLike]) -> Array:
    """The two ends (e, 2, 2) of every edge of these polygons."""
    return np.concatenate([np.stack([corners, np.roll(corners, -1, axis=0)], axis=1) for corners in polygons])


@dataclass(frozen=True)
class ClearanceMap:
    """Equal charts hash alike, so what is planned on one serves for all."""

    outline: tuple[Point, ...]
    footprint: tuple[Point, ...]
    rod_radius: float
    workspace: Workspace
    obstacles: tuple[tuple[Point, ...], ...]
    """The polygons to keep off."""
    table: TablePolygon = ()
    com_area: tuple[Point, ...] = ()
    """The convex polygon, in the object's frame, that must stay on the table."""

    @classmethod
    def of(
        cls, run: ConfiguredRun, obstacles: tuple[tuple[Point, ...], ...], com_area: tuple[Point, ...]
    ) -> "ClearanceMap":
        """The chart of a run's object among these polygons. It leaves out a table whose edge no route comes near."""
        chart = cls(run.obj.outline, run.obj.footprint, run.settings.pusher.radius, run.workspace, obstacles)
        table = run.surroundings.table
        if not table or shapely.Polygon(table).contains(run.workspace.region.buffer(chart.radius)):
            return chart
        return replace(chart, table=table, com_area=com_area)

    @cached_property
    def centroid(self) -> Array:
        """(2,), in the object's frame."""
        return moments(self.outline).centroid

    @cached_property
    def is_round(self) -> bool:
        return is_round(self.outline)

    @cached_property
    def hull(self) -> shapely.Polygon:
        """What is kept off the obstacles, around the centroid: the footprint's hull, or a round object's circle."""
        corners = np.array(self.footprint) - self.centroid
        if self.is_round:
            return shapely.Point(0, 0).buffer(np.hypot(*corners.T).max())
        return shapely.Polygon(corners).convex_hull

    @cached_property
    def rim(self) -> Array:
        """(k, 2): points close together along the hull's edge."""
        return rim_of(self.hull)

    @cached_property
    def com_rim(self) -> Array:
        """(k, 2): the same for `com_area`, around the centroid."""
        return rim_of(shapely.Polygon(self.com_area)) - self.centroid

    @cached_property
    def obstacle_edges(self) -> Array:
        """(e, 2, 2): the two ends of each edge of the obstacles, but for those that lie within another obstacle."""
        merged = shapely.union_all(list(map(shapely.Polygon, self.obstacles)))
        return edges_of([ring.coords[:-1] for ring in shapely.get_rings(shapely.get_parts(merged))])

    @cached_property
    def radius(self) -> float:
        """From the centroid to the hull's farthest corner."""
        return float(np.hypot(*self.rim.T).max())

    @cached_property
    def lever(self) -> float:
        """A turn of one radian counts as a move of this length."""
        return 0.8 * self.radius

    @cached_property
    def pixel(self) -> float:
        return max(FINEST_PIXEL, math.sqrt(self.workspace.region.envelope.area / MOST_CELLS) / PIXELS_IN_CELL)

    @cached_property
    def border(self) -> int:
        """The pixels around the workspace's bounds, into which the object and the rod beside it may reach."""
        return math.ceil((self.radius + self.rod_radius + 0.03) / self.pixel)

    @cached_property
    def corner(self) -> Array:
        """(2,): the centre of the first pixel."""
        return np.array(self.workspace.region.bounds[:2]) - self.border * self.pixel

    @cached_property
    def millimetres(self) -> np.ndarray:
        """For each pixel (x, y), the distance to the nearest obstacle, up to 255."""
        # Growing them first keeps one that is thinner than a pixel.
        grown = shapely.union_all([shapely.Polygon(each).buffer(0.75 * self.pixel) for each in self.obstacles])
        return self._distances_within(~self._pixels_within(grown))

    @cached_property
    def edge_millimetres(self) -> np.ndarray:
        """For each pixel (x, y) on the table, the distance to its edge, up to 255; and zero off it."""
        return self._distances_within(self._pixels_within(shapely.Polygon(self.table).buffer(-0.75 * self.pixel)))

    @cached_property
    def workspace_pixels(self) -> np.ndarray:
        """A mask (x, y) of the pixels in the workspace."""
        return self._pixels_within(self.workspace.region)

    def _distances_within(self, is_free: np.ndarray) -> np.ndarray:
        distance = self.pixel * (ndimage.distance_transform_edt(is_free) + 0.4 * is_free) if not is_free.all() else 1.0
        return np.broadcast_to(np.minimum(distance / _MILLIMETRE, 255), is_free.shape).astype(np.uint8)

    def _pixels_within(self, region: shapely.Geometry) -> np.ndarray:
        """A mask (x, y) of the pixels whose centres are in the region."""
        shape = np.ceil((self.workspace.region.bounds[2:] - self.corner) / self.pixel).astype(int) + self.border + 1
        return _rasterised(region, tuple(self.corner), self.pixel, tuple(shape))

    def distance(self, points: Array) -> Array:
        """From points (..., 2) to the nearest obstacle, to about a pixel."""
        return self._read(self.millimetres, points)

    def _read(self, millimetres: np.ndarray, points: Array) -> Array:
        pixels = np.rint((points - self.corner) / self.pixel).astype(int).clip(0, np.array(millimetres.shape) - 1)
        return _MILLIMETRE * millimetres[pixels[..., 0], pixels[..., 1]]

    def obstacle_gap(self, poses: Array) -> Array:
        """Between the hull's edge at these poses (..., 3) and the nearest obstacle, to about a pixel."""
        return self.distance(to_base_frame(self.rim, poses[..., None, :])).min(axis=-1)

    def gap(self, poses: Array) -> Array:
        """The `obstacle_gap` (...), or that between `com_area` and the table's edge if that is less."""
        gap = self.obstacle_gap(poses)
        if not self.table:
            return gap
        inside = self._read(self.edge_millimetres, to_base_frame(self.com_rim, poses[..., None, :]))
        return np.minimum(gap, inside.min(axis=-1))

    def crowding(self, poses: Array) -> Array:
        """By how much (...) the `gap` falls short of `ROOM`, at poses (..., 3) of the object's origin."""
        return (ROOM - self.gap(self.of_centroid(poses))).clip(min=0.0)

    def exact_gaps(self, pose: Array) -> Array:
        """Between the whole hull at one pose (3,) and each obstacle."""
        placed = shapely.Polygon(to_base_frame(self.rim, pose))
        return shapely.distance(placed, np.array(list(map(shapely.Polygon, self.obstacles)), object))

    def of_centroid(self, poses: Array) -> Array:
        """The poses (..., 3) of the centroid, for these of the object's origin."""
        return np.concatenate([to_base_frame(self.centroid, poses), poses[..., 2:]], axis=-1)

    def of_origin(self, poses: Array) -> Array:
        """The inverse of `of_centroid`."""
        return np.concatenate([to_base_frame(-self.centroid, poses), poses[..., 2:]], axis=-1)


@lru_cache(maxsize=8)
def _rasterised(region: shapely.Geometry, corner: Point, pixel: float, shape: tuple[int, int]) -> np.ndarray:
    """A mask of that `shape`, whose first pixel is at `corner`. The workspace's and the table's serve many charts."""
    mask = np.zeros(shape, bool)
    if region.is_empty:
        return mask
    low, high = ((np.reshape(region.bounds, (2, 2)) - corner) / pixel + [[0], [2]]).astype(int).clip(0, shape)
    x, y = (corner + pixel * low)[:, None, None] + pixel * np.indices(high - low)
    shapely.prepare(region)
    mask[low[0] : high[0], low[1] : high[1]] = shapely.contains_xy(region, x, y)
    return mask


def clearance_maps(run: ConfiguredRun, scene: Scene, tables: int) -> list[ClearanceMap | None]:
    """A chart of each table's obstacles in the scene and of the table's edge, ready for use; or None without either."""
    if not scene.has_obstacles and not run.surroundings.table:
        return [None] * tables
    charts = [ClearanceMap.of(run, tuple(unpadded(each)), run.obj.com_region) for each in scene.obstacles]
    for chart in charts:
        chart.gap(np.zeros(3))
    return [charts[table % len(charts)] for table in range(tables)]


YAWS = 48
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
"""A pose that has no free one so near, as when an obstacle was put down beside the object, may be joined this far."""
_MOVES = np.array([(x, y, 0) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y] + [(0, 0, -1), (0, 0, 1)])
_UNREACHED = -1
_ARRIVED = len(_MOVES)
_YAW_STEP = math.tau / YAWS


class NoRouteError(InputError):
    """The object cannot be taken to its goal without a touch or a fall."""


class BlockedByObstacleError(NoRouteError):
    """There is no route, and an obstacle is among the causes."""


class RouteMap:
    """The routes from anywhere to one goal."""

    def __init__(self, chart: ClearanceMap, goals: Array) -> None:
        """Any of the `goals` (k, 3) will do."""
        self.chart = chart
        self._origin = np.array([*(chart.corner + chart.border * chart.pixel), 0.0])
        self._spacing = np.array([PIXELS_IN_CELL * chart.pixel] * 2 + [_YAW_STEP])
        self._cells = (np.array(chart.millimetres.shape) - 2 * chart.border - 1) // PIXELS_IN_CELL + 1
        price = self._price()
        self._is_free = np.isfinite(price)
        joined = ((self._nearest(goal, self._is_free, _JOINING_CELLS), goal) for goal in goals)
        self._goals = {node: goal for node, goal in joined if node is not None}
        self._next_move = self._search(price)

    def trace(self, pose: Array) -> Array | None:
        """The poses (k, 3) of the route from near `pose` to the goal itself, with no jump in yaw; None for no route."""
        is_reached = self._next_move != _UNREACHED
        node = self._nearest(pose, is_reached, _JOINING_CELLS)
        if node is None and (not self._is_free[self._cell(pose)] or self.chart.gap(pose) < ROUTE_GAP):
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
        """The nearest usable pose of the grid, less than so many `cells` away, that a straight way leads to."""
        nearby = np.indices((2 * cells + 1,) * 3).reshape(3, -1).T - cells
        nodes = np.rint((pose - self._origin) / self._spacing).astype(int) + nearby
        nodes = nodes[((nodes[:, :2] >= 0) & (nodes[:, :2] < self._cells)).all(axis=1)]
        nodes[:, 2] %= YAWS
        nodes = nodes[is_usable[tuple(nodes.T)]]
        poses = self._origin + self._spacing * nodes
        apart = separation(poses, pose, self.chart.lever)
        tried = apart.argsort()[: min(cells**2, np.sum(apart < cells * self._spacing[0]))]
        # The way must not lead through a thin wall. It may begin within a pixel or two of one.
        gaps = self.chart.obstacle_gap(straight_way(pose, poses[tried]))
        has_left = np.logical_or.accumulate(gaps > 0, axis=1) | (
            np.linspace(0, 1, gaps.shape[1]) * apart[tried, None] > 0.01
        )
        is_clear = ((gaps > 0) | ~has_left).all(axis=1)
        return tuple(nodes[tried[is_clear.argmax()]].tolist()) if is_clear.any() else None

    def _least_at(self, pixels: np.ndarray, offsets: Array) -> np.ndarray:
        """For each pose (x, y, yaw), the least of the pixels at that yaw's `offsets` (yaws, k, 2) [m] from the cell."""
        # Pixels that are a cell apart are put side by side in memory, which makes each offset a plain copy.
        padded = np.pad(pixels, [(0, -size % PIXELS_IN_CELL) for size in pixels.shape], mode="edge")
        phases = padded.reshape(len(padded) // PIXELS_IN_CELL, PIXELS_IN_CELL, -1, PIXELS_IN_CELL).transpose(1, 3, 0, 2)
        windows = sliding_window_view(phases.copy(), tuple(self._cells), axis=(2, 3))
        cells, phase = np.divmod(self.chart.border + np.rint(offsets / self.chart.pixel).astype(int), PIXELS_IN_CELL)
        return np.stack([windows[*within.T, *at.T].min(axis=0) for within, at in zip(phase, cells, strict=True)], -1)

    def _gaps(self, millimetres: np.ndarray, rim: Array) -> Array:
        """The least distance [m] of the points `rim` (k, 2) of the object, at each pose (x, y, yaw)."""
        return self._least_at(millimetres, rotate(rim, _YAW_STEP * np.arange(YAWS)[:, None])) / 1000

    def _price(self) -> Array:
        """What a metre costs at each pose (x, y, yaw). It is infinite where the object may not be."""
        chart = self.chart
        gap = wished_gap = self._gaps(chart.millimetres, chart.rim)
        if chart.table:
            # Where there is room, all of the object stays on the table, in case the belief is wrong.
            wished_gap = np.minimum(gap, self._gaps(chart.edge_millimetres, chart.rim) + ROUTE_GAP)
            gap = np.minimum(gap, self._gaps(chart.edge_millimetres, chart.com_rim))
        centres = shapely.points(self._origin[:2] + self._spacing[:2] * np.moveaxis(np.indices(self._cells), 0, -1))
        region = chart.workspace.region
        inside = (shapely.distance(region.exterior, centres) * shapely.contains(region, centres))[..., None]
        cramped = (chart.radius + 2 * chart.rod_radius + 0.01 - inside).clip(min=0.0) / COMFORTABLE_GAP
        nearness = np.square(COMFORTABLE_GAP / np.minimum(gap, wished_gap).clip(min=ROUTE_GAP))
        # The guard slows a push down in a tight place, so a long way round is worth taking.
        price = 1 + nearness + _TIGHTNESS * np.square(nearness) + 6 * np.square(cramped)
        return np.where((gap >= ROUTE_GAP) & (inside >= _EDGE_GAP), price, np.inf)

    def _can_push(self, rod_fits: np.ndarray, heading: Array) -> np.ndarray:
        """Whether the rod fits behind the object at each pose (x, y, yaw), to push it along the unit `heading`."""
        chart = self.chart
        backwards = rotate(-heading, -_YAW_STEP * np.arange(YAWS))
        hull = shapely.get_coordinates(shapely.orient_polygons(chart.hull))[:-1]
        depths = chart.radius * first_exit(hull, np.zeros((YAWS, 2)), chart.radius * backwards)
        return self._least_at(rod_fits, -heading * (depths[:, None, None] + chart.rod_radius))

    def _search(self, price: Array) -> np.ndarray:
        """For each pose (x, y, yaw): the index of its next move, `_ARRIVED` or `_UNREACHED`."""
        chart = self.chart
        next_move = np.full(price.shape, _UNREACHED, np.int8)
        if not self._goals:
            return next_move
        is_free = self._is_free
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
def plan_routes(chart: ClearanceMap, goals: tuple[tuple[float, ...], ...]) -> RouteMap:
    """The routes to whichever of these poses of the centroid is nearest. A recent search is used again."""
    return RouteMap(chart, np.array(goals))


def separation(poses: Array, others: Array, lever: float) -> Array:
    """How far apart (...) poses are, with a turn counted by the `lever` [m]."""
    return np.hypot(length(poses[..., :2] - others[..., :2]), lever * wrap(poses[..., 2] - others[..., 2]))


def straight_way(pose: Array, ends: Array, count: int = 12) -> Array:
    """Poses (..., count, 3) from `pose` (3,) to each of `ends` (..., 3), by the shorter turn."""
    change = ends - pose
    change[..., 2] = wrap(change[..., 2])
    return pose + np.linspace(0, 1, count)[:, None] * change[..., None, :]
