"""The checks that end a trial. They run in the arm's process at every tick, whatever the policy does.

Every `Guard` of `trial_guards` inspects the `Tick`, whose values come from `monitors`. The objects that are not being
pushed are watched by `neighbours`.

To add a stop condition, write a `Guard`, list it in `trial_guards`, and add its name to
`phys2real.core.stops.STOP_CONDITIONS`. The checks of the arm itself, which also apply while calibrating, are in
`arm_control`.

Like `safety`, this module has its own geometry on purpose. Times are those of the arm's clock. The thresholds have
been tried only in the simulated cell.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import shapely

from phys2real.core.belief import Belief
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.monitors import SceneMonitor, in_base_frame, lies_still
from phys2real.hardware.neighbours import Neighbour, Solid
from phys2real.objects.model import PushObject

CLEAR_GAP = 0.01
"""At this distance from the object's outline, the pusher cannot be touching the object [m]."""
SCRAPING_REMEDY = "Calibrate again, check [payload], or raise the cell's clearance."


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
    solid: Solid
    """The same, with the tighter footprint by which its route is planned."""
    outline: OutlineDistance
    belief: Belief | None
    """The newest belief about the centre of mass. It is None until the policy's first target."""
    scene: SceneMonitor
    neighbours: Sequence[Neighbour] = ()
    """The other objects on the table."""

    @cached_property
    def outline_distance(self) -> float:
        """The distance from the object's outline to the pusher's axis [m]. It is negative inside."""
        return self.outline.distance(self.pose, self.tip[:2])

    @cached_property
    def footprint(self) -> shapely.Polygon:
        """The footprint of `solid` in the base frame."""
        return shapely.Polygon(in_base_frame(self.solid.footprint, self.pose))


def room_to_stop(tick: Tick) -> float:
    """How far the object can move before it meets an obstacle or a neighbour, or reaches over the table's edge [m]."""
    table = tick.scene.table
    hazards = [*tick.scene.obstacles, *(each.footprint for each in tick.neighbours)]
    if table is not None and not table.contains(tick.footprint):
        return 0.0
    return float(
        shapely.distance(tick.footprint, hazards + ([] if table is None else [table.exterior])).min(initial=1.0)
    )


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
        NeighbourGuard(),
        NudgeGuard(),
    ]


class StillObjectGuard(Guard):
    """Stops the approach if the object leaves its tracked pose `start`, or any other moves under the pusher."""

    def __init__(self, start: Pose) -> None:
        self._start = start

    def check_approach(self, tick: Tick) -> None:
        for each in tick.neighbours:
            if each.has_moved:
                detail = f"{each.name!r} moved before the pusher was down. Keep hands out of the cell."
                raise Stop("other_moved", detail, each.name)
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
        self._force_per_kilogram = math.inf if cell.pusher.shape.can_wedge else self.RUBBING_PER_KILOGRAM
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
        masses = [tick.obj.mass] * self._is_beside_object(tick)
        masses += [each.solid.mass for each in tick.neighbours if each.may_be_nudged and self._may_touch(each, tick)]
        is_clear = not masses
        from_object = sum(self._force_per_kilogram * mass for mass in masses)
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

    def _is_beside_object(self, tick: Tick) -> bool:
        """The pusher may ride up a slope that a camera has not seen, so a learned shape counts by its footprint."""
        if tick.outline_distance <= self._clear_distance:
            return True
        is_learned = bool(tick.solid.envelope)
        return is_learned and bool(tick.footprint.dwithin(shapely.Point(tick.tip[:2]), self._clear_distance))

    @staticmethod
    def _may_touch(neighbour: Neighbour, tick: Tick) -> bool:
        reach = tick.scene.cell.pusher.reach(neighbour.solid.height)
        return bool(neighbour.footprint.dwithin(shapely.Point(tick.tip[:2]), reach + CLEAR_GAP))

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
        footprint = shapely.Polygon(in_base_frame(tick.obj.footprint, tick.pose)) if scene.obstacles else None
        for obstacle in scene.obstacles:
            if obstacle.intersects(footprint):
                x, y = obstacle.intersection(footprint).centroid.coords[0]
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
        if _is_near_edge(table, in_base_frame(com, tick.pose), self.MARGIN):
            raise Stop("edge", "The object's centre of mass reached the table's edge. Move it back by hand, with care.")


def _is_near_edge(table: shapely.Polygon, point: Array, margin: float) -> bool:
    place = shapely.Point(point)
    return not table.contains(place) or table.exterior.distance(place) < margin


class NeighbourGuard(Guard):
    """Stops the arm if the pushed object, or one that it nudges, runs into a neighbour that is to stay put.

    That protects even a neighbour that is hidden. Objects may lie side by side, and a footprint may include space that
    a camera has not seen. So what counts is an overlap that is deeper than the tracker's errors, and new.
    """

    DEPTH = 0.005
    """An object may get this far into a neighbour's footprint, and this much farther than it was at the start [m]."""

    def __init__(self) -> None:
        self._cores: dict[str, shapely.Geometry] | None = None
        """For each neighbour that is to stay put: the part of its footprint that nothing may enter."""

    def check_approach(self, tick: Tick) -> None:
        if self._cores is not None:
            return
        movable = [tick.footprint, *(each.footprint for each in tick.neighbours if each.may_be_nudged)]
        occupied = shapely.union_all(movable).buffer(self.DEPTH)
        fixed = [each for each in tick.neighbours if not each.may_be_nudged]
        self._cores = {each.name: each.footprint.buffer(-self.DEPTH).difference(occupied) for each in fixed}
        shapely.prepare(list(self._cores.values()))

    def check_push(self, tick: Tick) -> None:
        if not self._cores:
            return
        moving = [("The object", tick.footprint)]
        moving += [(repr(each.name), each.footprint) for each in tick.neighbours if each.has_moved]
        for mover, footprint in moving:
            for name, is_hit in zip(
                self._cores, shapely.intersects(list(self._cores.values()), footprint), strict=True
            ):
                if is_hit:
                    raise Stop("other_moved", f"{mover} ran into {name!r}. Leave it more room.", name)


class NudgeGuard(Guard):
    """Keeps the neighbours that may be nudged in the workspace, on the table and off the obstacles."""

    EDGE_MARGIN = 0.02
    """A neighbour's centroid, which stands for its unknown centre of mass, may come this near to the edge [m]."""

    def check_push(self, tick: Tick) -> None:
        scene = tick.scene
        for each in tick.neighbours:
            if not (each.may_be_nudged and each.has_moved):
                continue
            x, y, _ = each.pose
            centroid = shapely.get_coordinates(each.footprint.centroid)[0]
            if not scene.cell.workspace.contains(x, y, WorkspaceGuard.MARGIN):
                reason, where = "object_outside", "out of the workspace"
            elif scene.table is not None and _is_near_edge(scene.table, centroid, self.EDGE_MARGIN):
                reason, where = "edge", "to the table's edge"
            elif any(each.footprint.intersects(obstacle) for obstacle in scene.obstacles):
                reason, where = "touched", "against an obstacle"
            else:
                continue
            raise Stop(reason, f"{each.name!r} was nudged {where}. Part the objects by hand.", each.name)
