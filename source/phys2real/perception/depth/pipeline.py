"""The live depth tracker's state: it checks the camera, finds and follows the object, and watches for obstacles.

Refining a learned shape and surveying the table take several frames' time, so they run on a background thread.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.perception.cell_layout import CellLayout
from phys2real.perception.depth.arm import ConvexSolid, loosened
from phys2real.perception.depth.hand_eye import CalibratedCamera
from phys2real.perception.depth.obstacles import ObstacleMonitor
from phys2real.perception.depth.shape_learning import SeenObject, ShapeLearner
from phys2real.perception.depth.surface import SurfaceModel
from phys2real.perception.depth.tracking import PoseEstimate, PoseTracker
from phys2real.perception.depth.view import (
    SHINY_REMEDY,
    PosedFrame,
    choose_cluster,
    clusters,
    has_blind_patch,
    list_places,
)
from phys2real.perception.frames import DepthFrame, median_frame
from phys2real.perception.observations import Disturbance, SeenShape, SeenSurroundings

STILL_FRAMES = 8
"""A still (a denoised frame of a static scene) is the median of this many frames."""
SHAPE_UPDATE_DISTANCES = (0.006, 0.03)
"""A learned shape is reported again once its outline, or its envelope, has changed by this much [m]."""
SEARCH_INTERVAL = 1.0
"""The time between two searches for a lost object [s]. No frame is tracked during a search."""
LOCK_STEP_WORK_FRAMES = 6
"""In the simulated cell, background work takes exactly this many frames, which makes rehearsals reproducible."""


class DepthPipeline:
    """Processes the frames of one live depth camera.

    Args:
        camera: The calibrated camera. With None, as during calibration, the pipeline only takes stills.
        region: The part of the table in which the object's centre must be.
        surface: The object's model, or None to learn it from the frames.
        point: The object's approximate x and y [m], to pick it among several things; or None.
        in_lock_step: Whether the camera waits for the pipeline, as in the simulated cell. The results then depend on
            the frames alone, and not on the machine's speed.
    """

    def __init__(
        self,
        camera: CalibratedCamera | None,
        region: shapely.Polygon,
        surface: SurfaceModel | None,
        point: Array | None,
        in_lock_step: bool = False,
    ) -> None:
        self._camera = camera
        self._region = region
        self.surface = surface
        self._point = point
        self._frames: deque[DepthFrame] = deque(maxlen=STILL_FRAMES)
        self._joints: Array = np.zeros(7)
        self._tracker: PoseTracker | None = None
        self._yaw: float | None = None
        self._last_pose: Array | None = None
        self._learner: ShapeLearner | None = None
        self._first_view: tuple[DepthFrame, Array] | None = None
        self._reported: SurfaceModel | None = None
        self._compared: SurfaceModel | None = None
        self._thread = ThreadPoolExecutor(1)
        self._in_lock_step = in_lock_step
        self._frames_seen = 0
        self._refining_since = self._surveying_since = 0
        self._refining: Future[None] | None = None
        self._monitor: ObstacleMonitor | None = None
        self._surveying: Future[ObstacleMonitor] | None = None

    @property
    def is_calibrated(self) -> bool:
        return self._camera is not None

    @property
    def camera(self) -> CalibratedCamera:
        assert self._camera is not None, "only calibration runs without a calibrated camera"
        return self._camera

    @property
    def has_still(self) -> bool:
        """Whether enough frames for `still` have come since `pause`."""
        return len(self._frames) == STILL_FRAMES

    def pause(self) -> None:
        """Stop following and watching, and forget the frames so far."""
        self._tracker = self._monitor = self._surveying = None
        self._frames.clear()

    def still(self) -> DepthFrame:
        """The median of the last frames, which has little noise if nothing has moved."""
        return median_frame(self._frames)

    def check_camera(self) -> str:
        """Check the calibration against the still, as `CalibratedCamera.check` does."""
        return self.camera.check(self.still(), self._joints)

    def locate(self) -> SeenShape | None:
        """Find the object in the still, and follow it from now on. If it has no model yet, only learn its shape.

        Returns:
            The object's shape, if it has no mesh.
        """
        self._adopt_refinement(wait=True)
        frame = self.still()
        posed = self.camera.pose_frame(frame, self._joints)
        if self.surface is None:
            view = posed.whole()
            self._learner = ShapeLearner(view, choose_cluster(view, self._region, self._point))
            self.surface = self._learner.surface
            self._first_view = frame, self.camera_from_object(self._learner.first_pose)
            self._yaw = self._learner.first_pose[2]
            self._last_pose = self._learner.first_pose
            return self._report_shape()
        # The point at which an object was first picked out need not be where it lies for a later trial.
        for point in [self._point] + [None] * (self._learner is not None and self._point is not None):
            tracker = PoseTracker(self.surface, self._region, point, SEARCH_INTERVAL, self._yaw)
            estimate = tracker.update(posed)
            if self.is_usable(estimate):
                self._tracker = tracker
                self._last_pose = estimate.pose
                return None if self._learner is None else self._report_shape()
        raise InputError(self._why_not_found(estimate, posed))

    def survey(self, cell: CellLayout) -> SeenSurroundings:
        """Map what the still shows besides the object and the cell's obstacles. Later frames are compared with it."""
        self._monitor = self._survey(list(self._frames), self._solids(self.camera.arm_at(self._joints)), cell, None)
        return self._monitor.surroundings

    @property
    def disturbance(self) -> Disturbance | None:
        """What has changed on the table since the last survey."""
        return None if self._monitor is None else self._monitor.disturbance

    def surroundings_update(self) -> SeenSurroundings | None:
        """What the survey after a `disturbance` found, if it has just ended. That also ends the disturbance."""
        if self._surveying is None or not self._is_ready(self._surveying, self._surveying_since):
            return None
        if self.disturbance and self.disturbance.is_near:
            return None
        self._monitor = self._surveying.result()
        self._surveying = None
        return self._monitor.surroundings

    def process(self, frame: DepthFrame, joints: Array) -> PoseEstimate | None:
        """Process a frame, given the arm's joint angles (7,) at its capture. None unless an object is tracked."""
        self._frames.append(frame)
        self._frames_seen += 1
        self._joints = joints
        if self._tracker is None:
            return None
        self._adopt_refinement(wait=False)
        posed = self.camera.pose_frame(frame, joints)
        estimate = self._tracker.update(posed)
        learner = self._learner
        pose = estimate.pose
        self._last_pose = self._last_pose if pose is None else pose
        self._watch_table(frame, posed)
        if pose is not None and estimate.yaw_source is not None:
            self._yaw = pose[2]
            if learner and self._refining is None and learner.is_new_view(posed.table_from_camera[:3, 3], pose):
                self._refining = self._thread.submit(learner.refine, posed.around(learner.surface, pose), pose)
                self._refining_since = self._frames_seen
        return estimate

    def is_usable(self, estimate: PoseEstimate) -> bool:
        """Whether the arm may push by this estimate: it has a pose, and a fixed yaw unless the object is round."""
        assert self.surface is not None
        return estimate.pose is not None and (estimate.yaw_source is not None or self.surface.is_round)

    def camera_from_object(self, pose: Array) -> Array:
        """The object's pose (4, 4) in the camera frame, for a pose (6,) in the table frame."""
        assert self.surface is not None
        return np.linalg.inv(self.camera.table_from_camera) @ self.surface.table_from_object(pose)

    def shape_update(self) -> SeenShape | None:
        """The learned shape, if it differs by `SHAPE_UPDATE_DISTANCES` from the last that was given out."""
        surface = self.surface
        if self._reported is None or surface is None or surface is self._compared:
            return None
        self._compared = surface
        changes = shapely.hausdorff_distance(
            [surface.outline, surface.envelope], [self._reported.outline, self._reported.envelope]
        )
        has_outgrown = not self._reported.envelope.buffer(SHAPE_UPDATE_DISTANCES[0]).covers(surface.envelope)
        return self._report_shape() if has_outgrown or (changes >= SHAPE_UPDATE_DISTANCES).any() else None

    def seen_object(self) -> SeenObject:
        """All that has been learned of the object so far."""
        self._adopt_refinement(wait=True)
        assert self.surface is not None and self._first_view is not None
        return SeenObject(self.surface, *self._first_view)

    def _report_shape(self) -> SeenShape:
        surface = self._reported = self.surface
        assert surface is not None
        return SeenShape(*(tuple(polygon.exterior.coords[:-1]) for polygon in (surface.outline, surface.envelope)))

    def _solids(self, arm: list[ConvexSolid]) -> list[ConvexSolid]:
        """The volumes that are not obstacles: the arm's, and the object's at its last pose."""
        assert self.surface is not None and self._last_pose is not None
        return [*loosened(arm), self.surface.solid.moved(self.surface.table_from_object(self._last_pose))]

    def _survey(
        self, frames: list[DepthFrame], solids: list[ConvexSolid], cell: CellLayout, earlier: SeenSurroundings | None
    ) -> ObstacleMonitor:
        return ObstacleMonitor(median_frame(frames), solids, self.camera.table_from_camera, self._region, cell, earlier)

    def _watch_table(self, frame: DepthFrame, posed: PosedFrame) -> None:
        """Once a disturbance has come to rest, survey again. That is slow, so it runs beside the following."""
        monitor = self._monitor
        if monitor is None:
            return
        solids = self._solids(posed.arm)
        if monitor.update(frame, solids) and self._surveying is None:
            frames = list(self._frames)
            self._surveying = self._thread.submit(self._survey, frames, solids, monitor.cell, monitor.surroundings)
            self._surveying_since = self._frames_seen

    def _is_ready(self, work: Future[Any], since: int) -> bool:
        """Whether to take the result of background work, which began when `since` frames had been seen."""
        return self._frames_seen - since >= LOCK_STEP_WORK_FRAMES if self._in_lock_step else work.done()

    def _adopt_refinement(self, wait: bool) -> None:
        """Switch to the refined model, if the background thread has one ready or `wait` is set."""
        if self._learner is None or self._refining is None:
            return
        if not (wait or self._is_ready(self._refining, self._refining_since)):
            return
        self._refining.result()
        self._refining = None
        self.surface = self._learner.surface
        if self._tracker is not None:
            self._tracker.surface = self.surface

    def _why_not_found(self, estimate: PoseEstimate, posed: PosedFrame) -> str:
        if estimate.doubt == "several":
            return (
                f"{len(estimate.places)} things have the object's shape, at {list_places(list(estimate.places))}. "
                "Take the others away, or name one with --point X Y."
            )
        if estimate.doubt != "absent":
            return "The camera cannot tell exactly how the object lies. Turn it a little, and guide the arm aside."
        view = posed.whole()
        if has_blind_patch(view, self._region):
            return f"The object is not found, and something shiny or clear gives almost no depth. {SHINY_REMEDY}"
        things = clusters(view, self._region)
        if not things:
            return "The table is empty. Put the object in the workspace, in the camera's view."
        where = "" if self._point is None else f" near {list_places([self._point])}"
        places = list_places([thing.centre for thing in things])
        return (
            f"Nothing{where} has the object's shape. The camera sees things at {places}. "
            "Lay it as in its object.png, in full view, and 3 cm from anything else."
        )
