"""One table's obstacles as a field of distances, and how much room they leave an object and a rod.

Poses here are those of the object's centroid, in the robot's base frame [m, rad].
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy import ndimage

from phys2real.geometry.arrays import Array
from phys2real.geometry.obstacles import unpadded
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.model import Point
from phys2real.objects.outline import is_round, moments
from phys2real.runs.run import Run
from phys2real.task.scene import Scene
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


@dataclass(frozen=True)
class Chart:
    """Equal charts hash alike, so what is planned on one serves for all."""

    outline: tuple[Point, ...]
    rod_radius: float
    workspace: Workspace
    obstacles: tuple[tuple[Point, ...], ...]
    """The polygons to keep off."""

    @cached_property
    def centroid(self) -> Array:
        """(2,), in the object's frame."""
        return moments(self.outline).centroid

    @cached_property
    def hull(self) -> shapely.Polygon:
        """What is kept off the obstacles, around the centroid: the convex hull, or for a round object its circle."""
        corners = np.array(self.outline) - self.centroid
        if is_round(self.outline):
            return shapely.Point(0, 0).buffer(np.hypot(*corners.T).max())
        return shapely.Polygon(corners).convex_hull

    @cached_property
    def rim(self) -> Array:
        """(k, 2): points close together along the hull's edge."""
        return shapely.get_coordinates(self.hull.exterior.segmentize(_RIM_SPACING))[:-1]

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
        grown = shapely.union_all(shapely.buffer(list(map(shapely.Polygon, self.obstacles)), 0.75 * self.pixel))
        is_free = ~self._pixels_within(grown)
        distance = self.pixel * (ndimage.distance_transform_edt(is_free) + 0.4 * is_free) if not is_free.all() else 1.0
        return np.broadcast_to(np.minimum(distance / _MILLIMETRE, 255), is_free.shape).astype(np.uint8)

    @cached_property
    def workspace_pixels(self) -> np.ndarray:
        """A mask (x, y) of the pixels in the workspace."""
        return self._pixels_within(self.workspace.region)

    def _pixels_within(self, region: shapely.Geometry) -> np.ndarray:
        """A mask (x, y) of the pixels whose centres are in the region."""
        shape = np.ceil((self.workspace.region.bounds[2:] - self.corner) / self.pixel).astype(int) + self.border + 1
        x, y = self.corner[:, None, None] + self.pixel * np.indices(shape)
        shapely.prepare(region)
        return shapely.contains_xy(region, x, y)

    def distance(self, points: Array) -> Array:
        """From points (..., 2) to the nearest obstacle, to about a pixel."""
        last = np.array(self.millimetres.shape) - 1
        pixels = np.rint((points - self.corner) / self.pixel).astype(int).clip(0, last)
        return _MILLIMETRE * self.millimetres[pixels[..., 0], pixels[..., 1]]

    def gap(self, poses: Array) -> Array:
        """Between the hull's edge at these poses (..., 3) and the nearest obstacle, to about a pixel."""
        return self.distance(to_base_frame(self.rim, poses[..., None, :])).min(axis=-1)

    def crowding(self, poses: Array) -> Array:
        """By how much (...) the gap to obstacles falls short of `ROOM`, at poses (..., 3) of the object's origin."""
        return (ROOM - self.gap(self.of_centroid(poses))).clip(min=0.0)

    def exact_gaps(self, pose: Array) -> Array:
        """Between the whole hull at one pose (3,) and each obstacle."""
        placed = shapely.Polygon(to_base_frame(self.rim, pose))
        return shapely.distance(placed, list(map(shapely.Polygon, self.obstacles)))

    def of_centroid(self, poses: Array) -> Array:
        """The poses (..., 3) of the centroid, for these of the object's origin."""
        return np.concatenate([to_base_frame(self.centroid, poses), poses[..., 2:]], axis=-1)

    def of_origin(self, poses: Array) -> Array:
        """The inverse of `of_centroid`."""
        return np.concatenate([to_base_frame(-self.centroid, poses), poses[..., 2:]], axis=-1)


def charts_of(run: Run, scene: Scene, tables: int) -> list[Chart | None]:
    """A chart of each table's obstacles in the scene, ready for use; or None if it has none."""
    if not scene.has_obstacles:
        return [None] * tables
    radius = run.settings.pusher.radius
    charts = [Chart(run.obj.outline, radius, run.workspace, tuple(unpadded(each))) for each in scene.obstacles]
    for chart in charts:
        chart.gap(np.zeros(3))
    return [charts[table % len(charts)] for table in range(tables)]
