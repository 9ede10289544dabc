"""Preparing a depth frame for pose estimation, and clustering what stands on the table.

A `DepthView` is a window of a frame whose pixels are labelled as table, arm, another object or raised (anything else
above the table), with the sensor's noise measured on the table. Clustering the raised points finds what has no mesh.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import inverse_transform_points
from phys2real.perception.depth.arm import ConvexSolid, is_inside
from phys2real.perception.depth.surface import PlacedSurface, SurfaceModel
from phys2real.perception.frames import DepthFrame

type Mask = NDArray[np.bool_]

LEAST_NOISE = 0.0008
"""The smallest standard deviation that is assumed for a measured height [m]."""
WINDOW_MARGIN = 0.03
"""A window around the object extends this far beyond its bounding box [m]."""
OWN_REACH = 0.02
"""Of two objects, the nearer one owns a point that is within this distance of its outline [m]."""
SURE_REACH = 0.007
"""An object owns a point this near its outline, even if the point could belong to one that is not found yet [m]."""
DISPUTED_REACH = 0.004
"""No object is fitted to a point this near another's outline, or a neighbour that it touches would draw it in [m]."""
_NEAR_TABLE = 0.008
_SMOOTHED_STEP = 0.006
"""The bilateral filter preserves steps in depth that are larger than this [m]."""
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_FAR = np.float32(100.0)
_DARKEST = 45
"""A pixel has a hue if its three colours add up to more than this."""


@dataclass(frozen=True)
class PosedFrame:
    """A depth frame, with the camera's pose and the arm's volumes at its capture."""

    frame: DepthFrame
    table_from_camera: Array
    """The camera's pose (4, 4) in the table frame."""
    arm: list[ConvexSolid] = field(default_factory=list)
    """The arm's volumes in the table frame."""
    is_other: Callable[[Array], Mask] | None = None
    """Says which of some points (n, 3) of the table frame belong to other objects. Views treat those as occluders."""

    def among(self, others: Sequence[PlacedSurface], own: PlacedSurface | None = None) -> "PosedFrame":
        """The frame for measuring one object, which is at about `own` if that is known, among these others."""

        def is_other(points: Array) -> Mask:
            reach = SURE_REACH if own is None else own.distance(points).clip(DISPUTED_REACH, OWN_REACH)
            return np.logical_or.reduce([other.distance(points) < reach for other in others])

        return replace(self, is_other=is_other if others else None)

    def whole(self) -> "DepthView":
        """The view of the whole frame."""
        return DepthView(self, slice(0, None), slice(0, None))

    def around(self, surface: SurfaceModel, pose: Array) -> "DepthView":
        """The view of a window around an object at about this pose; if that is outside the frame, of the nearest
        pixels."""
        (left, bottom, _), (right, top, _) = surface.bounds + np.array([[-WINDOW_MARGIN], [WINDOW_MARGIN]])
        box = np.array(list(itertools.product((left, right), (bottom, top), (0.0, surface.height))))
        return self.covering(surface.placed(box, pose))

    def covering(self, corners: Array) -> "DepthView":
        """The view of the smallest window that shows these points (n, 3) of the table frame."""
        pixels = self.frame.project(inverse_transform_points(self.table_from_camera, corners))
        size = np.array(self.frame.depth.shape[::-1])
        first_column, first_row = pixels.min(axis=0).clip(0, size - 8).astype(int)
        last_column, last_row = pixels.max(axis=0).clip((first_column + 8, first_row + 8), size).astype(int)
        return DepthView(self, slice(first_row, last_row), slice(first_column, last_column))


class Projection(NamedTuple):
    """Where some points (..., 3) of the table frame appear in a `DepthView`."""

    position: Array
    """(..., 2): the sub-pixel column and row."""
    pixel: tuple[NDArray[np.intp], NDArray[np.intp]]
    """The nearest row and column, as an index into the view's images."""
    is_in_view: Mask
    depth: Array


