"""Following objects through recorded frames, for `track`. The camera needs no calibration, and may move.

`RecordingTracker` follows one mesh. `TableTracker` follows several, or things that have no mesh.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import inverse_transform_points
from phys2real.perception.depth.arm import ArmShape, ConvexSolid
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.drawing import Picture, draw_caption, draw_label, draw_object, picture_of
from phys2real.perception.depth.following import FollowedObject, among_others, follow_all
from phys2real.perception.depth.inventory import Inventory
from phys2real.perception.depth.plane import find_tables, follow_table, is_same_table
from phys2real.perception.depth.recordings import RecordedFrame
from phys2real.perception.depth.surface import SurfaceModel
from phys2real.perception.depth.tracking import PoseEstimate, PoseTracker, YawSource
from phys2real.perception.depth.view import Mask, PosedFrame
from phys2real.perception.frames import DepthFrame
from phys2real.perception.observations import Sighting

SEARCH_INTERVAL = 0.3
"""The time between two searches for a lost object, on the recording's clock [s]."""
LOOK_INTERVAL = 1.0
"""With several objects: the time between two looks for new and missing ones, on the recording's clock [s]."""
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


class _Replay:
    """What both trackers know of a recording besides its objects."""

    def __init__(self) -> None:
        self._arm: ArmShape | None = None
        self.has_seen_table = False
        self.why_no_table: InputError | None = None
        """The error from the first frame that showed no table."""

    def _arm_in(self, recorded: RecordedFrame, table_from_camera: Array) -> list[ConvexSolid]:
        """The arm's parts in the table's frame, if the recording has its posture."""
        if recorded.arm is None:
            return []
        self._arm = self._arm or ArmShape(recorded.arm.pusher, np.eye(4))
        table_from_robot = table_from_camera @ np.linalg.inv(recorded.arm.robot_from_camera)
        return [solid.moved(table_from_robot) for solid in self._arm.at(recorded.arm.posture)]


class RecordingTracker(_Replay):
    """Follows an object through a recording. The table is whichever plane the object is found to rest on.

    Args:
        surface: The object's model.
        pixel: A column and row on the object in the first frame that shows a table, to pick it among look-alikes.
        mask: The object's pixels (rows, columns) in that frame, which serve the same purpose if there is no `pixel`.
    """

    def __init__(self, surface: SurfaceModel, pixel: Sequence[float] | None, mask: Mask | None = None) -> None:
        super().__init__()
        self._surface = surface
        self._pixel = pixel
        self._mask = mask
        self._point: Array | None = None
        """The point (3,) that the user picked, in the camera frame, until the object is found."""
        self._table: _TableHypothesis | None = None
        """The plane on which the object was last found."""
        self._tried: list[_TableHypothesis] = []
        self._yaw: float | None = None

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


