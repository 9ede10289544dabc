"""Guards that hold the rod against what it should be touching: the object, and never the table.

Like `safety`, this module keeps its own geometry.

The arm's own guard against what is on the table during a trial: obstacles, the edge, and whatever comes new.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import shapely

from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.arm import Hardware
from phys2real.hardware.cell import Cell
from phys2real.hardware.safety import (
    STILL_TOLERANCE,
    KeepOutZone,
    Stop,
    check_edge,
    check_obstacles,
    pose_change,
    require_room_at_base,
)
from phys2real.objects.model import PushObject

WELL_INSIDE_OVERLAP = 0.012
WELL_INSIDE_DEPTH = 0.002
"""The rod is well inside an outline once it overlaps it by the first, with its axis in by the second [m]."""
MAX_ENTRIES = 2
"""It may get there this often without moving the object, as a late or shifted pose could make it seem to."""
WEIGHING_HEIGHT = 0.015
WEIGHING_TICKS = 60
"""The vertical force counts from its mean over the last ticks in which the tip was higher than this [m]."""
CLEAR_GAP = 0.01
"""This far from the outline, the rod cannot be touching the object [m]."""
RUBBING_PER_KILOGRAM = 5.0
"""The most vertical force that a sliding object puts on the rod: its weight, times the two frictions [N/kg]."""
SCRAPING_SECONDS = 0.3
"""The table may bear `limits.scraping_force` for this long. It stops the rod only while that is clear of the object."""
GRAZING_SHARE = 0.25
GRAZING_HEIGHT = 0.0004
"""The tip counts as on the table under this share of that force, or within this height of it [m]."""
FORCE_BIAS = 2.0
"""The arm's estimate of force is off by up to this much, depending on its posture, as users report [N]."""
BIAS_GRADIENT = 20.0
"""That bias is taken to change by at most this much with the rod's travel: its whole range in 20 cm [N/m]."""
SCRAPING_REMEDY = "Calibrate again, check [payload], or raise the cell's clearance."


class Outline:
    """The object's outline, wherever it is said to be."""

    def __init__(self, corners: Sequence[Point]) -> None:
        self._polygon = shapely.Polygon(corners)
        self._edge = self._polygon.exterior

    def distance(self, pose: Pose, point: Array) -> float:
        """From the outline at `pose` to a point (2,) of the base frame, and negative inside [m]."""
        x, y, yaw = pose
        local = complex(point[0] - x, point[1] - y) * complex(math.cos(yaw), -math.sin(yaw))
        distance = self._edge.distance(shapely.Point(local.real, local.imag))
        return -distance if shapely.contains_xy(self._polygon, local.real, local.imag) else distance


class BlindPushGuard:
    """Stops a rod that goes on through the place where the object is said to lie, whatever the tracker.

    A late or shifted pose also puts the rod inside the outline, but that pose then moves. A dead one does not.
    """

    def __init__(self, cell: Cell) -> None:
        self._limit = cell.limits.blind_travel
        self._least_depth = max(WELL_INSIDE_OVERLAP - cell.rod.radius, WELL_INSIDE_DEPTH)
        self._resting_pose: Pose | None = None
        self._last_rod: Array | None = None
        self._travel = 0.0
        self._entries = 0
        self._has_entered = False

    def check(self, pose: Pose, rod: Array, distance: float) -> None:
        """Raise `Stop` if it is due. `distance` is `Outline.distance` of the rod's axis (2,)."""
        if self._has_moved(pose):
            self._resting_pose = pose
            self._travel = 0.0
            self._entries = 0
        is_well_inside = -distance >= self._least_depth
        if is_well_inside and self._last_rod is not None:
            self._travel += math.dist(rod, self._last_rod)
        self._last_rod = rod
        if is_well_inside and not self._has_entered:
            self._entries += 1
        self._has_entered = is_well_inside or (self._has_entered and distance < CLEAR_GAP)

        if max(self._travel, -distance) > self._limit or self._entries > MAX_ENTRIES:
            raise Stop(
                "rod_in_object",
                "The rod went through the place where the object is said to be. Check that the tracker is live and "
                "follows this object; if it does, calibrate again.",
            )

    def _has_moved(self, pose: Pose) -> bool:
        if self._resting_pose is None:
            return True
        distance, angle = pose_change(pose, self._resting_pose)
        return distance > STILL_TOLERANCE[0] or angle > STILL_TOLERANCE[1]


