"""Mapping obstacles and the table's edge with a depth camera, and detecting changes during a trial.

Before a trial, a survey turns a denoised frame into obstacle prisms, the table's polygon and the field of view. One
camera sees only the near side of a thing, so all the space that the thing occludes (its shadow) counts as solid. A
patch with no depth counts as a shiny or clear thing, as tall as it could be. During the trial, every frame is compared
with the survey.

This is no safety-rated guard for people. It cannot see what is outside the image, or wholly behind the object or the
arm.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point, Vector3
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import CellLayout
from phys2real.perception.depth.arm import ConvexSolid, is_inside
from phys2real.perception.depth.plane import follow_table
from phys2real.perception.depth.segmentation import CELL, PixelLabels, Segmenter, TableGrid, dilated, opened
from phys2real.perception.depth.view import Mask
from phys2real.perception.frames import DepthFrame
from phys2real.perception.observations import Disturbance, SeenSurroundings
from phys2real.task.surroundings import (
    FOREARM_CLEARANCE,
    GREATEST_HEIGHT,
    HEIGHT_MARGIN,
    MAX_OBSTACLE_CORNERS,
    MAX_OBSTACLES,
    Layout,
    Obstacle,
    largest_piece,
)

PADDING = 0.008
"""The least margin around an obstacle, for edges that gave no depth and for the camera's error [m]."""
EXPLAINED = 0.006
"""A point that is this near a known obstacle belongs to it [m]."""
EDGE_MARGIN = 0.008
"""The table is taken to end this far inside the edge that the camera sees [m]."""
LEAST_DROP_AREA = 0.001
"""The table has an edge in the zone if the camera sees at least this area of the zone to be missing [m²]."""
HEIGHT_STEP = 0.005
"""The resolution of a height map [m]. The map's largest value stands for an unknown height."""
_ANY_HEIGHT = 255
_SIMPLIFYING = 0.0025
_STEREO_STRIP = 0.04
"""Beside an inner corner of the table, so much of the drop may be in the stereo shadow [m]."""


def height_map(grid: TableGrid, obstacles: Layout) -> NDArray[np.float32]:
    """For each cell of the grid, the height [m] up to which a point belongs to one of the obstacles; 0 if none."""
    steps = grid.blank()
    for obstacle in sorted(obstacles, key=lambda each: each.top):
        grid.filled(
            steps, shapely.Polygon(obstacle.polygon).buffer(EXPLAINED), int(_in_steps(obstacle.top + EXPLAINED))
        )
    return np.where(steps == _ANY_HEIGHT, np.float32(np.inf), np.float32(HEIGHT_STEP) * steps)


def find_obstacles(
    segmenter: Segmenter, segments: PixelLabels, known: Layout, pusher: Pusher
) -> tuple[list[Obstacle], list[Vector3]]:
    """Find the prisms that contain each thing in view and its shadow.

    A shadow gets lower with distance, and the arm needs far more room beside what is as tall as its wrist. So a tall
    thing becomes up to three prisms, of which the higher are the shorter.

    Args:
        segmenter: What labelled the frame.
        segments: The frame's labels.
        known: Obstacles that are already known. Their points are ignored.
        pusher: The pusher, whose shape decides the heights at which a shadow is cut.

    Returns:
        The prisms, and for each thing the x and y of its visible side and its height [m].
    """
    grid = segmenter.grid
    is_new = segments.is_thing | segments.is_blind
    suspects = segments.points[is_new]
    known_heights = grid.at(height_map(grid, known), suspects)
    # A blind pixel's height is only a bound, so one that is over a known obstacle is taken to be a part of it.
    is_new[is_new] = np.where(segments.is_blind[is_new], known_heights == 0, suspects[:, 2] > known_heights)
    is_new = segmenter.large_patches(is_new, segments.depth)
    points = segments.points[is_new]
    if len(points):
        points = np.concatenate([points, segmenter.fringe(is_new, segments)])
    steps = _in_steps(points[:, 2])
    steps[: is_new[:2].sum()] = _ANY_HEIGHT  # what reaches the top of the picture may go on above it

    prisms: list[Obstacle] = []
    things: list[Vector3] = []
    for low, high in itertools.pairwise((0.0, *_clearance_heights(pusher), GREATEST_HEIGHT)):
        is_higher = steps * HEIGHT_STEP > low
        heights = _shadow_heights(segmenter, points[is_higher], steps[is_higher], low)
        for area in grid.polygons(heights > 0):
            is_within = grid.filled(grid.blank(), area, 1) > 0
            highest = int(heights[is_within].max())
            top = GREATEST_HEIGHT if highest == _ANY_HEIGHT else round(highest * HEIGHT_STEP, 3)
            prisms += [Obstacle(polygon=corners, height=min(top, high)) for corners in _simple_pieces(area)]
            if low == 0:
                visible = points[grid.at(is_within, points), :2]
                x, y = np.median(visible, axis=0).tolist() if len(visible) else area.centroid.coords[0]
                things.append((x, y, top))
    if len(known) + len(prisms) > MAX_OBSTACLES:
        raise InputError("The camera sees too many other things on the table. Clear some away.")
    return prisms, things


