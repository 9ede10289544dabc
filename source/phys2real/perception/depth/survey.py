"""A map of the table from a still depth picture: obstacles with their shadows, the table's edge, and what is in view.

One camera sees only the near side of a thing. So all the space that a thing hides from it counts as solid.
"""

import itertools
import math
from collections.abc import Iterator

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point, Vector3
from phys2real.hardware.safety import hazard_heights
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.segmentation import CELL, Grid, Segmenter, Segments, opened
from phys2real.task.obstacles import GREATEST_HEIGHT, MAX_OBSTACLE_CORNERS, MAX_OBSTACLES, Layout, Obstacle
from phys2real.task.table_top import largest_piece

PADDING = 0.008
"""A thing's outline is grown by at least this, for the edge that gave no depth and for the camera's error [m]."""
EXPLAINED = 0.006
"""A point that is this near a known obstacle belongs to it [m]."""
EDGE_MARGIN = 0.008
"""The table is taken to end this far inside the edge that the camera sees [m]."""
LEAST_DROP_AREA = 0.001
"""The table has an edge in the zone if the camera sees this much of the zone to be missing [m²]."""
HEIGHT_STEP = 0.005
"""A raster of heights counts in these [m]. Its greatest value stands for any height."""
_ANY_HEIGHT = 255
_SIMPLIFYING = 0.0025
_STEREO_STRIP = 0.04
"""Beside an inner corner of the table, so much of the drop may be in the stereo shadow [m]."""


def height_map(grid: Grid, obstacles: Layout) -> NDArray[np.float32]:
    """For each cell, the height up to which a measured point belongs to one of the obstacles [m]; else zero."""
    steps = grid.blank()
    for obstacle in sorted(obstacles, key=lambda each: each.top):
        grid.filled(
            steps, shapely.Polygon(obstacle.polygon).buffer(EXPLAINED), int(_in_steps(obstacle.top + EXPLAINED))
        )
    return np.where(steps == _ANY_HEIGHT, np.float32(np.inf), np.float32(HEIGHT_STEP) * steps)


def find_obstacles(
    segmenter: Segmenter, segments: Segments, known: Layout, pusher: Pusher
) -> tuple[list[Obstacle], list[Vector3]]:
    """The prisms that hold each thing but the `known` obstacles, with all that it hides from the camera.

    A shadow gets lower with distance, and the arm needs far more room beside what is as high as its wrist. So a tall
    thing becomes one prism for each of the pusher's `hazard_heights`: the higher, the shorter.

    Returns the prisms, and for each thing the x and y of its visible side and its height [m].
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
    for low, high in itertools.pairwise((0.0, *hazard_heights(pusher), GREATEST_HEIGHT)):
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


def find_table_top(segmenter: Segmenter, segments: Segments) -> tuple[Point, ...]:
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


def find_field_of_view(segmenter: Segmenter, segments: Segments) -> tuple[Point, ...]:
    """The corners of the convex part of the zone that the camera has in its picture."""
    is_seen = (segments.depth > 0) | segments.is_blind
    return tuple(_hull(segmenter.ground[is_seen & segmenter.looks_at_zone]).simplify(CELL).exterior.coords[:-1])


def _in_steps(heights: Array | float) -> NDArray[np.uint8]:
    return np.ceil(np.divide(heights, HEIGHT_STEP)).clip(1, _ANY_HEIGHT).astype(np.uint8)


def _hull(points: Array) -> shapely.Polygon:
    if len(points) < 3:
        return shapely.Polygon()
    hull = shapely.multipoints(cv2.convexHull(points.astype(np.float32))[:, 0]).convex_hull
    return hull if hull.area else shapely.Polygon()


def _shadow_heights(segmenter: Segmenter, points: Array, steps: NDArray[np.uint8], level: float) -> NDArray[np.uint8]:
    """A raster with the height, in `steps`, of the highest of the points (n, 3) that hides the `level` over a cell."""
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
