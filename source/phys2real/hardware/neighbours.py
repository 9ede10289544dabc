"""The objects that rest on the table while another is pushed.

Each is an obstacle, with its height, where it lay when the trial began. It stays one while it is hidden. If it moves or
is taken away, the trial ends with a stop that names it. Only a neighbour that the trial may nudge is allowed to move.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.monitors import STILL_TOLERANCE, PoseMonitor, in_base_frame
from phys2real.task.surroundings import Obstacle


class Solid(NamedTuple):
    """What the safety checks need to know of any object. The polygons are in the object's frame [m]."""

    outline: tuple[Point, ...]
    footprint: tuple[Point, ...]
    """All of the object from above."""
    height: float
    mass: float = 1.0
    """Its mass [kg]. The default is for an object that only a camera knows."""
    envelope: tuple[Point, ...] = ()
    """For an object that has no mesh: its footprint, with all the space behind it that the camera has not seen."""

    def obstacle_at(self, pose: Pose) -> Obstacle:
        """The prism that holds the object at this pose."""
        return self._prism(self.footprint, pose)

    def envelope_at(self, pose: Pose) -> Obstacle:
        """The prism in which the pusher may not land, since more of the object may be hidden there."""
        return self._prism(self.envelope or self.footprint, pose)

    def _prism(self, polygon: tuple[Point, ...], pose: Pose) -> Obstacle:
        """Unlike a user's obstacle, it may have any number of corners."""
        corners = tuple(map(tuple, in_base_frame(polygon, pose).tolist()))
        return Obstacle.model_construct(polygon=corners, height=self.height)


class Neighbour:
    """Watches one object that is not being pushed.

    Args:
        name: The object's name.
        solid: Its shape.
        monitor: Gives its tracked pose. It must have one.
        corrected: Takes the run's calibration offset off a tracked pose.
        may_be_nudged: Whether the pusher and the pushed object may touch and move it.
    """

    MOVED_SECONDS = 0.1
    """It has moved once its outline is `STILL_TOLERANCE` from its place for this long, so no single frame counts."""
    TILTED_SECONDS = 0.3
    """It has tipped or been lifted once its pose has been implausible for this long."""
    EMPTY_SECONDS = 1.0
    """It is missing once a depth camera has seen its place empty for this long."""
    LOST_SECONDS = 2.0
    """It is missing once its marker has been lost for this long, not counting the time when the arm may hide it."""

    def __init__(
        self,
        name: str,
        solid: Solid,
        monitor: PoseMonitor,
        corrected: Callable[[Pose], Pose] = lambda pose: pose,
        may_be_nudged: bool = False,
    ) -> None:
        assert monitor.pose is not None
        self.name = name
        self.solid = solid
        self.may_be_nudged = may_be_nudged
        self._monitor = monitor
        self._corrected = corrected
        self._start = self._judged = monitor.pose
        self.pose = corrected(monitor.pose)
        """Where it counts as lying, less the calibration offset. That changes only if it may be nudged."""
        self.footprint = shapely.Polygon(in_base_frame(solid.footprint, self.pose))
        """Its footprint there, in the base frame."""
        self.has_moved = False
        self._outline = np.array(solid.outline)
        self._outline_at_start = shapely.Polygon(in_base_frame(self._outline, self._start))
        self._radius = float(np.linalg.norm(self._outline, axis=1).max())
        self._is_displaced = False
        self._displaced_for = self._tilted_for = self._lost_for = 0.0

    def update(self, seconds: float, is_reported: bool, may_be_hidden: Callable[[str], bool]) -> None:
        """Take in one tick. Raises `Stop` if the object has moved unasked, has tipped or is missing.

        Args:
            seconds: The tick's length.
            is_reported: Whether the tracker's last report of this object is recent.
            may_be_hidden: Given the name, says whether the arm may be hiding the object.
        """
        monitor = self._monitor
        if not is_reported or monitor.is_untracked:
            self._wait_unseen(seconds, may_be_hidden)
        elif monitor.is_seen:
            self._tilted_for = self._lost_for = 0.0
            self._follow(seconds)
        else:
            self._tilted_for += seconds
            if self._tilted_for > self.TILTED_SECONDS:
                raise Stop("other_moved", f"{self.name!r} has tipped or was lifted. Lay it on the table.", self.name)

    def _wait_unseen(self, seconds: float, may_be_hidden: Callable[[str], bool]) -> None:
        is_hidden = self._monitor.is_hidden
        if is_hidden or (is_hidden is None and may_be_hidden(self.name)):
            return
        self._lost_for += seconds
        if self._lost_for > (self.LOST_SECONDS if is_hidden is None else self.EMPTY_SECONDS):
            place = "({:z.2f}, {:z.2f})".format(*self.pose[:2])
            raise Stop(
                "other_missing", f"{self.name!r} is no longer seen at {place}. Put it back, or uncover it.", self.name
            )

    def _follow(self, seconds: float) -> None:
        tracked = self._monitor.pose
        assert tracked is not None
        if tracked is not self._judged:
            self._judged = tracked
            self._is_displaced = self._is_out_of_place(tracked)
            if self.may_be_nudged:
                self.pose = self._corrected(tracked)
                self.footprint = shapely.Polygon(in_base_frame(self.solid.footprint, self.pose))
        self._displaced_for = self._displaced_for + seconds if self._is_displaced else 0.0
        self.has_moved |= self._displaced_for > self.MOVED_SECONDS
        if self.has_moved and not self.may_be_nudged:
            raise Stop(
                "other_moved",
                f"{self.name!r} moved, though it was to stay put. Keep hands out of the cell, or leave it more room.",
                self.name,
            )

    def _is_out_of_place(self, tracked: Pose) -> bool:
        """The outline is compared, and not the pose, since the yaw of a round or small object is noisy."""
        x, y, yaw = tracked
        start_x, start_y, start_yaw = self._start
        tolerance, _ = STILL_TOLERANCE
        turn = abs(math.remainder(yaw - start_yaw, math.tau))
        if math.hypot(x - start_x, y - start_y) + self._radius * turn <= tolerance:
            return False
        outline = shapely.Polygon(in_base_frame(self._outline, tracked))
        return bool(outline.hausdorff_distance(self._outline_at_start) > tolerance)