class TableTracker(_Replay):
    """Follows several objects through a recording, by the live tracker's rules, so that no two are swapped.

    Args:
        surfaces: Each object's model, by name. With none, the shape of every thing on the table is learned.
    """

    def __init__(self, surfaces: Mapping[str, SurfaceModel]) -> None:
        super().__init__()
        self._wanted = {name: WantedObject(surface) for name, surface in surfaces.items()}
        self._inventory: Inventory | None = None
        self._table_from_camera: Array | None = None
        """The camera's last pose (4, 4) over the plane on which the objects were found."""
        self._sightings: dict[str, Sighting] = {}
        self._looked_at = -math.inf
        self.surfaces = dict(surfaces)
        """The newest model of each object."""
        self.untracked: list[tuple[Array, str]] = []
        """For each thing whose shape the last look could not measure: its foot (3,) in the camera frame, and why."""

    def follow(self, recorded: RecordedFrame) -> dict[str, TrackedFrame]:
        """Estimate the pose of each object that is known so far in the next frame."""
        frame = recorded.frame.thinned()
        last = self._table_from_camera
        try:
            planes = find_tables(frame) if last is None else [follow_table(frame, last)]
        except InputError as error:
            self.why_no_table = self.why_no_table or error
            return {name: TrackedFrame(recorded.number, None, 0.0, doubt="no table") for name in self.surfaces}
        self.has_seen_table = True
        posed_frames = [PosedFrame(frame, each, self._arm_in(recorded, each)) for each in planes]
        is_due = abs(frame.time - self._looked_at) >= LOOK_INTERVAL
        if self._inventory is not None:
            self._follow_objects(self._inventory, posed_frames[0], is_due)
        elif is_due:
            self._find_table(posed_frames if self._wanted else posed_frames[:1])
        found = self._inventory.found if self._inventory else {}
        self.surfaces |= {name: each.surface for name, each in found.items()}
        return {name: self._tracked(recorded.number, name, found.get(name)) for name in self.surfaces}

    def picture(self, recorded: RecordedFrame, tracked: Mapping[str, TrackedFrame]) -> Picture:
        """The frame as an RGB image, with each tracked object and its name drawn over it."""
        picture = picture_of(recorded.frame)
        poses = {name: each.camera_from_object for name, each in tracked.items() if each.camera_from_object is not None}
        for name, pose in poses.items():
            draw_object(picture, recorded.frame, self.surfaces[name], pose, tracked[name].yaw_source is not None)
        for name, pose in poses.items():
            draw_label(picture, recorded.frame, pose[:3] @ (*self.surfaces[name].centre, 0.0, 1.0), name)
        for foot, _ in self.untracked:
            draw_label(picture, recorded.frame, foot, "not tracked")
        draw_caption(picture, f"{recorded.number}: {len(poses)} of {len(tracked)} objects have a pose")
        return picture

    def _find_table(self, posed_frames: list[PosedFrame]) -> None:
        """Take the first plane on which an object is found."""
        self._looked_at = posed_frames[0].frame.time
        for posed in posed_frames:
            inventory = Inventory(_table_top(posed), self._wanted, takes_all=not self._wanted)
            sightings = inventory.look(posed)
            if is_likeliest := posed is posed_frames[0]:
                self._sightings = sightings
                self._note_untracked(inventory, posed)
            rests = (is_likeliest or _rests_on_table(*each.placed, posed) for each in inventory.found.values())
            if any(rests):
                self._inventory, self._sightings, self._table_from_camera = (
                    inventory,
                    sightings,
                    posed.table_from_camera,
                )
                return

    def _follow_objects(self, inventory: Inventory, posed: PosedFrame, is_look_due: bool) -> None:
        self._table_from_camera = posed.table_from_camera
        objects = list(inventory.found.values())
        present = [each for each in objects if each.is_on_table]
        follow_all(objects, posed, may_rest=False)
        for obj in objects:
            if obj.learner is not None and obj.shows_new_side(posed):
                obj.learner.refine(among_others(posed, obj, objects), obj.placed.pose, obj.estimate.behind_arm)
                obj.take_refined_model()
        is_complete = 0 < len(self._wanted) == sum(each.is_usable for each in objects)
        if (is_look_due and not is_complete) or not all(each.is_on_table for each in present):
            self._sightings = inventory.look(posed)
            self._note_untracked(inventory, posed)
            self._looked_at = posed.frame.time

    def _note_untracked(self, inventory: Inventory, posed: PosedFrame) -> None:
        feet = [(np.append(centre, 0.0), why) for centre, why in inventory.refusals]
        self.untracked = [(inverse_transform_points(posed.table_from_camera, foot), why) for foot, why in feet]

    def _tracked(self, number: int, name: str, obj: FollowedObject | None) -> TrackedFrame:
        if obj is None or obj.estimate.pose is None:
            if self._sightings[name].status == "ambiguous":
                return TrackedFrame(number, None, 0.0, doubt="several")
            estimate = obj.estimate if obj else PoseEstimate(None, 0.0, doubt="absent")
            return TrackedFrame(number, None, estimate.confidence, doubt=estimate.doubt)
        assert self._table_from_camera is not None
        pose = np.linalg.inv(self._table_from_camera) @ obj.surface.table_from_object(obj.estimate.pose)
        return TrackedFrame(number, pose, obj.estimate.confidence, obj.estimate.yaw_source if obj.is_usable else None)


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
