"""Watching the table during a trial, for anything that was not in the last survey."""

from dataclasses import replace

import cv2
import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.hardware.cell import Cell
from phys2real.perception.depth.arm import Solid, is_inside
from phys2real.perception.depth.frame import DepthFrame
from phys2real.perception.depth.plane import follow_table
from phys2real.perception.depth.segmentation import Grid, Segmenter, Segments, dilated
from phys2real.perception.depth.survey import find_field_of_view, find_obstacles, find_table_top, height_map
from phys2real.perception.depth.view import Mask
from phys2real.perception.observations import Disturbance, Surroundings

ZONE_MARGIN = 0.17
"""Things count up to this far beyond the region that the object is in, and around the base: the wrist's reach [m]."""
LOWEST_SURVEYED = 0.007
LOWEST_WATCHED = 0.01
"""A thing is told from the table above these heights: in a still picture, and in one noisy frame [m]."""
NEAR = 0.06
"""Something that appears within this distance of the arm or the object, beyond their margins, ends the trial [m]."""
DEPTH_CHANGE = 0.012
"""A depth of 1 m has changed if it differs by this much [m]. Like the noise, it grows with the square of the depth."""
SETTLING_SECONDS = 1.0
"""What has not moved for this long has been put down."""
_FAR = np.float32(100.0)


class TableWatch:
    """The survey of one still picture, and the comparison of later frames with it.

    Args:
        still: A picture with little noise.
        solids: The arm and the pushed object in that picture.
        table_from_camera: The camera's calibrated pose (4, 4).
        region: Where on the table the object may be.
        cell: Its obstacles and its table are what the user states. The user vouches for what those obstacles hide.
        earlier: What the last survey of this trial found. That still counts, since the arm may hide it now.
    """

    def __init__(
        self,
        still: DepthFrame,
        solids: list[Solid],
        table_from_camera: Array,
        region: shapely.Polygon,
        cell: Cell,
        earlier: Surroundings | None = None,
    ) -> None:
        self.cell = cell
        given = cell.obstacles
        grid = Grid(shapely.multipoints([(0.0, 0.0), *shapely.get_coordinates(region)]).convex_hull.buffer(ZONE_MARGIN))
        levelled = table_from_camera.copy()
        levelled[2] = follow_table(still, table_from_camera)[2]  # heights count from the plane that is measured now
        step = still.thinning
        fine = Segmenter(still, step, levelled, grid, cell.table)
        segments = fine.segment(still, solids, LOWEST_SURVEYED)
        seen = earlier or Surroundings((), (), find_table_top(fine, segments), find_field_of_view(fine, segments))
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

    def update(self, frame: DepthFrame, solids: list[Solid]) -> bool:
        """Compare a frame, in which the arm and the object fill these `solids`, with the survey.

        Returns whether there is a `disturbance`, and all has since been at rest for `SETTLING_SECONDS`.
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

    def _changes(self, segments: Segments) -> tuple[Mask, Mask]:
        """The pixels that show something new; and of those, the ones in space that was seen to be empty.

        The others were hidden during the survey, so what they show may have been there all along.
        """
        is_nearer = segments.is_thing & (segments.depth < self._free_until)
        is_uncharted = (segments.is_thing | segments.is_blind) & ~self._was_surveyed
        points = segments.points[is_uncharted]
        is_uncharted[is_uncharted] = points[:, 2] > self._segmenter.grid.at(self._known_heights, points)
        is_changed = self._segmenter.large_patches(is_nearer | is_uncharted, segments.depth)
        return is_changed, is_changed & (is_nearer | self._was_bare)

    def _has_moved(self, segments: Segments, is_changed: Mask, was_changed: Mask, old_depth: Array) -> bool:
        depth = segments.depth
        differs = np.abs(depth - old_depth) > 2 * DEPTH_CHANGE * depth**2
        has_moved = np.where((depth > 0) & (old_depth > 0), differs & (is_changed | was_changed), False)
        has_moved |= (is_changed & ~dilated(was_changed, 5, 5)) | (was_changed & ~dilated(is_changed, 5, 5))
        return bool(self._segmenter.large_patches(has_moved, depth).any())
