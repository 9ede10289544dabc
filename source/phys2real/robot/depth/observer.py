"""The depth tracker of a cell, given its frames: it checks the camera, finds or learns the object, and follows it."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import shapely

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.objects.model import Point
from phys2real.robot.depth.clusters import SHINY_REMEDY, choose_cluster, clusters, has_blind_patch, list_places
from phys2real.robot.depth.follower import Finding, Follower
from phys2real.robot.depth.frame import DepthFrame, median_frame
from phys2real.robot.depth.modelling import ShapeLearner
from phys2real.robot.depth.mounting import Mounting
from phys2real.robot.depth.seen_object import SeenObject
from phys2real.robot.depth.surface import Surface
from phys2real.robot.depth.survey import survey
from phys2real.robot.depth.view import Sight
from phys2real.task.obstacles import Layout, Obstacle

STILL_FRAMES = 8
"""A still picture is the median of this many frames."""
NEWSWORTHY = 0.006
PATIENCE = 1.0
"""A lost object is searched for once in so many seconds, since no frame is followed meanwhile."""


class Observer:
    """Tracks an object whose centre is in `region` of the table; of several, that at `point` (2,).

    Without a `surface`, it learns one. Without a `mounting`, as while calibrating, it only takes still pictures.
    """

    def __init__(
        self, mounting: Mounting | None, region: shapely.Polygon, surface: Surface | None, point: Array | None
    ) -> None:
        self._mounting = mounting
        self._region = region
        self.surface = surface
        self._point = point
        self._frames: deque[DepthFrame] = deque(maxlen=STILL_FRAMES)
        self._joints: Array = np.zeros(7)
        self._follower: Follower | None = None
        self._yaw: float | None = None
        self._learner: ShapeLearner | None = None
        self._first_sight: tuple[DepthFrame, Array] | None = None
        self._told: Surface | None = None
        self._compared: Surface | None = None
        self._thread = ThreadPoolExecutor(1)
        self._refining: Future[None] | None = None

    @property
    def is_calibrated(self) -> bool:
        return self._mounting is not None

    @property
    def mounting(self) -> Mounting:
        assert self._mounting is not None, "only calibrating goes without a mounting"
        return self._mounting

    @property
    def has_still(self) -> bool:
        """Whether enough frames for `still` have come since `pause`."""
        return len(self._frames) == STILL_FRAMES

    def pause(self) -> None:
        """Stop following, and forget the frames so far."""
        self._follower = None
        self._frames.clear()

    def still(self) -> DepthFrame:
        """A picture with little noise, if nothing has moved in the last frames."""
        return median_frame(self._frames)

    def check_camera(self) -> str:
        """`Mounting.check` of the still picture."""
        return self.mounting.check(self.still(), self._joints)

    def locate(self) -> None:
        """Find the object in the still picture, or else learn its shape there, and follow it from now on."""
        self._adopt_refinement(wait=True)
        frame = self.still()
        sight = self.mounting.sight(frame, self._joints)
        if self.surface is None:
            view = sight.whole()
            self._learner = ShapeLearner(view, choose_cluster(view, self._region, self._point))
            self.surface = self._learner.surface
            self._first_sight = frame, self.camera_from_object(self._learner.first_pose)
            self._yaw = self._learner.first_pose[2]
            return
        # The point at which an object was first picked out need not be where it lies for a later trial.
        for point in [self._point] + [None] * (self._learner is not None and self._point is not None):
            follower = Follower(self.surface, self._region, point, PATIENCE, self._yaw)
            finding = follower.update(sight)
            if self.is_usable(finding):
                self._follower = follower
                return
        raise InputError(self._why_not_found(finding, sight))

    def other_things(self, pushed: Array, given: Layout) -> tuple[Obstacle, ...]:
        """What the still picture shows beside the `given` obstacles and the object, whose corners are `pushed`."""
        return survey(self.mounting.sight(self.still(), self._joints), self._region, shapely.Polygon(pushed), given)

    def see(self, frame: DepthFrame, joints: Array) -> Finding | None:
        """Take in a frame and the arm's joint angles (7,) at its capture. There is a finding while it is following."""
        self._frames.append(frame)
        self._joints = joints
        if self._follower is None:
            return None
        self._adopt_refinement(wait=False)
        sight = self.mounting.sight(frame, joints)
        finding = self._follower.update(sight)
        learner = self._learner
        pose = finding.pose
        if pose is not None and finding.yaw_source is not None:
            self._yaw = pose[2]
            if learner and self._refining is None and learner.is_new_view(sight.table_from_camera[:3, 3], pose):
                self._refining = self._thread.submit(learner.refine, sight.around(learner.surface, pose), pose)
        return finding

    def is_usable(self, finding: Finding) -> bool:
        """Whether an arm may push by it. Only a round object can do without a yaw."""
        assert self.surface is not None
        return finding.pose is not None and (finding.yaw_source is not None or self.surface.is_round)

    def camera_from_object(self, pose: Array) -> Array:
        """The transform (4, 4) of a pose."""
        assert self.surface is not None
        return np.linalg.inv(self.mounting.table_from_camera) @ self.surface.table_from_object(pose)

    def news_of_outline(self) -> tuple[Point, ...] | None:
        """The learned outline, if it strays by `NEWSWORTHY` from the last that this or `seen_object` gave."""
        surface = self.surface
        if self._told is None or surface is None or surface is self._compared:
            return None
        self._compared = surface
        if surface.outline.hausdorff_distance(self._told.outline) < NEWSWORTHY:
            return None
        self._told = surface
        return tuple(surface.outline.exterior.coords[:-1])

    def seen_object(self) -> SeenObject:
        """All that has been learned of the object so far."""
        self._adopt_refinement(wait=True)
        assert self.surface is not None and self._first_sight is not None
        self._told = self.surface
        return SeenObject(self.surface, *self._first_sight)

    def _adopt_refinement(self, wait: bool) -> None:
        """Refining takes several frames' time, so it runs beside the following."""
        if self._learner is None or self._refining is None or not (wait or self._refining.done()):
            return
        self._refining.result()
        self._refining = None
        self.surface = self._learner.surface
        if self._follower is not None:
            self._follower.surface = self.surface

    def _why_not_found(self, finding: Finding, sight: Sight) -> str:
        if finding.doubt == "several":
            return (
                f"{len(finding.places)} things have the object's shape, at {list_places(list(finding.places))}. "
                "Take the others away, or name one with --point X Y."
            )
        if finding.doubt != "absent":
            return "The camera cannot tell exactly how the object lies. Turn it a little, and guide the arm aside."
        view = sight.whole()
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