class ScrapeGuard:
    """Finds the rod's tip on the table, by its height, and by a vertical force that nothing else explains.

    Two other things explain such a force: the object, while the rod is beside it, and a bias in the arm's estimate. The
    bias is bounded and drifts with the posture, whereas a contact begins abruptly or outgrows the bound. So the guard
    keeps the interval in which the bias may lie. Time widens it, and each reading without contact narrows it.
    """

    def __init__(self, cell: Cell, obj: PushObject) -> None:
        self._limit = cell.limits.scraping_force
        self._clear_distance = cell.pusher.reach(obj.height) + CLEAR_GAP
        # The Hand's fingers widen upwards, so they can bear down on the object's top edge with any force.
        self._object_force = math.inf if cell.has_hand else RUBBING_PER_KILOGRAM * obj.mass
        self._in_the_air: deque[float] = deque(maxlen=WEIGHING_TICKS)
        self._drift_rate = BIAS_GRADIENT * cell.limits.speed
        self._bias = (0.0, 0.0)
        """The least and the most by which the bias may have changed since the rod was weighed [N]."""
        self._pressed_for = 0.0
        self.seconds = 0.0
        """How long the tip has seemed to be on the table."""

    def weigh(self, height: float, vertical_force: float) -> None:
        """Take in a tick of the approach. The tare at rest will not do, as the rod may have stood on the table."""
        if height > WEIGHING_HEIGHT:
            self._in_the_air.append(vertical_force)

    def check(self, height: float, vertical_force: float, distance: float, seconds: float) -> None:
        """Take in a tick of this length, and raise `Stop` if it is due.

        `height` is the tip's above the table [m], and `distance` is `Outline.distance` of the rod's axis.
        """
        free_force = sum(self._in_the_air) / max(len(self._in_the_air), 1)
        change = vertical_force - free_force
        is_clear = distance > self._clear_distance
        from_object = 0.0 if is_clear else self._object_force
        least, most = self._bias
        unexplained = max(change - most, least - change) - from_object
        if height < GRAZING_HEIGHT or unexplained > GRAZING_SHARE * self._limit:
            self.seconds += seconds
        else:
            self._follow_bias(change - from_object, change + from_object, seconds)
        force = max(abs(change), unexplained)  # a bias of the opposite sign must not hide a contact
        self._pressed_for = self._pressed_for + seconds if is_clear and force > self._limit else 0.0
        if self._pressed_for > SCRAPING_SECONDS:
            raise Stop("scraping", f"The rod pressed on the table with {force:.0f} N. {SCRAPING_REMEDY}")

    def _follow_bias(self, lowest: float, highest: float, seconds: float) -> None:
        """Move the bias's interval towards the one that a reading allows [N], as far as it can drift in this time."""
        drift = self._drift_rate * seconds
        least = max(self._bias[0] - drift, -2 * FORCE_BIAS)
        most = min(self._bias[1] + drift, 2 * FORCE_BIAS)
        self._bias = min(max(lowest, least), most), min(max(highest, least), most)


LONGEST_WAIT = 10.0
"""The arm holds still for at most this long while something keeps moving on the table [s]."""


class SceneGuard:
    """Follows the hardware's `cell` as a depth camera updates it, and raises `Stop` for what must end the trial."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._waiting_for = 0.0
        self._waited = 0.0
        self._take_cell()

    @property
    def must_wait(self) -> bool:
        """Whether the arm has to hold still, because the camera sees something that is not yet among the obstacles."""
        return self._hardware.disturbance is not None

    def update(self, seconds: float) -> None:
        """Take in a tick of this length."""
        hardware = self._hardware
        try:
            hardware.update_cell()
            if hardware.cell is not self._cell:
                self._take_cell()
                require_room_at_base(self._cell.obstacles, self._cell.table_height)
        except InputError as error:
            raise Stop("no_route", str(error)) from None
        if hardware.disturbance is None:
            self._waiting_for = 0.0
            return
        (x, y), is_near = hardware.disturbance
        self._waiting_for += seconds
        self._waited += seconds
        if is_near:
            raise Stop(
                "intrusion",
                f"Something came near the arm or the object, at ({x:z.2f}, {y:z.2f}). Keep hands out of the cell.",
            )
        if self._waiting_for > LONGEST_WAIT:
            raise Stop(
                "intrusion", f"Something kept moving at ({x:z.2f}, {y:z.2f}) for {LONGEST_WAIT:g} s. Clear the cell."
            )

    def check_push(self, pose: Pose, belief: Belief | None, command: Array) -> None:
        """Check an object at this pose, with this belief about its centre of mass, and the rod's `command` (2,)."""
        if self.fence is not None:
            check_obstacles(self._hardware.solid.footprint, pose, self._obstacles)
            if self.fence.forbids(command):
                raise Stop("no_route", "The camera has found an obstacle too near the arm. Take it away.")
        if self._cell.table:
            check_edge(self._hardware.obj.centroid[:2] if belief is None else belief.mean, pose, self._table)

    def record(self) -> dict[str, Any]:
        """The fields of a `Trial` that say what was on the table."""
        return {"obstacles": self._cell.obstacles, "table": self._cell.table, "waited": round(self._waited, 3)}

    def _take_cell(self) -> None:
        cell = self._cell = self._hardware.cell
        self.fence = KeepOutZone(cell.obstacles, cell.pusher) if cell.obstacles else None
        self._obstacles = [shapely.Polygon(each.polygon) for each in cell.obstacles]
        self._table = shapely.Polygon(cell.table)
