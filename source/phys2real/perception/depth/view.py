"""A frame, or a window of it, sorted into the table, the arm and what else stands there."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from phys2real.geometry.arrays import Array
from phys2real.perception.depth.arm import Solid, is_inside
from phys2real.perception.depth.frame import DepthFrame
from phys2real.perception.depth.surface import Surface

type Mask = NDArray[np.bool_]

LEAST_NOISE = 0.0008
"""No camera's heights are trusted more than this [m]."""
WINDOW_MARGIN = 0.03
"""A window shows this much around the object's box [m]."""
_NEAR_TABLE = 0.008
_SMOOTHED_STEP = 0.006
"""Smoothing keeps a step in depth that is larger than this [m]."""
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_FAR = np.float32(100.0)


@dataclass(frozen=True)
class Sight:
    """A frame, with what is known of it beforehand."""

    frame: DepthFrame
    table_from_camera: Array
    """(4, 4)."""
    arm: list[Solid] = field(default_factory=list)
    """Where the arm was when the frame was captured, in the table's frame."""

    def whole(self) -> "View":
        """The view of all the frame."""
        return View(self, slice(0, None), slice(0, None))

    def around(self, surface: Surface, pose: Array) -> "View":
        """The view of an object at about this pose. If that is out of the frame, it is of the nearest pixels."""
        (left, bottom, _), (right, top, _) = surface.bounds + np.array([[-WINDOW_MARGIN], [WINDOW_MARGIN]])
        box = np.array(list(itertools.product((left, right), (bottom, top), (0.0, surface.height))))
        corners = surface.placed(box, pose)
        pixels = self.frame.project((corners - self.table_from_camera[:3, 3]) @ self.table_from_camera[:3, :3])
        size = np.array(self.frame.depth.shape[::-1])
        first_column, first_row = pixels.min(axis=0).clip(0, size - 8).astype(int)
        last_column, last_row = pixels.max(axis=0).clip((first_column + 8, first_row + 8), size).astype(int)
        return View(self, slice(first_row, last_row), slice(first_column, last_column))


class Projection(NamedTuple):
    """Where some points (..., 3) of the table's frame appear in a `View`."""

    position: Array
    """(..., 2): the column and the row, with their fractions."""
    pixel: tuple[NDArray[np.intp], NDArray[np.intp]]
    """The nearest row and column, as an index into the view's images."""
    is_in_view: Mask
    depth: Array


class View:
    """The images of a window of a frame. Its points are in the table's frame, levelled on the table around them."""

    def __init__(self, sight: Sight, rows: slice, columns: slice) -> None:
        frame = sight.frame
        self._frame = frame
        self._window = rows, columns
        self.corner = np.array([columns.start, rows.start])
        """The frame's column and row of the window's first pixel."""
        self.focal = frame.intrinsics[0]
        raw = np.ascontiguousarray(frame.depth[rows, columns])
        self.depth: np.ndarray = cv2.bilateralFilter(raw, 5, _SMOOTHED_STEP, 2.0)
        self.is_known: Mask = raw > 0
        self.axes = sight.table_from_camera[:3, :3]
        """(3, 3): the camera's axes, as columns."""
        self.camera = sight.table_from_camera[:3, 3].copy()
        self.rays = frame.rays[rows, columns]
        offsets: np.ndarray = cv2.transform(self.rays * self.depth[..., None], self.axes)

        heights = offsets[::3, ::3, 2][self.is_known[::3, ::3]] + self.camera[2]
        near = heights[np.abs(heights) < _NEAR_TABLE]
        level = float(np.median(near)) if len(near) else 0.0
        # Only the lower half measures the noise, as the feet of objects are in the upper.
        noise = 1.48 * float(np.median(level - near[near <= level])) if len(near) else 0.0
        self.camera[2] -= level
        self.points: np.ndarray = offsets + self.camera.astype(np.float32)
        """(rows, columns, 3)."""
        self.noise = max(noise, LEAST_NOISE)
        """The standard deviation of the table's height [m]."""
        self.floor = 0.001 + 2.5 * self.noise
        """What is lower than this cannot be told from the table [m]."""
        self.tolerance = 0.0025 + 2 * self.noise
        """A measured point this near a surface lies on it [m]."""

        is_above = self.is_known & (self.points[..., 2] > self.floor)
        arm = np.zeros(raw.shape, np.uint8)
        arm[is_above] = is_inside(sight.arm, self.points.reshape(-1, 3).compress(is_above.ravel(), axis=0))
        self.is_arm: Mask = cv2.dilate(arm, _NEIGHBOURS) > 0
        self.nearest_depth: np.ndarray = cv2.erode(np.where(self.is_known, self.depth, _FAR), _NEIGHBOURS)
        """For each pixel, the least depth that it or a neighbour has; far away if none has one."""
        is_smeared = self.depth - self.nearest_depth > 2 * self.tolerance  # it may lie between two surfaces
        self.is_raised: Mask = is_above & ~self.is_arm & ~is_smeared
        self.is_table: Mask = self.is_known & ~is_above
        """Or anything lower."""

    @cached_property
    def raised(self) -> Array:
        """The points (n, 3) that are neither the table nor the arm."""
        return self.points.reshape(-1, 3).compress(self.is_raised.ravel(), axis=0).astype(float)

    @cached_property
    def is_flat(self) -> Mask:
        """The pixels around which all is known, and at about one height."""
        heights = np.where(self.is_known, self.points[..., 2], np.float32(-1))
        return cv2.morphologyEx(heights, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8)) < 1.5 * self.tolerance

    @cached_property
    def to_table(self) -> Array:
        """For each pixel, the distance in pixels to one that shows the table."""
        return distance_to(self.is_table)

    @cached_property
    def overshoot(self) -> Array:
        """For each pixel, how far it is into the bare table, in pixels; 0 elsewhere.

        Cameras leave holes along edges, so the table is taken to reach into a hole, up to its middle.
        """
        to_rest = distance_to(self.is_known & ~self.is_table)
        is_bare = (self.to_table < to_rest) & (self.to_table < 1.5)
        return (distance_to(~is_bare) - 0.5).clip(0, 1000)

    @cached_property
    def grey(self) -> Array | None:
        """The brightness of each pixel, from 0 to 255, if the frame has colour."""
        if self._frame.colour is None:
            return None
        colour = np.ascontiguousarray(self._frame.colour[self._window])
        return cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY).astype(np.float32)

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


def distance_to(mask: Mask) -> np.ndarray:
    """For each pixel, the distance in pixels to the nearest of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
