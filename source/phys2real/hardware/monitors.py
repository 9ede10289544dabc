"""Monitors, which turn the sensors' reports into values that the checks in `guards` can trust.

`PoseMonitor` gives one object's pose, and `SceneMonitor` the obstacles and the table's edge. Times are those of the
arm's clock. Like `safety`, this module has its own geometry on purpose.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import CAREFUL_SPEED, Cell, Limits
from phys2real.hardware.safety import KeepOutZone, require_room_for_links
from phys2real.perception.calibration.locator import Locator, MarkerPlacement
from phys2real.perception.observations import Disturbance
from phys2real.perception.trackers.interface import Detection, Tracker
from phys2real.task.surroundings import Layout

STILL_TOLERANCE = (0.01, math.radians(6))
"""An object that stays within this distance [m] and angle [rad] of one pose lies still, with any tracker's noise."""


def _pose_change(pose: Pose, other: Pose) -> tuple[float, float]:
    """The distance [m] and the absolute angle [rad] between two poses."""
    x, y, yaw = pose
    other_x, other_y, other_yaw = other
    return math.hypot(x - other_x, y - other_y), abs(math.remainder(yaw - other_yaw, math.tau))


def lies_still(pose: Pose, earlier: Pose) -> bool:
    """Whether two poses are within `STILL_TOLERANCE` of each other."""
    distance, angle = _pose_change(pose, earlier)
    return distance <= STILL_TOLERANCE[0] and angle <= STILL_TOLERANCE[1]


def in_base_frame(points: ArrayLike, pose: Pose) -> Array:
    """Points (..., 2) of an object at this pose, in the base frame."""
    x, y, yaw = pose
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.asarray(points) @ [[cos, sin], [-sin, cos]] + (x, y)


class PoseMonitor:
    """Keeps an object's newest tracked pose that is plausible. `check` stops the arm if it jumps or is too old.

    Args:
        name: The object's name.
        tracker: Says what to check when no pose comes.
        locator: Turns a marker's pose into the object's, in the base frame.
        limits: The time-out and the greatest jumps.
    """

    LONGEST_DELAY = 0.5
    """A pose is dropped if it was captured longer than this before it arrived [s]."""
    FASTEST_TURN = 30.0
    """No pushed object turns by more than this for each metre that the pusher moves [rad/m]."""
    TIPPING_TILTS = (math.radians(7), math.radians(120))
    """An object that is lost while tilted by an angle between these has tipped. More is a flipped marker pose."""

    def __init__(self, name: str, tracker: Tracker, locator: Locator, limits: Limits) -> None:
        self._name = name
        self._tracker = tracker
        self._locator = locator
        self._limits = limits
        self.pose: Pose | None = None
        self.seen_at = -math.inf
        """When `pose` was captured, if the tracker can tell, and otherwise when it arrived [s]."""
        self.arrived_at = -math.inf
        self.is_seen = False
        """Whether the tracker's last report was a good pose."""
        self.confidence: float | None = None
        """The confidence of the last report, from 0 to 1, if the tracker states one."""
        self.is_untracked = False
        """Whether the last report held no pose at all."""
        self.is_hidden: bool | None = None
        """If so, whether something covers the object's place. None if the tracker cannot tell."""
        self.heard_at = -math.inf
        """When the last report came, with or without a pose [s]."""
        self._last_seen: tuple[Detection, MarkerPlacement] | None = None
        self._jump: Stop | None = None

    def update(self, now: float, detections: Mapping[str, Detection]) -> None:
        """Take this object's report from what the tracker's `poll` gave at this time, if there is one."""
        self._jump = None
        detection = detections.get(self._name)
        if detection is None or detection.delay > self.LONGEST_DELAY:
            return
        self.heard_at = now
        self.is_seen = False
        self.confidence = detection.confidence
        self.is_untracked = detection.tracker_from_marker is None
        self.is_hidden = detection.is_hidden
        if self.is_untracked:
            return
        placement = self._locator.place(detection)
        self._last_seen = detection, placement
        if not placement.is_plausible:
            return
        self.arrived_at = now - detection.age
        seen_at = self.arrived_at - detection.delay
        self._jump = self._jump_to(placement.pose, seen_at)
        self.pose = placement.pose
        self.seen_at = seen_at
        self.is_seen = True

    def restart(self, pose: Pose | None) -> None:
        """Assume this pose, or none, until the next report, which then does not count as a jump."""
        self.pose = pose
        self.is_seen = False
        self.arrived_at = self.seen_at = -math.inf

    def check(self, now: float) -> Pose:
        """Return the object's tracked pose. Raises `Stop` if it has just jumped, or no good one has come in time."""
        if self._jump is not None:
            raise self._jump
        if self.pose is not None and now - self.arrived_at <= self._limits.pose_timeout:
            return self.pose
        if self.is_seen or now - self.heard_at > self._limits.pose_timeout:
            raise Stop("stale_pose", f"No fresh pose comes from the tracker. {self._tracker.hint(self._name)}")
        if self.pose is not None and self.TIPPING_TILTS[0] < self._tilt < self.TIPPING_TILTS[1]:
            raise Stop(
                "tipped",
                f"The object tipped, by {math.degrees(self._tilt):.0f}° when last seen. Lay it on a broader side.",
            )
        if self.is_untracked:
            cause = "The tracker does not see the object. Something may hide it."
            raise Stop("untracked", f"{cause} {self._tracker.hint(self._name)}")
        raise Stop(
            "implausible_pose",
            "The object seems tilted or off the table. Lay it flat; if it is, the tracker or the marker has moved, "
            "or the up axis has changed: calibrate again.",
        )

    @property
    def _tilt(self) -> float:
        """The object's tilt when it was last seen [rad]."""
        assert self._last_seen is not None
        detection, placement = self._last_seen
        return max(detection.tilt, math.acos(np.clip(placement.up[2], -1.0, 1.0)))

    def _jump_to(self, pose: Pose, seen_at: float) -> Stop | None:
        """The stop that is due if no pushing could have taken the object from its last pose to this one."""
        if self.pose is None:
            return None
        distance, angle = _pose_change(pose, self.pose)
        elapsed = seen_at - self.seen_at
        max_distance = self._limits.pose_jump + 2 * self._limits.speed * elapsed
        max_angle = self._limits.yaw_jump + self.FASTEST_TURN * max(self._limits.speed, CAREFUL_SPEED) * elapsed
        if distance <= max_distance and angle <= max_angle:
            return None
        return Stop(
            "pose_jump",
            f"The object jumped by {100 * distance:.1f} cm and {math.degrees(angle):.0f}°. "
            "If nothing touched it, look for reflections or a symmetric set of markers.",
        )


