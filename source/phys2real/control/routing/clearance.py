"""Distance fields of one environment's obstacles and of its table's edge, and the clearance that they leave an object.

Unless a function says otherwise, a pose is (x, y, yaw) of the object's centroid in the robot's base frame [m, rad].
The object counts as the convex hull of its footprint, so no route threads an obstacle through a hollow.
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
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Scene
from phys2real.task.surroundings import TablePolygon
from phys2real.task.workspace import Workspace

FINEST_PIXEL = 0.0025
"""The resolution of the distance fields [m]."""
PIXELS_IN_CELL = 5
"""Routes are searched on cells that are this many pixels wide."""
MOST_CELLS = 8000
"""A workspace that would need more cells than this, which is over 1.25 m², gets larger pixels."""
ROOM = 0.03
"""The clearance from obstacles that `mpc` and `probe` prefer for the object [m]."""
_RIM_SPACING = 0.006
_MILLIMETRE = 0.001


def rim_of(polygon: shapely.Polygon) -> Array:
    """Return points (k, 2) along the polygon's boundary, at most 6 mm apart."""
    return shapely.get_coordinates(polygon.exterior.segmentize(_RIM_SPACING))[:-1]


def signed_distance_to(area: shapely.Geometry, points: Array) -> Array:
    """Return the distance (...) from points (..., 2) to an area's boundary [m]. It is negative inside the area."""
    is_inside = shapely.contains_xy(area, points[..., 0], points[..., 1])
    return shapely.distance(area.boundary, shapely.points(points)) * np.where(is_inside, -1.0, 1.0)


def edges_of(polygons: Sequence[ArrayLike]) -> Array:
    """Return the two ends (e, 2, 2) of every edge of these polygons."""
    return np.concatenate([np.stack([corners, np.roll(corners, -1, axis=0)], axis=1) for corners in polygons])


