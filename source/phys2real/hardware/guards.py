"""The checks that end a trial. They run in the arm's process at every tick, whatever the policy does.

Two monitors first turn the sensors' reports into values that can be trusted: `PoseMonitor` gives the object's pose,
and `SceneMonitor` the obstacles and the table's edge. Every `Guard` of `trial_guards` then inspects the `Tick`.

To add a stop condition, write a `Guard`, list it in `trial_guards`, and add its name to
`phys2real.core.stops.STOP_CONDITIONS`. The checks of the arm itself, which also apply while calibrating, are in `arm`.

Like `safety`, this module has its own geometry on purpose. Times are those of the arm's clock. The thresholds have
been tried only in the simulated cell.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.core.belief import Belief
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell, Limits
from phys2real.hardware.safety import KeepOutZone, require_room_at_base
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.locator import Locator, MarkerPlacement
from phys2real.perception.observations import Disturbance
from phys2real.perception.trackers.interface import Detection, Tracker

STILL_TOLERANCE = (0.01, math.radians(6))
"""An object that stays within this distance [m] and angle [rad] of one pose lies still, with any tracker's noise."""
CLEAR_GAP = 0.01
"""At this distance from the object's outline, the pusher cannot be touching the object [m]."""
SCRAPING_REMEDY = "Calibrate again, check [payload], or raise the cell's clearance."


def _pose_change(pose: Pose, other: Pose) -> tuple[float, float]:
    """The distance [m] and the absolute angle [rad] between two poses."""
    x, y, yaw = pose
    other_x, other_y, other_yaw = other
    return math.hypot(x - other_x, y - other_y), abs(math.remainder(yaw - other_yaw, math.tau))


def lies_still(pose: Pose, earlier: Pose) -> bool:
    """Whether two poses are within `STILL_TOLERANCE` of each other."""
    distance, angle = _pose_change(pose, earlier)
    return distance <= STILL_TOLERANCE[0] and angle <= STILL_TOLERANCE[1]


def _in_base_frame(points: ArrayLike, pose: Pose) -> Array:
    """Points (..., 2) of an object at this pose, in the base frame."""
    x, y, yaw = pose
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.asarray(points) @ [[cos, sin], [-sin, cos]] + (x, y)


class OutlineDistance:
    """The signed distance to an object's outline, whose `corners` are in the object's frame [m]."""

    def __init__(self, corners: Sequence[Point]) -> None:
        self._polygon = shapely.Polygon(corners)
        self._edge = self._polygon.exterior

    def distance(self, pose: Pose, point: Array) -> float:
        """The distance [m] from the outline at `pose` to a point (2,) of the base frame. It is negative inside."""
        x, y, yaw = pose
        local = complex(point[0] - x, point[1] - y) * complex(math.cos(yaw), -math.sin(yaw))
        distance = self._edge.distance(shapely.Point(local.real, local.imag))
        return -distance if shapely.contains_xy(self._polygon, local.real, local.imag) else distance