def find_table_top(segmenter: Segmenter, segments: PixelLabels) -> tuple[Point, ...]:
    """The corners of the part of the zone that is seen to be table; or none, if no edge is seen in the zone.

    Where the arm or a thing hides the edge, it is taken to run straight between the parts that are seen.
    """
    grid = segmenter.grid
    cells = grid.blank()
    columns, rows = grid.cells(segmenter.ground[segments.is_drop & segmenter.looks_at_zone]).T
    cells[rows, columns] = 1
    is_drop = cv2.morphologyEx(cells, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)) > 0
    if is_drop.sum() * CELL**2 < LEAST_DROP_AREA:
        return ()
    top = _hull(segmenter.ground[opened(segments.is_table) & segmenter.looks_at_zone])
    notches = shapely.union_all(grid.polygons(is_drop)).intersection(top.buffer(-_STEREO_STRIP / 4))
    top = top.difference(notches.buffer(_STEREO_STRIP, join_style="mitre", mitre_limit=1.5))
    # The zone cuts the polygon off far from the workspace, so shrinking it there as well costs nothing.
    largest = largest_piece(top.simplify(_SIMPLIFYING).buffer(-EDGE_MARGIN, join_style="mitre"))
    if not largest.area:
        raise InputError("The camera sees hardly any table in the workspace. Aim it there, and calibrate again.")
    return tuple(_without_holes(largest).exterior.coords[:-1])


def find_field_of_view(segmenter: Segmenter, segments: PixelLabels) -> tuple[Point, ...]:
    """The corners [m] of the convex part of the zone that is in the image."""
    is_seen = (segments.depth > 0) | segments.is_blind
    return tuple(_hull(segmenter.ground[is_seen & segmenter.looks_at_zone]).simplify(CELL).exterior.coords[:-1])


def _clearance_heights(pusher: Pusher) -> tuple[float, float]:
    """The tallest obstacle [m] that the wrist or the Hand's palm clears, and the tallest that the forearm clears."""
    below = HEIGHT_MARGIN + 1e-4
    return round(pusher.shape.overhang_height - below, 4), round(pusher.length + FOREARM_CLEARANCE - below, 4)


def _in_steps(heights: Array | float) -> NDArray[np.uint8]:
    return np.ceil(np.divide(heights, HEIGHT_STEP)).clip(1, _ANY_HEIGHT).astype(np.uint8)


def _hull(points: Array) -> shapely.Polygon:
    if len(points) < 3:
        return shapely.Polygon()
    hull = shapely.multipoints(cv2.convexHull(points.astype(np.float32))[:, 0]).convex_hull
    return hull if hull.area else shapely.Polygon()