class DepthView:
    """A window of a depth frame, as per-pixel images of points and labels.

    Points are in the table frame. Their heights are corrected so that the table within the window is at z = 0.

    Args:
        posed: The frame and its camera's pose.
        rows: The window's rows in the frame.
        columns: The window's columns in the frame.
    """

    def __init__(self, posed: PosedFrame, rows: slice, columns: slice) -> None:
        frame = posed.frame
        self._frame = frame
        self._window = rows, columns
        self.corner = np.array([columns.start, rows.start])
        """The frame's column and row of the window's first pixel."""
        self.focal = frame.intrinsics[0]
        raw = np.ascontiguousarray(frame.depth[rows, columns])
        self.is_known: Mask = raw > 0
        # Beside a hole the filter is one-sided, which would bend every silhouette towards the camera.
        is_surrounded = cv2.erode(self.is_known.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
        self.depth: np.ndarray = np.where(is_surrounded, cv2.bilateralFilter(raw, 5, _SMOOTHED_STEP, 2.0), raw)
        self.axes = posed.table_from_camera[:3, :3]
        """(3, 3): the camera's axes in the table frame, as columns."""
        self.camera = posed.table_from_camera[:3, 3].copy()
        self.rays = frame.rays[rows, columns]
        offsets: np.ndarray = cv2.transform(self.rays * self.depth[..., None], self.axes)

        heights = offsets[::3, ::3, 2] + np.float32(self.camera[2])
        is_near_table = self.is_known[::3, ::3] & (np.abs(heights) < _NEAR_TABLE)
        near = heights[is_near_table]
        level = float(np.median(near)) if len(near) else 0.0
        # Only the lower half measures the noise, as the feet of objects are in the upper.
        noise = 1.48 * float(np.median(level - near[near <= level])) if len(near) else 0.0
        self.camera[2] -= level
        self.points: np.ndarray = offsets + self.camera.astype(np.float32)
        """(rows, columns, 3): each pixel's point in the table frame [m]."""
        self.noise = max(noise, LEAST_NOISE)
        """The standard deviation of the table's height [m]."""
        self.floor = 0.001 + 2.5 * self.noise
        """Points lower than this cannot be told from the table [m]."""
        self.tolerance = 0.0025 + 2 * min(self.noise, _sensor_noise(heights, is_near_table))
        """A measured point within this distance of a surface counts as lying on it [m]."""

        is_above = self.is_known & (self.points[..., 2] > self.floor)
        arm = np.zeros(raw.shape, np.uint8)
        above = self.points.reshape(-1, 3).compress(is_above.ravel(), axis=0)
        arm[is_above] = is_inside(posed.arm, above)
        self.is_arm: Mask = cv2.dilate(arm, _NEIGHBOURS) > 0
        self.is_other: Mask = np.zeros(raw.shape, bool)
        """The pixels that show another object."""
        if posed.is_other is not None:
            self.is_other[is_above] = posed.is_other(above)
        self.nearest_depth: np.ndarray = cv2.erode(np.where(self.is_known, self.depth, _FAR), _NEIGHBOURS)
        """The least depth in each pixel's 3 x 3 neighbourhood; very large if none was measured [m]."""
        is_smeared = self.depth - self.nearest_depth > 2 * self.tolerance  # it may lie between two surfaces
        self.is_raised: Mask = is_above & ~self.is_arm & ~self.is_other & ~is_smeared
        self.is_table: Mask = self.is_known & ~is_above
        """The pixels that show the table, or anything lower."""

    @cached_property
    def raised(self) -> Array:
        """The points (n, 3) that are neither the table, the arm nor another object."""
        return self.points.reshape(-1, 3).compress(self.is_raised.ravel(), axis=0).astype(float)

    @cached_property
    def is_flat(self) -> Mask:
        """The pixels whose whole neighbourhood is measured, and at about one height."""
        heights = np.where(self.is_known, self.points[..., 2], np.float32(-1))
        return cv2.morphologyEx(heights, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8)) < 1.5 * self.tolerance

    @cached_property
    def to_table(self) -> Array:
        """Each pixel's distance from the nearest one that shows the table [px]."""
        return distance_to(self.is_table)

    @cached_property
    def overshoot(self) -> Array:
        """How far each pixel is inside the bare table [px], and 0 elsewhere: a distance field of the silhouettes.

        Depth cameras leave holes along edges, so the table is taken to reach into such a hole, up to its middle.
        """
        to_rest = distance_to(self.is_known & ~self.is_table)
        is_bare = (self.to_table < to_rest) & (self.to_table < 1.5)
        return (distance_to(~is_bare) - 0.5).clip(0, 1000)

    @cached_property
    def is_bare_beside_raised(self) -> Mask:
        """The pixels of the bare table whose nearest silhouette is not that of the arm or of another object."""
        return (self.overshoot > 0) & (distance_to(self.is_raised) <= distance_to(self.is_arm | self.is_other))

    @cached_property
    def grey(self) -> Array | None:
        """The brightness of each pixel, from 0 to 255, if the frame has colour."""
        if self._frame.colour is None:
            return None
        colour = np.ascontiguousarray(self._frame.colour[self._window])
        return cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY).astype(np.float32)

    def hues(self, mask: Mask) -> Array:
        """The shares (n, 3) of red, green and blue in the mask's pixels, which shading leaves alone; NaN if unknown."""
        if self._frame.colour is None:
            return np.full((np.count_nonzero(mask), 3), np.nan)
        colours = self._frame.colour[self._window][mask].astype(float)
        sums = colours.sum(axis=1, keepdims=True)
        return colours / np.where(sums > _DARKEST, sums, np.nan)

    def project(self, points: Array) -> Projection:
        """Where points (..., 3) of the table's frame appear."""
        in_camera = (points - self.camera) @ self.axes
        position = self._frame.project(in_camera) - self.corner
        nearest = np.rint(position).astype(np.intp)
        column = nearest[..., 0]
        row = nearest[..., 1]
        rows, columns = self.depth.shape
        is_in_view = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        return Projection(position, (row * is_in_view, column * is_in_view), is_in_view, in_camera[..., 2])