class PoseMonitor:
    """Keeps the newest tracked pose that is plausible, and stops the arm if it jumps or is too old.

    Args:
        tracker: The source of the marker's poses.
        locator: Turns a marker's pose into the object's, in the base frame.
        limits: The time-out and the greatest jumps.
    """

    LONGEST_DELAY = 0.5
    """A pose is dropped if it was captured longer than this before it arrived [s]."""
    FASTEST_TURN = 3.0
    """No pushed object turns faster than this [rad/s]."""
    TIPPING_TILTS = (math.radians(7), math.radians(120))
    """An object that is lost while tilted by an angle between these has tipped. More is a flipped marker pose."""

    def __init__(self, tracker: Tracker, locator: Locator, limits: Limits) -> None:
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
        self._is_untracked = False
        self._heard_at = -math.inf
        self._last_seen: tuple[Detection, MarkerPlacement] | None = None
        self._jump: Stop | None = None

    def update(self, now: float) -> None:
        """Take the tracker's newest report, if there is one."""
        self._jump = None
        detection = self._tracker.poll()
        if detection is None or detection.delay > self.LONGEST_DELAY:
            return
        self._heard_at = now
        self.is_seen = False
        self.confidence = detection.confidence
        self._is_untracked = detection.tracker_from_marker is None
        if self._is_untracked:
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

    def check(self, now: float) -> Pose:
        """Return the object's tracked pose. Raises `Stop` if it has just jumped, or no good one has come in time."""
        if self._jump is not None:
            raise self._jump
        if self.pose is not None and now - self.arrived_at <= self._limits.pose_timeout:
            return self.pose
        if self.is_seen or now - self._heard_at > self._limits.pose_timeout:
            raise Stop("stale_pose", f"No fresh pose comes from the tracker. {self._tracker.hint()}")
        if self.pose is not None and self.TIPPING_TILTS[0] < self._tilt < self.TIPPING_TILTS[1]:
            raise Stop(
                "tipped",
                f"The object tipped, by {math.degrees(self._tilt):.0f}° when last seen. Lay it on a broader side.",
            )
        if self._is_untracked:
            cause = "The tracker does not see the object. Something may hide it."
            raise Stop("untracked", f"{cause} {self._tracker.hint()}")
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
        max_angle = self._limits.yaw_jump + self.FASTEST_TURN * elapsed
        if distance <= max_distance and angle <= max_angle:
            return None
        return Stop(
            "pose_jump",
            f"The object jumped by {100 * distance:.1f} cm and {math.degrees(angle):.0f}°. "
            "If nothing touched it, look for reflections or a symmetric set of markers.",
        )


class SceneMonitor:
    """Keeps the cell's obstacles and table as a depth camera updates them, and stops the arm at an intrusion."""

    LONGEST_WAIT = 10.0
    """The arm holds still for at most this long while something keeps moving on the table [s]."""

    def __init__(self, cell: Cell) -> None:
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
            InputError: The arm's shoulder or elbow could hit a new obstacle.
            Stop: Something has come near, or has kept moving for too long.
        """
        if cell is not self.cell:
            self._take(cell)
            require_room_at_base(cell.obstacles, cell.table_height)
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
        self.keep_out = KeepOutZone(cell.obstacles, cell.pusher) if cell.obstacles else None
        self.obstacles = [shapely.Polygon(each.polygon) for each in cell.obstacles]
        self.table = shapely.Polygon(cell.table) if cell.table else None


@dataclass(frozen=True)
class Tick:
    """What a `Guard` may inspect at one tick of the safety loop. Positions are in the base frame [m]."""

    seconds: float
    """The tick's length."""
    tip: Array
    """(3,): the measured position of the pusher's tip."""
    tip_height: float
    """The tip's height above the calibrated table."""
    force: Array
    """(3,): the arm's estimate of the force on the pusher, less its value at rest [N]."""
    command: Array
    """(2,): the last commanded position of the pusher's axis."""
    tracked_pose: Pose
    """The object's pose as the tracker reports it."""
    pose: Pose
    """The same, less the calibration offset that the run corrects."""
    obj: PushObject
    """The object. Its footprint includes any part that a depth camera has not seen."""
    outline: OutlineDistance
    belief: Belief | None
    """The newest belief about the centre of mass. It is None until the policy's first target."""
    scene: SceneMonitor

    @cached_property
    def outline_distance(self) -> float:
        """The distance from the object's outline to the pusher's axis [m]. It is negative inside."""
        return self.outline.distance(self.pose, self.tip[:2])


class Guard:
    """A check that raises `Stop` to end the trial. Override the methods that it needs. Each trial gets a new one."""

    def check_approach(self, tick: Tick) -> None:
        """Called at every tick while the pusher moves to its start."""

    def check_push(self, tick: Tick) -> None:
        """Called at every tick of pushing, before the next command is sent."""

    def record(self) -> dict[str, Any]:
        """The fields of the `TrialRecord` that this guard measures."""
        return {}


def trial_guards(cell: Cell, obj: PushObject, start: Pose) -> list[Guard]:
    """The guards of one trial. If several would stop the same tick, the first one names the reason.

    Args:
        cell: The cell, with its limits.
        obj: The object that is pushed.
        start: The object's tracked pose before the arm moves.
    """
    return [
        StillObjectGuard(start),
        WorkspaceGuard(),
        BlindPushGuard(cell),
        ScrapeGuard(cell, obj),
        ObstacleGuard(),
        EdgeGuard(),
    ]


