"""Labelling a depth frame's pixels for obstacle detection: the table, the drop beyond its edge, and other things.

`view.DepthView` keeps only the pixels that it can trust, in order to fit a pose. This module errs the other way:
whatever is not the bare table, the arm or the pushed object counts as something that could be hit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.transforms import transform_points
from phys2real.perception.depth.arm import ConvexSolid, is_inside
from phys2real.perception.depth.view import Mask, distance_to
from phys2real.perception.frames import DepthFrame

CELL = 0.004
"""The side of a cell of a `TableGrid` [m]."""
LEAST_AREA = 2.5e-4
"""A patch of pixels counts if it covers this much across the line of sight [m²]. Noise makes smaller ones."""
LEAST_DROP = 0.03
"""A point this far below the table's plane lies beyond the table's edge [m]."""
STEREO_BASELINE = 0.06
"""The assumed baseline of a stereo camera [m]. Its disparity is the width of the depthless strip beside a near surface.
"""
FRINGE_WIDTH = 0.02
"""A thing may extend this far into the adjoining pixels that have no depth [m]."""
BLIND_WIDTH = 0.025
BLIND_SHARE = 0.7
"""A patch of `BLIND_WIDTH` [m] that lacks depth in this fraction of its pixels may be a shiny or clear thing."""
BLIND_BORDER = 0.08
"""A stereo camera may have no depth in this fraction of the columns, at the left and the right of the image."""
_FARTHEST = 4.0


class TableGrid:
    """A 2D grid over a convex `zone` of the table. A raster on it has a row for each y, and a column for each x."""

    def __init__(self, zone: shapely.Polygon) -> None:
        left, bottom, right, top = zone.bounds
        self._origin = np.array([left, bottom]) - 2 * CELL
        self.shape = round((top - bottom) / CELL) + 5, round((right - left) / CELL) + 5
        self.in_zone: Mask = self.filled(self.blank(), zone, 1) > 0

    def blank(self) -> NDArray[np.uint8]:
        """A raster of zeros."""
        return np.zeros(self.shape, np.uint8)

    def cells(self, points: Array) -> NDArray[np.int32]:
        """The column and the row (..., 2) under points (..., 2 or 3) of the table [m]. They may be off the grid."""
        return np.rint((points[..., :2] - self._origin) / CELL).astype(np.int32)

    def centres(self, cells: np.ndarray) -> Array:
        """The points (..., 2) of the table [m] in the middle of cells (..., 2)."""
        return self._origin + CELL * cells

    def at(self, raster: np.ndarray, points: Array) -> np.ndarray:
        """The raster's values under points (..., 2 or 3). A point off the grid gets the nearest border cell's value."""
        cells = self.cells(points)
        return raster[cells[..., 1].clip(0, self.shape[0] - 1), cells[..., 0].clip(0, self.shape[1] - 1)]

    def filled(self, raster: NDArray[np.uint8], polygon: shapely.Polygon, value: int) -> NDArray[np.uint8]:
        """Fill a polygon in a raster, in place, and return the raster.

        Args:
            raster: A raster on this grid.
            polygon: The polygon, in the table frame [m].
            value: The value to write, from 0 to 255.
        """
        cv2.fillPoly(raster, [self.cells(np.array(polygon.exterior.coords))], value)
        return raster

    def polygons(self, mask: Mask) -> list[shapely.Polygon]:
        """The separate areas of a raster's cells, with their holes. Their edges run through the outermost centres."""
        rings, family = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        areas = [shapely.Polygon(self.centres(ring[:, 0])).buffer(0) if len(ring) > 2 else None for ring in rings]
        parents = family[0, :, 3] if rings else np.empty(0)
        found = []
        for index in np.flatnonzero(parents < 0):
            holes = shapely.union_all([areas[hole] for hole in np.flatnonzero(parents == index)])
            found += shapely.get_parts(shapely.difference(areas[index], holes)).tolist()
        return [polygon for polygon in found if polygon.area > 0]


@dataclass(frozen=True)
class PixelLabels:
    """One frame's labels, as images (rows, columns). A pixel in no mask is the arm, the object, or unclear."""

    depth: NDArray[np.float32]
    points: NDArray[np.float32]
    """(rows, columns, 3): each pixel's point in the table frame [m]. For a blind pixel, the highest that it could be.
    """
    is_table: Mask
    """The pixel sees the bare table, away from the foot of anything that stands on it."""
    is_drop: Mask
    """The pixel sees past the table's edge."""
    is_thing: Mask
    """The pixel sees something above the table that is in the zone, or occludes a part of it."""
    is_blind: Mask
    """The pixel has no depth, and is in a patch that may be a shiny or clear thing in the zone."""


