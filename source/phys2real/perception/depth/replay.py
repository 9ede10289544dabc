"""Following an object through recorded frames, for `track`. The camera needs no calibration, and may move."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.perception.depth.arm import ArmShape, ConvexSolid
from phys2real.perception.depth.drawing import Picture, draw_caption, draw_object, picture_of
from phys2real.perception.depth.plane import find_tables, follow_table, is_same_table
from phys2real.perception.depth.recordings import RecordedFrame
from phys2real.perception.depth.surface import SurfaceModel
from phys2real.perception.depth.tracking import PoseEstimate, PoseTracker, YawSource
from phys2real.perception.depth.view import Mask, PosedFrame
from phys2real.perception.frames import DepthFrame

SEARCH_INTERVAL = 0.3
"""The time between two searches for a lost object, on the recording's clock [s]."""
SEARCH_RANGE = 2.0
"""The object is searched for up to this far from the camera [m]."""
DOUBTS = {
    "absent": "nothing in view has the object's shape",
    "several": "several things have the object's shape",
    "hidden": "too little of the object is in view",
    "no table": "no table is in view",
}
_FOOT_MARGIN = 0.025
"""The table is looked for this far around the object's foot, and more of the thing this far below it [m]."""
_ON_TABLE = 0.005
_log = logging.getLogger(__name__)


class TrackedFrame(NamedTuple):
    """The tracker's result for one recorded frame."""

    number: int
    camera_from_object: Array | None
    """The object's pose (4, 4) in the camera frame [m], or None if it is unsure."""
    confidence: float
    yaw_source: YawSource | None = None
    """What fixes the yaw, up to the object's symmetry. With None, the yaw is only a guess."""
    doubt: str | None = None
    """If there is no pose, the reason: a key of `DOUBTS`."""


@dataclass
class _TableHypothesis:
    """A plane that may be the table, and the search for the object on it."""

    table_from_camera: Array
    tracker: PoseTracker