def _shadow_heights(segmenter: Segmenter, points: Array, steps: NDArray[np.uint8], level: float) -> NDArray[np.uint8]:
    """A height map: for each cell, the height in `steps` of the tallest point (n, 3) that occludes `level` there."""
    grid = segmenter.grid
    heights = grid.blank()
    lines = grid.cells(np.stack([points[:, :2], segmenter.shadow(points, level)], axis=1))
    for step in np.unique(steps).tolist():
        cv2.polylines(heights, list(lines[steps == step]), isClosed=False, color=step)
    width = 2 * math.ceil(PADDING / CELL) + 1
    return np.asarray(cv2.dilate(heights * grid.in_zone, np.ones((width, width), np.uint8)), np.uint8)


def _simple_pieces(area: shapely.Polygon) -> Iterator[tuple[Point, ...]]:
    """The corners of polygons that cover an area, and have neither holes nor too many corners for an obstacle."""
    grown = area.simplify(_SIMPLIFYING).buffer(_SIMPLIFYING, join_style="mitre", mitre_limit=1.2)
    if not grown.interiors and len(grown.exterior.coords) <= MAX_OBSTACLE_CORNERS:
        yield tuple(grown.exterior.coords[:-1])
        return
    left, bottom, right, top = area.bounds
    middle = (area.interiors[0] if area.interiors else area.envelope).centroid
    if right - left > top - bottom:
        half = shapely.box(left, bottom, middle.x, top)
    else:
        half = shapely.box(left, bottom, right, middle.y)
    for part in shapely.get_parts([area.intersection(half), area.difference(half)]):
        if part.area > CELL**2:
            yield from _simple_pieces(part)


def _without_holes(top: shapely.Polygon) -> shapely.Polygon:
    """A table's polygon can have no hole, so a slit joins each to the nearest edge."""
    while top.interiors:
        slit = shapely.shortest_line(top.interiors[0], top.exterior).buffer(CELL / 2, quad_segs=1)
        top = largest_piece(top.difference(slit))
    return top


ZONE_MARGIN = 0.17
"""The watched zone extends this far beyond the object's region and the robot's base, for the wrist's reach [m]."""
LOWEST_SURVEYED = 0.007
LOWEST_WATCHED = 0.01
"""A thing is told from the table above these heights: in a denoised frame, and in a single frame [m]."""
NEAR = 0.06
"""A thing that appears within this distance of the arm's or the object's volumes ends the trial [m]."""
DEPTH_CHANGE = 0.012
"""The least change of depth that counts, at a range of 1 m [m]. Like the noise, it grows with the range squared."""
SETTLING_SECONDS = 1.0
"""A new thing that has not moved for this long has been put down [s]."""
_FAR = np.float32(100.0)


