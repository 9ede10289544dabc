"""Following an object through recorded frames, whose camera is not calibrated and may move."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.robot.depth import drawing
from phys2real.robot.depth.arm import ArmShape
from phys2real.robot.depth.bop import Recorded
from phys2real.robot.depth.follower import Follower, YawSource
from phys2real.robot.depth.plane import find_table, follow_table
from phys2real.robot.depth.surface import Surface
from phys2real.robot.depth.view import Sight

PATIENCE = 0.3
"""A lost object is searched for once in so many seconds of the recording."""
SEARCH_RANGE = 2.0
"""It is looked for over the table, up to this far from the camera [m]."""
CAMERA_LEAP = 0.03
"""If the table's normal or its distance changes by more between two frames [rad, m], tracking starts afresh."""
DOUBTS = {
    "absent": "nothing in view has its shape",
    "several": "several things have its shape",
    "hidden": "too little of it is in view",
    "no table": "no table is in view",
}


class TrackedFrame(NamedTuple):
    """What the tracker made of one frame."""

    number: int
    camera_from_object: Array | None
    """(4, 4) [m], or None if it is not sure."""
    confidence: float
    yaw_source: YawSource | None = None
    """What fixes the yaw, up to the outline's symmetry. With None, the yaw is only a guess."""
    doubt: str | None = None
    """Without a pose: one of `DOUBTS`."""


class Replay:
    """Follows the object with this `surface`; of several, that at a `pixel` (column, row) of the first frame."""

    def __init__(self, surface: Surface, pixel: Sequence[float] | None) -> None:
        self._surface = surface
        self._pixel = pixel
        self._table_from_camera: Array | None = None
        self._follower: Follower | None = None
        self._arm: ArmShape | None = None

    def follow(self, recorded: Recorded) -> TrackedFrame:
        """Take in the next frame. Only in the first is a missing table an error."""
        frame = recorded.frame.thinned()
        before = self._table_from_camera
        try:
            table_from_camera = find_table(frame) if before is None else follow_table(frame, before)
        except InputError:
            if before is None:
                raise
            return TrackedFrame(recorded.number, None, 0.0, doubt="no table")
        self._table_from_camera = table_from_camera
        solids = []
        if recorded.arm is not None:
            self._arm = self._arm or ArmShape(recorded.arm.pusher, np.eye(4))
            table_from_robot = table_from_camera @ np.linalg.inv(recorded.arm.robot_from_camera)
            solids = [solid.moved(table_from_robot) for solid in self._arm.at(recorded.arm.joints)]
        sight = Sight(frame, table_from_camera, solids)

        if before is None or self._follower is None or np.abs(table_from_camera[2] - before[2]).max() > CAMERA_LEAP:
            point = self._pointed_at(recorded, table_from_camera) if before is None else None
            self._follower = Follower(self._surface, _table_top(sight), point, PATIENCE)
        finding = self._follower.update(sight)
        if finding.pose is None:
            return TrackedFrame(recorded.number, None, finding.confidence, doubt=finding.doubt)
        camera_from_object = np.linalg.inv(table_from_camera) @ self._surface.table_from_object(finding.pose)
        return TrackedFrame(recorded.number, camera_from_object, finding.confidence, finding.yaw_source)

    def picture(self, recorded: Recorded, tracked: TrackedFrame) -> drawing.Picture:
        """The frame, with what was made of it."""
        picture = drawing.picture_of(recorded.frame)
        if tracked.camera_from_object is None:
            verdict = f"no pose: {DOUBTS[tracked.doubt or 'absent']}"
        else:
            has_yaw = tracked.yaw_source is not None
            drawing.draw_object(picture, recorded.frame, self._surface, tracked.camera_from_object, has_yaw)
            yaw = f"from {tracked.yaw_source}" if has_yaw else "not fixed"
            verdict = f"confidence {tracked.confidence:.2f}, yaw {yaw}"
        drawing.draw_caption(picture, f"{tracked.number}: {verdict}")
        return picture

    def _pointed_at(self, recorded: Recorded, table_from_camera: Array) -> Array | None:
        """The point (2,) of the table that is under the user's pixel."""
        if self._pixel is None:
            return None
        frame = recorded.frame
        column, row = map(round, self._pixel)
        rows, columns = frame.depth.shape
        if not (0 <= column < columns and 0 <= row < rows and frame.depth[row, column] > 0):
            raise InputError(
                f"The first frame has no depth at column {column}, row {row}. "
                f"Give a pixel of the object, within {columns} x {rows}."
            )
        return table_from_camera[:2] @ np.append(frame.rays[row, column] * frame.depth[row, column], 1.0)


def _table_top(sight: Sight) -> shapely.Polygon:
    """The convex polygon around what is seen of the table, and a little more, since objects hide its edge."""
    view = sight.whole()
    is_table = (np.abs(view.points[..., 2]) < 2 * view.floor) & view.is_known & (view.depth < SEARCH_RANGE)
    points = view.points[is_table][::10, :2]
    if len(points) < 3:
        return shapely.Point(0, 0).buffer(SEARCH_RANGE)
    return shapely.MultiPoint(cv2.convexHull(np.ascontiguousarray(points))[:, 0]).convex_hull.buffer(0.1)