class StillObjectGuard(Guard):
    """Stops the approach if the object leaves its tracked pose `start`, since the pusher could land on it."""

    def __init__(self, start: Pose) -> None:
        self._start = start

    def check_approach(self, tick: Tick) -> None:
        if not lies_still(tick.tracked_pose, self._start):
            raise Stop("object_moved", "The object moved before the pusher was down. Keep hands out of the cell.")


class WorkspaceGuard(Guard):
    """Stops the arm if the object is pushed out of the cell's workspace."""

    MARGIN = 0.03
    """The object's origin may be pushed this far beyond the workspace [m]."""

    def check_push(self, tick: Tick) -> None:
        x, y, _ = tick.tracked_pose
        if not tick.scene.cell.workspace.contains(x, y, self.MARGIN):
            raise Stop("object_outside", "The object was pushed out of the workspace. Start it nearer the middle.")


class BlindPushGuard(Guard):
    """Stops a pusher that travels through the object's reported outline while the reported pose does not change.

    That happens if the tracker repeats a dead pose in fresh frames, or follows another object. A late or offset pose
    also puts the pusher inside the outline, but such a pose then moves. A thin rod on a thinner object never gets well
    inside, and a calibration that is 2 cm off can.
    """

    OVERLAP = 0.012
    AXIS_DEPTH = 0.002
    """The pusher is well inside once it overlaps the outline by `OVERLAP`, with its axis `AXIS_DEPTH` inside [m]."""
    MAX_ENTRIES = 2
    """It may get well inside this often without moving the object, as a late or offset pose can make it seem to."""

    def __init__(self, cell: Cell) -> None:
        self._limit = cell.limits.blind_travel
        self._least_depth = max(self.OVERLAP - cell.pusher.radius, self.AXIS_DEPTH)
        self._resting_pose: Pose | None = None
        self._last_xy: Array | None = None
        self._travel = 0.0
        self._entries = 0
        self._has_entered = False

    def check_push(self, tick: Tick) -> None:
        if self._resting_pose is None or not lies_still(tick.pose, self._resting_pose):
            self._resting_pose = tick.pose
            self._travel = 0.0
            self._entries = 0
        pusher_xy = tick.tip[:2]
        depth = -tick.outline_distance
        is_well_inside = depth >= self._least_depth
        if is_well_inside and self._last_xy is not None:
            self._travel += math.dist(pusher_xy, self._last_xy)
        self._last_xy = pusher_xy
        if is_well_inside and not self._has_entered:
            self._entries += 1
        self._has_entered = is_well_inside or (self._has_entered and tick.outline_distance < CLEAR_GAP)

        if max(self._travel, depth) > self._limit or self._entries > self.MAX_ENTRIES:
            raise Stop(
                "rod_in_object",
                "The pusher went through the place where the tracker reports the object. Check that the tracker is "
                "live and follows this object; if it does, calibrate again.",
            )


