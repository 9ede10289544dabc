"""One table's obstacles and its edge as fields of distances, and how much room they leave an object and a rod.

Poses here are those of the object's centroid, in the robot's base frame [m, rad].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import shapely
from numpy.typing import ArrayLike
from scipy import ndimage

from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.obstacles import unpadded
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.outline import is_round, moments
from phys2real.runs.run import Run
from phys2real.task.scene import Scene
from phys2real.task.table_top import TablePolygon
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
class Chart:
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
    def of(cls, run: Run, obstacles: tuple[tuple[Point, ...], ...], com_area: tuple[Point, ...]) -> "Chart":
        """The chart of a run's object among these polygons. It leaves out a table whose edge no route comes near."""
        chart = cls(run.obj.outline, run.obj.footprint, run.settings.pusher.radius, run.workspace, obstacles)
        table = run.settings.table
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


def charts_of(run: Run, scene: Scene, tables: int) -> list[Chart | None]:
    """A chart of each table's obstacles in the scene and of the table's edge, ready for use; or None without either."""
    if not scene.has_obstacles and not run.settings.table:
        return [None] * tables
    charts = [Chart.of(run, tuple(unpadded(each)), run.obj.com_region) for each in scene.obstacles]
    for chart in charts:
        chart.gap(np.zeros(3))
    return [charts[table % len(charts)] for table in range(tables)]
