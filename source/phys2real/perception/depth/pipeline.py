"""The live depth tracker's state: it checks the camera, finds and follows the objects, and watches for obstacles.

Refining a learned shape and surveying the table take several frames' time, so they run on a background thread.
"""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.perception.cell_layout import CellLayout
from phys2real.perception.depth.arm import ConvexSolid
from phys2real.perception.depth.client import WantedObject
from phys2real.perception.depth.following import FollowedObject, among_others, follow_all
from phys2real.perception.depth.hand_eye import CalibratedCamera
from phys2real.perception.depth.inventory import Inventory
from phys2real.perception.depth.obstacles import ObstacleMonitor
from phys2real.perception.depth.shape_learning import SeenObject, shape_of
from phys2real.perception.depth.surface import SurfaceModel
from phys2real.perception.depth.view import PosedFrame
from phys2real.perception.frames import DepthCamera, DepthFrame, median_frame
from phys2real.perception.observations import Disturbance, SeenShape, SeenSurroundings, Sighting
from phys2real.task.surroundings import Layout

STILL_FRAMES = 8
"""A still (a denoised frame of a static scene) is the median of this many frames."""
SHAPE_UPDATE_DISTANCES = (0.006, 0.012, 0.03)
"""A learned shape is reported again once its outline, its footprint or its envelope has changed by this much [m]."""
LOCK_STEP_WORK_FRAMES = 6
"""In the simulated cell, background work takes exactly this many frames, which makes rehearsals reproducible."""


class DepthPipeline:
    """Processes the frames of one live depth camera.

    Args:
        camera: The calibrated camera. With None, as during calibration, the pipeline only takes stills.
        region: The part of the table in which an object's centre must be.
        wanted: The objects to find, by name.
        takes_all: Whether every other thing in the region is an object too, whose shape is learned. Otherwise those
            things are obstacles.
        in_lock_step: Whether the camera waits for the pipeline, as in the simulated cell. The results then depend on
            the frames alone, and not on the machine's speed.
    """

    def __init__(
        self,
        camera: CalibratedCamera | None,
        region: shapely.Polygon,
        wanted: Mapping[str, WantedObject],
        takes_all: bool = False,
        in_lock_step: bool = False,
    ) -> None:
        self._camera = camera
        self._region = region
        self.inventory = Inventory(region, wanted, takes_all)
        self._frames: deque[DepthFrame] = deque(maxlen=STILL_FRAMES)
        self._posture: Array = np.zeros((1, 3, 4))
        self._followed: dict[str, FollowedObject] = {}
        self._reported: dict[str, SurfaceModel] = {}
        self._refined: set[str] = set()
        """The objects whose models have changed since they were last compared with the reported ones."""
        self._thread = ThreadPoolExecutor(1)
        self._in_lock_step = in_lock_step
        self._frames_seen = 0
        self._surveying_since = 0
        self._refining: dict[str, tuple[Future[None], int]] = {}
        """The background work on each object's shape, and how many frames had been seen when it began."""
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
        self._adopt_refinements(wait=True)
        self._followed = {}
        self._monitor = self._surveying = None
        self._frames.clear()

    def still(self) -> DepthFrame:
        """The median of the last frames, which has little noise if nothing has moved."""
        return median_frame(self._frames)

    def check_camera(self) -> str:
        """Check the calibration against the still, as `CalibratedCamera.check` does."""
        return self.camera.check(self.still(), self._posture)

    def look(self, obstacles: Layout = ()) -> dict[str, Sighting]:
        """Account for every object in the still, as `Inventory.look` does, and follow them from now on."""
        self._adopt_refinements(wait=True)
        sightings = self.inventory.look(self.camera.pose_frame(self.still(), self._posture), obstacles)
        self._followed = self.inventory.found
        self._reported = {name: each.surface for name, each in self._followed.items()}
        self._refined.clear()
        return sightings

    def survey(self, cell: CellLayout) -> SeenSurroundings:
        """Map what the still shows besides the objects and the cell's obstacles, to compare later frames with."""
        self._monitor = self._survey(list(self._frames), self._solids(self.camera.arm_at(self._posture)), cell, None)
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

    def process(self, frame: DepthFrame, posture: Array) -> Mapping[str, FollowedObject]:
        """Process a frame, given the arm's posture at its capture. Return the objects that are followed."""
        self._frames.append(frame)
        self._frames_seen += 1
        self._posture = posture
        if self._followed or self._monitor is not None:
            self._adopt_refinements(wait=False)
            posed = self.camera.pose_frame(frame, posture)
            follow_all(list(self._followed.values()), posed)
            self._watch_table(frame, posed)
            self._begin_refinements(posed)
        return self._followed

    def shape_updates(self) -> dict[str, SeenShape]:
        """The learned shapes that differ by `SHAPE_UPDATE_DISTANCES` from the last that were given out."""
        surfaces = {name: self._followed[name].surface for name in self._refined & self._followed.keys()}
        changed = {name: each for name, each in surfaces.items() if _has_changed(each, self._reported[name])}
        self._refined.clear()
        self._reported |= changed
        return {name: shape_of(surface) for name, surface in changed.items()}

    def seen_object(self, name: str) -> SeenObject:
        """All that has been learned so far of an object that has no mesh."""
        self._adopt_refinements(wait=True)
        return self.inventory.seen_object(name)

    def _solids(self, arm: list[ConvexSolid]) -> list[ConvexSolid]:
        """The volumes that are not obstacles: the arm's, and each object's at its last pose."""
        present = (each.placed for each in self._followed.values() if each.is_on_table)
        return [
            *self.camera.arm.loosened(arm),
            *(surface.solid.moved(surface.table_from_object(pose)) for surface, pose in present),
        ]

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

    def _begin_refinements(self, posed: PosedFrame) -> None:
        """Have the background thread refine each learned shape of which the frame shows a new side."""
        for name, obj in self._followed.items():
            if obj.learner is not None and name not in self._refining and obj.shows_new_side(posed):
                own = among_others(posed, obj, list(self._followed.values()))
                work = self._thread.submit(obj.learner.refine, own, obj.placed.pose, obj.estimate.behind_arm)
                self._refining[name] = work, self._frames_seen

    def _adopt_refinements(self, wait: bool) -> None:
        """Switch to each refined model that the background thread has ready; with `wait`, to all of them."""
        for name, (work, since) in list(self._refining.items()):
            if wait or self._is_ready(work, since):
                del self._refining[name]
                work.result()
                self._followed[name].take_refined_model()
                self._refined.add(name)


@dataclass(frozen=True)
class OpenCamera:
    """The first request to the tracker's process: the factories of the camera and of the pipeline, which it calls."""

    camera: Callable[[], DepthCamera]
    pipeline: Callable[[], DepthPipeline]


def _has_changed(surface: SurfaceModel, reported: SurfaceModel) -> bool:
    new, old = ([each.outline, each.footprint, each.envelope] for each in (surface, reported))
    has_outgrown = not reported.footprint.covers(surface.outline)
    return has_outgrown or bool((shapely.hausdorff_distance(new, old) >= SHAPE_UPDATE_DISTANCES).any())