class ScrapeGuard(Guard):
    """Detects the pusher's tip on the table, from its height or from a vertical force that nothing else explains.

    Hard scraping, clear of the object, stops the arm. Light scraping is only timed, and the operator is warned.

    Two other things cause a vertical force: the object, while the pusher is beside it, and a bias in the arm's
    estimate. The bias is bounded and drifts with the posture, whereas a contact begins abruptly or outgrows the bound.
    So the guard keeps an interval that contains the bias. Time widens it, and each reading without contact narrows it.
    """

    TARE_HEIGHT = 0.015
    TARE_TICKS = 60
    """The force is measured from its mean over the last `TARE_TICKS` with the tip above `TARE_HEIGHT` [m]."""
    RUBBING_PER_KILOGRAM = 5.0
    """The greatest vertical force of a sliding object on a rod: its weight times the two frictions [N/kg]."""
    SCRAPING_SECONDS = 0.3
    """The table may bear `limits.scraping_force` for this long [s]."""
    GRAZING_SHARE = 0.25
    GRAZING_HEIGHT = 0.0004
    """The tip counts as on the table above this share of that force, or below this height [m]."""
    FORCE_BIAS = 2.0
    """The arm's force estimate is off by up to this much, depending on its posture, as users report [N]."""
    BIAS_GRADIENT = 20.0
    """The bias is assumed to change no faster with the pusher's travel: by its whole range in 20 cm [N/m]."""

    def __init__(self, cell: Cell, obj: PushObject) -> None:
        self._limit = cell.limits.scraping_force
        self._clear_distance = cell.pusher.reach(obj.height) + CLEAR_GAP
        # The Hand's fingers widen upwards, so they can bear down on the object's top edge with any force.
        self._object_force = math.inf if cell.pusher.shape.can_wedge else self.RUBBING_PER_KILOGRAM * obj.mass
        self._forces_in_air: deque[float] = deque(maxlen=self.TARE_TICKS)
        self._drift_rate = self.BIAS_GRADIENT * cell.limits.speed
        self._bias = (0.0, 0.0)
        """The bounds on how much the bias has changed since the approach [N]."""
        self._pressed_for = 0.0
        self._scraped_for = 0.0

    def check_approach(self, tick: Tick) -> None:
        # The tare of the pre-flight checks will not do, since the tip may have rested on the table then.
        if tick.tip_height > self.TARE_HEIGHT:
            self._forces_in_air.append(tick.force[2])

    def check_push(self, tick: Tick) -> None:
        free_force = sum(self._forces_in_air) / max(len(self._forces_in_air), 1)
        change = tick.force[2] - free_force
        is_clear = tick.outline_distance > self._clear_distance
        from_object = 0.0 if is_clear else self._object_force
        least, most = self._bias
        unexplained = max(change - most, least - change) - from_object
        if tick.tip_height < self.GRAZING_HEIGHT or unexplained > self.GRAZING_SHARE * self._limit:
            self._scraped_for += tick.seconds
        else:
            self._follow_bias(change - from_object, change + from_object, tick.seconds)
        force = max(abs(change), unexplained)  # a bias of the opposite sign must not hide a contact
        self._pressed_for = self._pressed_for + tick.seconds if is_clear and force > self._limit else 0.0
        if self._pressed_for > self.SCRAPING_SECONDS:
            raise Stop("scraping", f"The pusher pressed on the table with {force:.0f} N. {SCRAPING_REMEDY}")

    def record(self) -> dict[str, Any]:
        return {"scraped": round(self._scraped_for, 3)}

    def _follow_bias(self, lowest: float, highest: float, seconds: float) -> None:
        """Move the bias's interval towards the one that a reading allows [N], as far as it can drift in this time."""
        drift = self._drift_rate * seconds
        least = max(self._bias[0] - drift, -2 * self.FORCE_BIAS)
        most = min(self._bias[1] + drift, 2 * self.FORCE_BIAS)
        self._bias = min(max(lowest, least), most), min(max(highest, least), most)


class ObstacleGuard(Guard):
    """Stops the arm if the object's footprint meets an obstacle, or if a new obstacle is too near the pusher."""

    def check_push(self, tick: Tick) -> None:
        scene = tick.scene
        if scene.keep_out is None:
            return
        footprint = shapely.Polygon(_in_base_frame(tick.obj.footprint, tick.pose))
        for obstacle in scene.obstacles:
            if footprint.intersects(obstacle):
                x, y = footprint.intersection(obstacle).centroid.coords[0]
                raise Stop("touched", f"The object reached an obstacle, at ({x:z.2f}, {y:z.2f}). Leave it more room.")
        if scene.keep_out.forbids(tick.command):
            raise Stop("no_route", "The camera has found an obstacle too near the arm. Take it away.")


class EdgeGuard(Guard):
    """Stops the arm before the object falls. The object may overhang, but its centre of mass may not."""

    MARGIN = 0.004
    """The estimated centre of mass may come this near to the table's edge [m]."""

    def check_push(self, tick: Tick) -> None:
        table = tick.scene.table
        if table is None:
            return
        com = tick.obj.centroid[:2] if tick.belief is None else tick.belief.mean
        place = shapely.Point(_in_base_frame(com, tick.pose))
        if not table.contains(place) or table.exterior.distance(place) < self.MARGIN:
            raise Stop("edge", "The object's centre of mass reached the table's edge. Move it back by hand, with care.")