class ObstacleMonitor:
    """Surveys one denoised frame, and compares later frames with it.

    Args:
        still: The denoised frame.
        solids: The volumes of the arm and of the pushed object in that frame.
        table_from_camera: The camera's calibrated pose (4, 4) in the table frame.
        region: The part of the table in which the object may be.
        cell: The obstacles and the table that the user states. The shadows of those obstacles count as free.
        earlier: The result of this trial's last survey. It still counts, since the arm may now hide what it found.
    """

    def __init__(
        self,
        still: DepthFrame,
        solids: list[ConvexSolid],
        table_from_camera: Array,
        region: shapely.Polygon,
        cell: CellLayout,
        earlier: SeenSurroundings | None = None,
    ) -> None:
        self.cell = cell
        given = cell.obstacles
        grid = TableGrid(
            shapely.multipoints([(0.0, 0.0), *shapely.get_coordinates(region)]).convex_hull.buffer(ZONE_MARGIN)
        )
        levelled = table_from_camera.copy()
        levelled[2] = follow_table(still, table_from_camera)[2]  # heights count from the plane that is measured now
        step = still.thinning
        fine = Segmenter(still, step, levelled, grid, cell.table)
        segments = fine.segment(still, solids, LOWEST_SURVEYED)
        seen = earlier or SeenSurroundings((), (), find_table_top(fine, segments), find_field_of_view(fine, segments))
        prisms, things = find_obstacles(fine, segments, [*given, *seen.obstacles], cell.pusher)
        self.surroundings = replace(seen, obstacles=(*seen.obstacles, *prisms), things=(*seen.things, *things))

        self._segmenter = Segmenter(still, 2 * step, levelled, grid, cell.table)
        self._known_heights = height_map(grid, [*given, *self.surroundings.obstacles])
        reference = self._segmenter.segment(still, solids, LOWEST_SURVEYED)
        nearest = cv2.erode(np.where(reference.depth > 0, reference.depth, _FAR), np.ones((5, 5), np.uint8))
        self._free_until = np.where(nearest < _FAR, nearest - DEPTH_CHANGE * nearest**2, 0.0)
        """For each pixel, the depth up to which the survey saw empty space [m]."""
        self._was_bare = reference.is_table | reference.is_drop
        self._was_surveyed = dilated(reference.is_thing | reference.is_blind, 3, 3)

        self.disturbance: Disturbance | None = None
        """Set from the second frame in a row that differs from the survey. Only a new survey clears it."""
        self._changed_frames = 0
        self._at_rest: tuple[float, Mask, Array] | None = None
        """The time at which the changed pixels last moved, those pixels, and the depths then."""

    def update(self, frame: DepthFrame, solids: list[ConvexSolid]) -> bool:
        """Compare a frame, in which the arm and the object fill these `solids`, with the survey.

        Returns:
            Whether there is a `disturbance` that has been at rest for `SETTLING_SECONDS`, so that a new survey is due.
        """
        segments = self._segmenter.segment(frame, solids, LOWEST_WATCHED)
        is_changed, has_appeared = self._changes(segments)
        self._changed_frames = self._changed_frames + 1 if is_changed.any() else 0
        if self._changed_frames >= 2 and not (self.disturbance and self.disturbance.is_near):
            is_near = np.zeros_like(has_appeared)
            is_near[has_appeared] = is_inside([solid.grown(NEAR) for solid in solids], segments.points[has_appeared])
            # Single pixels of a far thing's silhouette may have any depth behind it.
            near = segments.points[self._segmenter.large_patches(is_near, segments.depth)]
            x, y, _ = np.median(near if len(near) else segments.points[is_changed], axis=0).tolist()
            self.disturbance = Disturbance((x, y), is_near=len(near) > 0)
        if self.disturbance is None:
            return False
        if self._at_rest is None or self._has_moved(segments, is_changed, *self._at_rest[1:]):
            self._at_rest = frame.time, is_changed, segments.depth
        return frame.time - self._at_rest[0] >= SETTLING_SECONDS

    def _changes(self, segments: PixelLabels) -> tuple[Mask, Mask]:
        """The pixels that show something new; and of those, the ones in space that was seen to be empty.

        The others were hidden during the survey, so what they show may have been there all along.
        """
        is_nearer = segments.is_thing & (segments.depth < self._free_until)
        is_uncharted = (segments.is_thing | segments.is_blind) & ~self._was_surveyed
        points = segments.points[is_uncharted]
        is_uncharted[is_uncharted] = points[:, 2] > self._segmenter.grid.at(self._known_heights, points)
        is_changed = self._segmenter.large_patches(is_nearer | is_uncharted, segments.depth)
        return is_changed, is_changed & (is_nearer | self._was_bare)

    def _has_moved(self, segments: PixelLabels, is_changed: Mask, was_changed: Mask, old_depth: Array) -> bool:
        depth = segments.depth
        differs = np.abs(depth - old_depth) > 2 * DEPTH_CHANGE * depth**2
        has_moved = np.where((depth > 0) & (old_depth > 0), differs & (is_changed | was_changed), False)
        has_moved |= (is_changed & ~dilated(was_changed, 5, 5)) | (was_changed & ~dilated(is_changed, 5, 5))
        return bool(self._segmenter.large_patches(has_moved, depth).any())