class RecordingTracker:
    """Follows an object through a recording. The table is whichever plane the object is found to rest on.

    Args:
        surface: The object's model.
        pixel: A column and row on the object in the first frame that shows a table, to pick it among look-alikes.
        mask: The object's pixels (rows, columns) in that frame, which serve the same purpose if there is no `pixel`.
    """

    def __init__(self, surface: SurfaceModel, pixel: Sequence[float] | None, mask: Mask | None = None) -> None:
        self._surface = surface
        self._pixel = pixel
        self._mask = mask
        self._point: Array | None = None
        """The point (3,) that the user picked, in the camera frame, until the object is found."""
        self._table: _TableHypothesis | None = None
        """The plane on which the object was last found."""
        self._tried: list[_TableHypothesis] = []
        self._yaw: float | None = None
        self._arm: ArmShape | None = None
        self.has_seen_table = False
        self.why_no_table: InputError | None = None
        """The error from the first frame that showed no table."""

    def follow(self, recorded: RecordedFrame) -> TrackedFrame:
        """Estimate the pose in the next frame."""
        frame = recorded.frame.thinned()
        try:
            planes = self._planes(frame)
        except InputError as error:
            self.why_no_table = self.why_no_table or error
            return TrackedFrame(recorded.number, None, 0.0, doubt="no table")
        if not self.has_seen_table:
            self._point = self._pointed_at(recorded.frame)
            self.has_seen_table = True

        tried: list[_TableHypothesis] = []
        verdict = PoseEstimate(None, 0.0, doubt="absent")
        for table_from_camera in planes:
            posed = PosedFrame(frame, table_from_camera, self._arm_in(recorded, table_from_camera))
            table = self._table_in(posed)
            estimate = table.tracker.update(posed)
            if estimate.pose is not None and (not tried or _rests_on_table(self._surface, estimate.pose, posed)):
                self._table, self._tried, self._point, self._yaw = table, [], None, estimate.pose[2]
                camera_from_object = np.linalg.inv(table_from_camera) @ self._surface.table_from_object(estimate.pose)
                return TrackedFrame(recorded.number, camera_from_object, estimate.confidence, estimate.yaw_source)
            if not tried or (verdict.doubt == "absent" and estimate.doubt == "several"):
                verdict = estimate
            tried.append(table)
            if verdict.doubt == "several":
                break
        self._tried = tried
        return TrackedFrame(recorded.number, None, verdict.confidence, doubt=verdict.doubt)

    def picture(self, recorded: RecordedFrame, tracked: TrackedFrame) -> Picture:
        """The frame as an RGB image, with the tracked object and a caption drawn over it."""
        picture = picture_of(recorded.frame)
        if tracked.camera_from_object is None:
            verdict = f"no pose: {DOUBTS[tracked.doubt or 'absent']}"
        else:
            has_yaw = tracked.yaw_source is not None
            draw_object(picture, recorded.frame, self._surface, tracked.camera_from_object, has_yaw)
            yaw = f"from {tracked.yaw_source}" if has_yaw else "not fixed"
            verdict = f"confidence {tracked.confidence:.2f}, yaw {yaw}"
        draw_caption(picture, f"{tracked.number}: {verdict}")
        return picture

    def _planes(self, frame: DepthFrame) -> list[Array]:
        """The camera's pose (4, 4) over the known table; or if that is not where it was, over each possible one."""
        if self._table is not None:
            table_from_camera = follow_table(frame, self._table.table_from_camera)
            if is_same_table(table_from_camera, self._table.table_from_camera):
                return [table_from_camera]
        return find_tables(frame)

    def _table_in(self, posed: PosedFrame) -> _TableHypothesis:
        """The hypothesis from an earlier frame that has this frame's plane, or else a new one."""
        for table in filter(None, (self._table, *self._tried)):
            if is_same_table(posed.table_from_camera, table.table_from_camera):
                table.table_from_camera = posed.table_from_camera
                return table
        point = None if self._point is None else posed.table_from_camera[:2] @ np.append(self._point, 1.0)
        return _TableHypothesis(
            posed.table_from_camera, PoseTracker(self._surface, _table_top(posed), point, SEARCH_INTERVAL, self._yaw)
        )

    def _arm_in(self, recorded: RecordedFrame, table_from_camera: Array) -> list[ConvexSolid]:
        """The arm's parts in the table's frame, if the recording has its posture."""
        if recorded.arm is None:
            return []
        self._arm = self._arm or ArmShape(recorded.arm.pusher, np.eye(4))
        table_from_robot = table_from_camera @ np.linalg.inv(recorded.arm.robot_from_camera)
        return [solid.moved(table_from_robot) for solid in self._arm.at(recorded.arm.posture)]

    def _pointed_at(self, frame: DepthFrame) -> Array | None:
        """The point (3,) of the camera's frame that the user's pixel shows, or the middle of the user's mask."""
        rows, columns = frame.depth.shape
        if self._pixel is not None:
            column, row = map(round, self._pixel)
            if not (0 <= column < columns and 0 <= row < rows and frame.depth[row, column] > 0):
                raise InputError(
                    f"The first frame has no depth at column {column}, row {row}. "
                    f"Give a pixel of the object, within {columns} x {rows}."
                )
            return frame.rays[row, column] * frame.depth[row, column]
        if self._mask is None:
            return None
        mask = cv2.resize(self._mask.astype(np.uint8), (columns, rows), interpolation=cv2.INTER_NEAREST) > 0
        is_shown = mask & (frame.depth > 0)
        if not is_shown.any() or mask.all():
            _log.warning("Warning: the mask is not used, since it picks out nothing that has a depth.")
            return None
        return np.median(frame.rays[is_shown] * frame.depth[is_shown, None], axis=0)


def _rests_on_table(surface: SurfaceModel, pose: Array, posed: PosedFrame) -> bool:
    """Whether the plane is seen around the object's foot, and the thing does not continue below it.

    Without this test, the top of a tall thing could pass for a low object at the level of a box that stands near it.
    """
    view = posed.around(surface, pose)
    x, y, z = surface.unplaced(view.points[view.is_known], pose * (1, 1, 1, 0, 0, 0)).T
    is_near = shapely.contains_xy(surface.envelope.buffer(_FOOT_MARGIN), x, y)
    on_table = np.count_nonzero(is_near & (np.abs(z) < _ON_TABLE))
    below_table = np.count_nonzero(is_near & (z < -_ON_TABLE) & (z > -_FOOT_MARGIN))
    return bool(on_table > 2 * below_table)


def _table_top(posed: PosedFrame) -> shapely.Polygon:
    """The convex polygon around what is seen of the table, and a little more, since objects hide its edge."""
    view = posed.whole()
    is_table = (np.abs(view.points[..., 2]) < 2 * view.floor) & view.is_known & (view.depth < SEARCH_RANGE)
    points = view.points[is_table][::10, :2]
    if len(points) < 3:
        return shapely.Point(0, 0).buffer(SEARCH_RANGE)
    return shapely.MultiPoint(cv2.convexHull(np.ascontiguousarray(points))[:, 0]).convex_hull.buffer(0.1)