class SceneMonitor:
    """Keeps the cell's obstacles and table as a depth camera updates them, and stops the arm at an intrusion.

    Args:
        cell: The cell as it is known at the start.
        resting: The objects that the pusher must keep out of, as it does of the cell's obstacles.
    """

    LONGEST_WAIT = 10.0
    """The arm holds still for at most this long while something keeps moving on the table [s]."""

    def __init__(self, cell: Cell, resting: Layout = ()) -> None:
        self._resting = resting
        self.must_wait = False
        """Whether the arm has to hold still, because the camera sees something that is not yet an obstacle."""
        self._waiting_for = 0.0
        self._waited = 0.0
        self._take(cell)

    def update(self, cell: Cell, disturbance: Disturbance | None, seconds: float) -> None:
        """Take in one tick.

        Args:
            cell: The cell as it is known now. It is a new object only if something has changed.
            disturbance: What a depth camera sees on the table that is not in `cell` yet.
            seconds: The tick's length.

        Raises:
            InputError: A link of the arm could hit a new obstacle.
            Stop: Something has come near, or has kept moving for too long.
        """
        if cell is not self.cell:
            self._take(cell)
            require_room_for_links(cell.obstacles, cell)
        self.must_wait = disturbance is not None
        if disturbance is None:
            self._waiting_for = 0.0
            return
        self._waiting_for += seconds
        self._waited += seconds
        place = "({:z.2f}, {:z.2f})".format(*disturbance.place)
        if disturbance.is_near:
            raise Stop(
                "intrusion", f"Something came near the arm or the object, at {place}. Keep hands out of the cell."
            )
        if self._waiting_for > self.LONGEST_WAIT:
            raise Stop("intrusion", f"Something kept moving at {place} for {self.LONGEST_WAIT:g} s. Clear the cell.")

    def record(self) -> dict[str, Any]:
        """The fields of a `TrialRecord` that say what was on the table."""
        return {"obstacles": self.cell.obstacles, "table": self.cell.table, "waited": round(self._waited, 3)}

    def _take(self, cell: Cell) -> None:
        self.cell = cell
        avoided = (*cell.obstacles, *self._resting)
        self.keep_out = KeepOutZone(avoided, cell.pusher) if avoided else None
        self.obstacles = [shapely.Polygon(each.polygon) for each in cell.obstacles]
        self.table = shapely.Polygon(cell.table) if cell.table else None