@dataclass(frozen=True)
class ClearanceMap:
    """The hazards around one object. Equal maps have equal hashes, so routes that are planned on one can be cached."""

    outline: tuple[Point, ...]
    footprint: tuple[Point, ...]
    pusher_radius: float
    workspace: Workspace
    obstacles: tuple[tuple[Point, ...], ...]
    """The polygons to avoid, in the base frame."""
    table: TablePolygon = ()
    com_area: tuple[Point, ...] = ()
    """The convex region, in the object's frame, that holds the centre of mass and must stay on the table."""
    coarseness: int = 1
    """Pixels, cells and steps of yaw are this many times the finest, for a quicker and rougher search."""

    @classmethod
    def of(
        cls, run: ConfiguredRun, obstacles: tuple[tuple[Point, ...], ...], com_area: tuple[Point, ...]
    ) -> "ClearanceMap":
        """Make the map for a run's object. The table is left out if no route can come near its edge.

        Args:
            run: Gives the object, the pusher, the workspace and the table.
            obstacles: The polygons to avoid, in the base frame [m].
            com_area: The region of the object that must stay on the table, in the object's frame [m].
        """
        clearance = cls(run.obj.outline, run.obj.footprint, run.settings.pusher.radius, run.workspace, obstacles)
        table = run.surroundings.table
        if not table or shapely.Polygon(table).contains(run.workspace.region.buffer(clearance.radius)):
            return clearance
        return replace(clearance, table=table, com_area=com_area)

    @cached_property
    def centroid(self) -> Array:
        """The outline's centroid (2,), in the object's frame."""
        return moments(self.outline).centroid

    @cached_property
    def is_round(self) -> bool:
        return is_round(self.outline)

    @cached_property
    def hull(self) -> shapely.Polygon:
        """The footprint's convex hull, or a round object's circle, relative to the centroid."""
        corners = np.array(self.footprint) - self.centroid
        if self.is_round:
            return shapely.Point(0, 0).buffer(np.hypot(*corners.T).max())
        return shapely.Polygon(corners).convex_hull

    @cached_property
    def rim(self) -> Array:
        """Closely spaced points (k, 2) on the boundary of `hull`."""
        return rim_of(self.hull)

    @cached_property
    def com_rim(self) -> Array:
        """Closely spaced points (k, 2) on the boundary of `com_area`, relative to the centroid."""
        return rim_of(shapely.Polygon(self.com_area)) - self.centroid

    @cached_property
    def obstacle_edges(self) -> Array:
        """The two ends (e, 2, 2) of each edge of the union of the obstacles."""
        merged = shapely.union_all(list(map(shapely.Polygon, self.obstacles)))
        return edges_of([ring.coords[:-1] for ring in shapely.get_rings(shapely.get_parts(merged))])

    @cached_property
    def radius(self) -> float:
        """The distance from the centroid to the hull's farthest corner [m]."""
        return float(np.hypot(*self.rim.T).max())

    @cached_property
    def lever(self) -> float:
        """The distance that a turn of one radian counts as [m]."""
        return 0.8 * self.radius

    @cached_property
    def pixel(self) -> float:
        """The width of a pixel [m]."""
        affordable = math.sqrt(self.workspace.region.envelope.area / MOST_CELLS) / PIXELS_IN_CELL
        return self.coarseness * max(FINEST_PIXEL, affordable)

    @cached_property
    def border(self) -> int:
        """The number of pixels added around the workspace, since the object and the pusher may reach beyond it."""
        return math.ceil((self.radius + self.pusher_radius + 0.03) / self.pixel)

    @cached_property
    def corner(self) -> Array:
        """The centre (2,) of the first pixel, in the base frame."""
        return np.array(self.workspace.region.bounds[:2]) - self.border * self.pixel

    @cached_property
    def millimetres(self) -> np.ndarray:
        """The distance from each pixel (x, y) to the nearest obstacle, up to 255 [mm]."""
        # Growing them first keeps one that is thinner than a pixel.
        grown = shapely.union_all([shapely.Polygon(each).buffer(0.75 * self.pixel) for each in self.obstacles])
        return self._distances_within(~self._pixels_within(grown))

    @cached_property
    def edge_millimetres(self) -> np.ndarray:
        """The distance from each pixel (x, y) to the table's edge, up to 255 [mm]. It is zero off the table."""
        return self._distances_within(self._pixels_within(shapely.Polygon(self.table).buffer(-0.75 * self.pixel)))

    @cached_property
    def workspace_pixels(self) -> np.ndarray:
        """A mask (x, y) of the pixels in the workspace."""
        return self._pixels_within(self.workspace.region)

    def signed_millimetres(self, area: shapely.Geometry) -> np.ndarray:
        """Return the distance from each pixel (x, y) to any area, up to 255 [mm]. It is negative inside the area."""
        is_inside = self._pixels_within(area)
        return self._distances_within(~is_inside).astype(np.int16) - self._distances_within(is_inside)

    def _distances_within(self, is_free: np.ndarray) -> np.ndarray:
        distance = self.pixel * (ndimage.distance_transform_edt(is_free) + 0.4 * is_free) if not is_free.all() else 1.0
        return np.broadcast_to(np.minimum(distance / _MILLIMETRE, 255), is_free.shape).astype(np.uint8)

    def _pixels_within(self, region: shapely.Geometry) -> np.ndarray:
        """A mask (x, y) of the pixels whose centres are in the region."""
        shape = np.ceil((self.workspace.region.bounds[2:] - self.corner) / self.pixel).astype(int) + self.border + 1
        return _rasterised(region, tuple(self.corner), self.pixel, tuple(shape))

    def distance(self, points: Array) -> Array:
        """Return the distance from points (..., 2) to the nearest obstacle, to about a pixel [m]."""
        return self._read(self.millimetres, points)

    def _read(self, millimetres: np.ndarray, points: Array) -> Array:
        pixels = np.rint((points - self.corner) / self.pixel).astype(int).clip(0, np.array(millimetres.shape) - 1)
        return _MILLIMETRE * millimetres[pixels[..., 0], pixels[..., 1]]

    def obstacle_gap(self, poses: Array) -> Array:
        """Return the distance from the hull at these poses (..., 3) to the nearest obstacle, to about a pixel [m]."""
        return self.distance(to_base_frame(self.rim, poses[..., None, :])).min(axis=-1)

    def gap(self, poses: Array) -> Array:
        """Return the lesser of `obstacle_gap` and the distance from `com_area` to the table's edge [m]."""
        gap = self.obstacle_gap(poses)
        if not self.table:
            return gap
        inside = self._read(self.edge_millimetres, to_base_frame(self.com_rim, poses[..., None, :]))
        return np.minimum(gap, inside.min(axis=-1))

    def crowding(self, poses: Array) -> Array:
        """Return by how much `gap` falls short of `ROOM`, for poses (..., 3) of the object's origin [m]."""
        return (ROOM - self.gap(self.of_centroid(poses))).clip(min=0.0)

    def exact_gaps(self, pose: Array) -> Array:
        """Return the exact distance from the hull at one pose (3,) to each obstacle [m]."""
        placed = shapely.Polygon(to_base_frame(self.rim, pose))
        return shapely.distance(placed, np.array(list(map(shapely.Polygon, self.obstacles)), object))

    def of_centroid(self, poses: Array) -> Array:
        """Convert poses (..., 3) of the object's origin into poses of its centroid."""
        return np.concatenate([to_base_frame(self.centroid, poses), poses[..., 2:]], axis=-1)

    def of_origin(self, poses: Array) -> Array:
        """Convert poses (..., 3) of the object's centroid into poses of its origin."""
        return np.concatenate([to_base_frame(-self.centroid, poses), poses[..., 2:]], axis=-1)


@lru_cache(maxsize=8)
def _rasterised(region: shapely.Geometry, corner: Point, pixel: float, shape: tuple[int, int]) -> np.ndarray:
    """Return a region's mask, whose first pixel is at `corner`. It is cached, as many maps share a workspace."""
    mask = np.zeros(shape, bool)
    if region.is_empty:
        return mask
    low, high = ((np.reshape(region.bounds, (2, 2)) - corner) / pixel + [[0], [2]]).astype(int).clip(0, shape)
    x, y = (corner + pixel * low)[:, None, None] + pixel * np.indices(high - low)
    shapely.prepare(region)
    mask[low[0] : high[0], low[1] : high[1]] = shapely.contains_xy(region, x, y)
    return mask


def clearance_maps(run: ConfiguredRun, scene: Scene, num_envs: int) -> list[ClearanceMap | None]:
    """Return each environment's map with its fields already computed, or None for each if there are no hazards.

    Args:
        run: Gives the object, the pusher, the workspace and the table.
        scene: Gives the obstacles, with one row for each environment or one for all.
        num_envs: The number of environments.
    """
    if not scene.has_obstacles and not run.surroundings.table:
        return [None] * num_envs
    maps = [ClearanceMap.of(run, tuple(unpadded(each)), run.obj.com_region) for each in scene.obstacles]
    for clearance in maps:
        clearance.gap(np.zeros(3))
    return [maps[row % len(maps)] for row in range(num_envs)]