class Segmenter:
    """Labels the pixels of frames from one fixed camera.

    Args:
        frame: Any frame of that camera, for its size and intrinsics.
        step: Only every `step`-th row and column is labelled.
        table_from_camera: The camera's pose (4, 4) in the table frame.
        grid: The grid over the zone to watch.
        table: The table's corners [m], if they are known. Missing depth beyond them is then taken to be the floor.
    """

    def __init__(
        self, frame: DepthFrame, step: int, table_from_camera: Array, grid: TableGrid, table: Sequence[Point] = ()
    ) -> None:
        self._step = step
        self._frame = frame.subsampled(step)
        self._camera_from_table = np.linalg.inv(table_from_camera)
        self.grid = grid
        self.camera = table_from_camera[:3, 3].astype(np.float32)
        self._directions: np.ndarray = cv2.transform(self._frame.rays, table_from_camera[:3, :3])
        self.ground = self.shadow(self.camera + self._directions, height=0.0)
        """(rows, columns, 2): where each pixel's ray meets the table's plane [m]."""
        self.looks_at_zone: Mask = grid.at(grid.in_zone, self.ground)
        self._focal = self._frame.intrinsics[0]
        self._table_depth = self.camera[2] / (-self._directions[..., 2]).clip(min=1e-3)
        in_zone = self._table_depth[self.looks_at_zone]
        self._usual_range = float(np.median(in_zone)) if len(in_zone) else 1.0
        self._expects_depth = self.looks_at_zone.copy()
        border = round(BLIND_BORDER * self.ground.shape[1])
        self._expects_depth[:, :border] = self._expects_depth[:, -border:] = False
        if table:
            self._expects_depth &= grid.at(grid.filled(grid.blank(), shapely.Polygon(table), 1), self.ground) > 0

    def shadow(self, points: Array, height: float) -> Array:
        """The x and y (..., 2) at which the camera's rays through points (..., 3) descend to `height` [m].

        A ray that never does gives a far point.
        """
        rays = points - self.camera
        descent = np.maximum(-rays[..., 2], 1e-6) if height < self.camera[2] else np.zeros_like(rays[..., 2])
        farthest = _FARTHEST / np.hypot(rays[..., 0], rays[..., 1]).clip(min=1e-6)
        length = np.where(
            descent > 0, np.minimum((self.camera[2] - height) / descent.clip(min=1e-6), farthest), farthest
        )
        return self.camera[:2] + rays[..., :2] * length[..., None]

    def segment(self, frame: DepthFrame, known: list[ConvexSolid], lowest: float) -> PixelLabels:
        """Label one frame.

        Args:
            frame: The frame.
            known: The volumes of the arm and of the pushed object.
            lowest: Points within this distance of the table's plane count as the table [m].
        """
        depth = np.ascontiguousarray(frame.depth[:: self._step, :: self._step])
        points = self.camera + self._directions * depth[..., None]
        heights = points[..., 2]
        has_depth = depth > 0
        is_thing = has_depth & (heights > lowest)
        raised = points[is_thing]
        is_known = np.zeros_like(is_thing)
        is_known[is_thing] = is_inside(known, raised)
        is_thing[is_thing] = self.looks_at_zone[is_thing] | self.grid.at(self.grid.in_zone, raised)
        # Along a silhouette, a pixel's depth may lie anywhere between the two surfaces.
        is_thing &= ~dilated(is_known, 3, 3)
        is_thing = self.large_patches(is_thing, depth)
        is_drop = opened(has_depth & (heights < -LEAST_DROP))

        is_beside_known = self._silhouettes(known)
        is_blind = self._blind_patches(depth, is_thing, is_drop, is_beside_known)
        if is_blind.any():
            is_blind = self._stand_up(is_blind, depth, points)
        is_table = has_depth & (np.abs(heights) <= lowest) & ~is_beside_known & ~dilated(is_thing, 9, 3)
        return PixelLabels(depth, points, is_table, is_drop, is_thing, is_blind)

    def fringe(self, mask: Mask, segments: PixelLabels) -> Array:
        """Points (n, 3) for the pixels without depth around the things in `mask`, at the nearest one's depth.

        A camera loses the depth along a thing's edges, and of its thin or dark tips. No point is put above its pixel.
        """
        gaps, (rows, columns) = ndimage.distance_transform_edt(~mask, return_indices=True)
        is_fringe = (segments.depth == 0) & ~mask & (gaps * self._usual_range / self._focal <= FRINGE_WIDTH)
        nearest = segments.points[rows[is_fringe], columns[is_fringe]]
        directions = self._directions[is_fringe]
        depths = (nearest - self.camera) @ self._camera_from_table[2, :3]
        level_depths = (self.camera[2] - nearest[:, 2]) / (-directions[:, 2]).clip(min=1e-3)
        return self.camera + directions * np.maximum(depths, level_depths)[:, None]

    def large_patches(self, mask: Mask, depth: Array) -> Mask:
        """The mask without threads of single pixels, and without patches that cover less than `LEAST_AREA`."""
        solid = opened(mask)
        if not solid.any():
            return solid
        count, labels = cv2.connectedComponents(solid.view(np.uint8))
        ranges = np.where(depth[solid] > 0, depth[solid], self._usual_range)
        labels = np.asarray(labels, np.int32)
        is_large = np.bincount(labels[solid], (ranges / self._focal) ** 2, count) >= LEAST_AREA
        return is_large[labels]

    def _silhouettes(self, solids: list[ConvexSolid]) -> Mask:
        """The pixels that the solids cover, with the strips beside them in which a stereo camera has no depth."""
        covered = np.zeros(self.looks_at_zone.shape, np.uint8)
        beside = np.array([STEREO_BASELINE, 0.0, 0.0])
        for solid in solids:
            corners = transform_points(self._camera_from_table, solid.corners)
            pixels = self._frame.project(np.vstack([corners - beside, corners + beside])).clip(-1e4, 1e4)
            cv2.fillConvexPoly(covered, cv2.convexHull(pixels.astype(np.int32)), 1)
        return dilated(covered > 0, 5, 5)

    def _blind_patches(self, depth: Array, is_thing: Mask, is_drop: Mask, is_beside_known: Mask) -> Mask:
        """The patches without depth that are no stereo shadow of the arm, the object, a thing or the table's edge."""
        disparity = STEREO_BASELINE * self._focal
        window = 2 * round(disparity / self._usual_range) + 1
        is_missing = (depth == 0) & self._expects_depth & ~is_beside_known & ~dilated(is_drop, 7, window)
        if is_thing.any():
            nearest = cv2.erode(np.where(is_thing, depth, np.float32(np.inf)), np.ones((3, window), np.uint8))
            is_missing &= distance_to(is_thing) > disparity * (1 / nearest - 1 / self._table_depth) + 1
        width = max(3, round(BLIND_WIDTH * self._focal / self._usual_range))
        is_core = cv2.blur(is_missing.view(np.uint8) * np.uint8(255), (width, width)) > 255 * BLIND_SHARE
        return is_missing & dilated(is_core, width, width)

    def _stand_up(self, is_blind: Mask, depth: Array, points: Array) -> Mask:
        """Set the blind pixels' `points` as if they stood upright on the nearest measured point below their patch.

        Returns:
            The blind pixels, and all above them up to the next measured one, since the thing may be that tall.
        """
        foot_rows = _next_row_below(depth > 0)
        is_blind = _next_row_below(is_blind) < foot_rows
        rows, columns = np.nonzero(is_blind)
        below = foot_rows[rows, columns].clip(max=len(depth) - 1), columns
        is_raised = (depth[below] > 0) & (points[below][:, 2] > 0)
        feet = np.where(is_raised[:, None], points[below][:, :2], self.ground[below])
        directions = self._directions[rows, columns]
        patches = ndimage.label(is_blind)[0][rows, columns]
        distances = np.full(patches.max() + 1, np.inf)
        np.minimum.at(distances, patches, np.linalg.norm(feet - self.camera[:2], axis=1))
        ranges = distances[patches] / np.linalg.norm(directions[:, :2], axis=1)
        points[rows, columns] = self.camera + directions * ranges[:, None]
        return is_blind


def _next_row_below(mask: Mask) -> NDArray[np.intp]:
    """For each pixel, the first row from its own downwards that is in the mask; or else the number of rows."""
    rows = np.where(mask, np.arange(len(mask))[:, None], len(mask))
    return np.minimum.accumulate(rows[::-1], axis=0)[::-1]


def dilated(mask: Mask, rows: int, columns: int) -> Mask:
    """Dilate a mask with a rectangle.

    Args:
        mask: The mask.
        rows: The rectangle's height [px].
        columns: The rectangle's width [px].
    """
    return cv2.dilate(mask.view(np.uint8), np.ones((rows, columns), np.uint8)) > 0


def opened(mask: Mask) -> Mask:
    """The morphological opening of a mask with a 2 x 2 square."""
    block = np.ones((2, 2), np.uint8)
    return cv2.dilate(cv2.erode(mask.view(np.uint8), block, anchor=(0, 0)), block, anchor=(1, 1)) > 0