def _sensor_noise(heights: Array, is_table: Mask) -> float:
    """An upper estimate of the noise in an image of the table's heights [m], without its slopes, mats and papers."""
    ripples = np.abs(heights - cv2.blur(heights, (3, 3)))[is_table]
    # Edges spoil many of these, so a low quantile is scaled up to a standard deviation.
    return max(5 * float(np.quantile(ripples, 0.25)), LEAST_NOISE) if len(ripples) else LEAST_NOISE


def distance_to(mask: Mask) -> np.ndarray:
    """Each pixel's distance from the nearest pixel of `mask` [px]."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)


LINK = 0.027
"""Points that are nearer to each other than about this, seen from above, belong to one cluster [m]."""
LEAST_AREA = 4e-4
"""A thing, or a patch with no depth, counts if it has this area across the line of sight [m²]."""
TALLEST = 0.4
"""Points higher than this belong to nothing on the table [m]."""
SHINY_REMEDY = "Cover it with matt tape or spray, or track it with a marker."
_CELL = 0.003


class Cluster(NamedTuple):
    """The points of one thing on the table, or of a part of one."""

    mask: Mask
    """Its pixels in the view."""
    points: Array
    """(n, 3): its points in the table frame [m]."""

    @property
    def centre(self) -> Array:
        """The centre (2,) of its bounding box, seen from above."""
        return (self.points[:, :2].min(axis=0) + self.points[:, :2].max(axis=0)) / 2


def clusters(view: DepthView, region: shapely.Polygon) -> list[Cluster]:
    """The groups of raised points in and around `region` of the table, by connected components seen from above."""
    x, y, z = np.moveaxis(view.points, -1, 0)
    left, bottom, right, top = region.buffer(0.3).bounds
    is_near = view.is_raised & (z < TALLEST) & (x > left) & (x < right) & (y > bottom) & (y < top)
    # Noise makes specks and threads.
    is_solid = cv2.morphologyEx(is_near.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8)) > 0
    is_solid &= is_near
    _, patches = cv2.connectedComponents(is_solid.view(np.uint8))
    is_solid &= np.isin(patches, patches[is_solid & (z > 2 * view.floor)])
    points = view.points[is_solid].astype(float)
    cells = tuple(((points[:, :2] - (left, bottom)) / _CELL).astype(int).T)
    from_above = np.zeros((math.ceil((right - left) / _CELL) + 1, math.ceil((top - bottom) / _CELL) + 1), np.uint8)
    from_above[cells] = 1
    width = round(LINK / _CELL)
    count, labels = cv2.connectedComponents(cv2.dilate(from_above, np.ones((width, width), np.uint8)))

    label_of_point = labels[cells]
    areas = np.bincount(label_of_point, (view.depth[is_solid] / view.focal) ** 2, count)
    found = []
    for label in np.flatnonzero(areas >= LEAST_AREA / 10):
        mask = np.zeros_like(is_solid)
        mask[is_solid] = label_of_point == label
        found.append(Cluster(mask, points[label_of_point == label]))
    return found


def has_blind_patch(view: DepthView, region: shapely.Polygon) -> bool:
    """Whether something over `region` of the table gives almost no depth, as a shiny or clear object does."""
    is_blind = cv2.blur((~view.is_known).astype(np.float32), (11, 11)) > 0.7
    is_blind &= cv2.dilate(view.is_arm.view(np.uint8), np.ones((41, 41), np.uint8)) == 0  # the arm casts a shadow
    over = np.zeros(is_blind.shape, np.uint8)
    corners = view.project(np.pad(np.array(region.exterior.coords), ((0, 0), (0, 1)))).position
    cv2.fillPoly(over, [corners.clip(-1e4, 1e4).astype(np.int32)], 1)
    pixel_size = np.median(view.depth[view.is_known]) / view.focal
    return bool(np.sum(is_blind & (over > 0)) * pixel_size**2 >= 2 * LEAST_AREA)


def list_places(places: list[Array]) -> str:
    """Points (2,) of the table as text for a message."""
    return " and ".join(f"({x:z.2f}, {y:z.2f})" for x, y in places[:6])
