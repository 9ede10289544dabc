"""The approach to a trial's start: clear of the objects, up, over all that is in the way, and down beside the object.

The other objects count among the cell's obstacles here. The pusher travels 4 cm above whatever it passes. If the arm
cannot pass over an obstacle, the pusher lands where the way is free, or the trial is refused.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose, polar, to_base_frame
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.arm import reach_of, sweeps_of
from phys2real.hardware.arm_control import TICK
from phys2real.hardware.cell import CAREFUL_SPEED, OVERHEAD_CLEARANCE, Cell
from phys2real.hardware.neighbours import Solid
from phys2real.hardware.safety import KEEP_OUT_MARGIN, KeepOutZone, forbidden_zone, place_of
from phys2real.objects.model import PushObject
from phys2real.perception.observations import TablePlane
from phys2real.task.surroundings import HEIGHT_MARGIN, Obstacle, tallest

LANDING_GAP = 0.03
"""The pusher lands this far from the object [m], to allow for the calibration's error and for a small nudge."""
LEAST_LANDING_GAP = 0.01
"""Where the planner suggests it, or there is no more room, the pusher lands this near to an object [m]."""
BACK_OFF_GAP = 0.006
LONGEST_BACK_OFF = 0.08
"""Before it rises, the pusher slides this far clear of the objects, by a straight move of at most this length [m]."""
EDGE_MARGIN = 0.01
"""The pusher lands at least this far inside the workspace, and outside the keep-out zone [m]."""
TURN_RATE = 0.4
"""The fastest that the pusher turns as it comes upright [rad/s]."""
DESCENT_SPEED_SHARE = 0.7
"""The pusher descends at this share of the speed limit."""
# A leg follows the smoothstep 3s² - 2s³ of the share s of its time. These are its greatest derivatives.
_PEAK_SPEED = 1.5
_PEAK_ACCELERATION = 6.0
_PATH_POINTS = 32
_PATH_MARGIN = 0.005
_BACK_OFF_STEPS = 20
_BACK_OFF_DIRECTIONS = 24


class Waypoint(NamedTuple):
    """A position of the pusher's tip, in cylindrical coordinates about the robot's base [m, rad, m]."""

    reach: float
    bearing: float
    height: float

    @classmethod
    def above(cls, xy: Array, height: float) -> "Waypoint":
        """The waypoint at this height over a point (2,) of the base frame."""
        x, y = xy
        return cls(math.hypot(x, y), math.atan2(y, x), height)


@dataclass(frozen=True)
class Leg:
    """A move from rest to rest. Unless it is straight, it is linear in reach and bearing, so it stays inside a ring."""

    name: str
    start: Waypoint
    end: Waypoint
    rotation: Rotation
    """The pusher's orientation at the start."""
    turn: Array
    """(3,): the rotation vector by which the pusher turns on the way, in the base frame."""
    seconds: float
    is_straight: bool = False

    def at(self, time: float) -> tuple[Array, Rotation]:
        """The tip's position (3,) and orientation in the base frame, this many seconds into the leg."""
        share = min(time / self.seconds, 1.0)
        progress = share**2 * (3 - 2 * share)
        position = _between(self.start, self.end, np.array(progress), self.is_straight)
        return position, Rotation.from_rotvec(progress * self.turn) * self.rotation

    def command_at(self, time: float) -> tuple[Array, Rotation, Array]:
        """The result of `at`, and the velocity (3,) [m/s] that takes the tip to its position at the next tick."""
        tip, rotation = self.at(time)
        next_tip, _ = self.at(time + TICK)
        return tip, rotation, (next_tip - tip) / TICK


def _between(start: Waypoint, end: Waypoint, shares: Array, is_straight: bool) -> Array:
    """The positions (..., 3) in the base frame at these shares (...) of the way."""
    ends = np.array([start, end])
    first, last = _cartesian(ends) if is_straight else ends
    points = first + shares[..., None] * (last - first)
    return points if is_straight else _cartesian(points)


def _cartesian(waypoints: Array) -> Array:
    reach, bearing, height = waypoints.T
    return np.array([reach * np.cos(bearing), reach * np.sin(bearing), height]).T


def among(cell: Cell, others: Sequence[Obstacle]) -> Cell:
    """The cell with these objects among its obstacles. They do not count towards the limit on a user's obstacles."""
    return cell.model_copy(update={"obstacles": (*cell.obstacles, *others)})


def spots_around(cell: Cell, obj: PushObject, pose: Pose, distance: float, spacing: float) -> list[Array]:
    """The points (2,) around the object at which the pusher may land, in the base frame [m].

    Args:
        cell: The points are inside its workspace, and outside the keep-out zone of its obstacles.
        obj: The object.
        pose: The object's pose.
        distance: The points' distance from the convex hull of the object's footprint [m].
        spacing: The greatest distance between neighbouring points [m].
    """
    hull = shapely.Polygon(to_base_frame(obj.footprint, pose)).convex_hull
    ring = np.array(hull.buffer(distance).exterior.segmentize(spacing).coords)
    keep_out = KeepOutZone(cell.obstacles, cell.pusher)
    inside = [spot for spot in ring if cell.workspace.contains(spot[0], spot[1], tolerance=-EDGE_MARGIN)]
    return [spot for spot in inside if not keep_out.forbids(spot, EDGE_MARGIN)]


def landing(
    cell: Cell, obj: PushObject, pose: Pose, tip: Array, suggested: Point | None = None, rotation: Rotation = UPRIGHT
) -> tuple[Array, float]:
    """Choose a point just clear of the object that the pusher can get to.

    Args:
        cell: Gives the workspace and the obstacles.
        obj: The object.
        pose: The object's pose.
        tip: (2,) or (3,): the present position of the pusher's tip, in the base frame [m].
        suggested: Where the planner would land. It is taken if it is safe, and otherwise the nearest point that is.
            Without it, the point nearest to `tip` is taken.
        rotation: The pusher's present orientation.

    Returns:
        The point (2,), and the z at which the tip travels there [m].

    Raises:
        InputError: There is no such point, or every path leads past an obstacle that the arm cannot reach over.
    """
    lowest = cell.overhead_height(obj)
    blocking = None
    for spot in _landing_spots(cell, obj, pose, tip[:2], suggested):
        height, blocking = travel_height(cell, lowest, tip[:2], spot, rotation)
        if blocking is None:
            return spot, height
    if blocking is not None:
        raise InputError(
            f"The arm cannot pass over the obstacle at {place_of(blocking)}, {100 * blocking.top:.0f} cm high. "
            "Take it away, or guide the pusher by hand to beside the object."
        )
    if cell.obstacles:
        raise InputError("The obstacles and the workspace leave the pusher no room beside the object. Move it.")
    raise InputError("The workspace has no room for the pusher beside the object. Move the object, or widen it.")


def _landing_spots(cell: Cell, obj: PushObject, pose: Pose, start: Array, suggested: Point | None) -> Iterator[Array]:
    """The points (2,) at which the pusher may land, the best first."""
    reach = cell.pusher.reach(obj.height)
    if suggested is not None and all(map(math.isfinite, suggested)):
        start = np.array(suggested, dtype=float)
        footprint = shapely.Polygon(to_base_frame(obj.footprint, pose))
        is_clear = footprint.distance(shapely.Point(start)) >= reach + LEAST_LANDING_GAP
        is_kept_out = KeepOutZone(cell.obstacles, cell.pusher).forbids(start, LEAST_LANDING_GAP - KEEP_OUT_MARGIN)
        if is_clear and not is_kept_out and cell.workspace.contains(start[0], start[1], tolerance=0.0):
            yield start
    # The wrist's reach has its own margin.
    for gap in (LANDING_GAP, LEAST_LANDING_GAP) if obj.height <= cell.pusher.length else (0.0,):
        spots = spots_around(cell, obj, pose, reach + gap, spacing=0.005)
        yield from sorted(spots, key=lambda spot: math.dist(spot, start))


def travel_height(
    cell: Cell, lowest: float, start: Array, end: Array, rotation: Rotation
) -> tuple[float, Obstacle | None]:
    """How high the pusher must travel between two points.

    Args:
        cell: Gives the obstacles.
        lowest: The z at which the tip would travel if there were no obstacle [m].
        start: (2,): the first point, in the base frame [m].
        end: (2,): the last.
        rotation: The pusher's orientation at the start. It comes upright on the way.

    Returns:
        The tip's z [m], and the obstacle that the arm cannot pass over, if there is one.
    """
    ends = Waypoint.above(start, 0.0), Waypoint.above(end, 0.0)
    points = _between(*ends, np.linspace(0.0, 1.0, _PATH_POINTS), not cell.workspace.has_ring)[:, :2]
    path = shapely.LineString(points)
    reaches = np.linalg.norm(points, axis=1)
    # A pusher that leans reaches out sideways, and one side of the wrist hangs lower.
    shape = cell.pusher.shape
    cos = min(-rotation.as_matrix()[2, 2], 1.0)
    sin = math.sqrt(1 - cos**2)
    drop = shape.overhang_reach * sin + shape.overhang_height * (1 - cos) - (lowest - cell.table_height)

    def is_passed(obstacle: Obstacle) -> bool:
        as_met = obstacle.model_copy(update={"height": obstacle.top + drop}) if drop > 0 else obstacle
        sideways = min(obstacle.top, shape.length) * sin / cos
        return bool(forbidden_zone(as_met, cell.pusher).dwithin(path, _PATH_MARGIN + sideways))

    passed = list(filter(is_passed, cell.obstacles))
    height = cell.table_height + tallest(passed) + OVERHEAD_CLEARANCE
    if not passed or height <= lowest:
        return lowest, None
    return height, None if can_pass_at(cell, height, reaches) else max(passed, key=lambda each: each.top)


def can_pass_at(cell: Cell, height: float, reaches: Array) -> bool:
    """Whether the arm can lift its tip this high.

    Args:
        cell: Names the arm.
        height: The tip's z [m].
        reaches: (n,): its distances from the base's axis [m].
    """
    inner, outer = reach_of(cell, cell.pushing_height, height) or (math.inf, 0.0)
    highest_link = max(sweep.lowest for sweep in sweeps_of(cell))
    return bool(height - OVERHEAD_CLEARANCE <= highest_link and inner <= reaches.min() and reaches.max() <= outer)


def plan_leg(
    name: str, start: Waypoint, end: Waypoint, first: Rotation, last: Rotation, cell: Cell, speed_share: float = 1.0
) -> Leg:
    """The quickest leg that keeps to the limits.

    Args:
        name: The phase that the operator is shown.
        start: The tip's first position.
        end: The tip's last position.
        first: The pusher's first orientation.
        last: The pusher's last orientation.
        cell: Gives the limits. The leg is straight if its workspace has no ring.
        speed_share: The share of the speed limit that may be used, or of `CAREFUL_SPEED` if that is less. A faster
            descent would overshoot into the table.
    """
    speed, acceleration = speed_share * min(cell.limits.speed, CAREFUL_SPEED), cell.limits.acceleration
    longest_arc = max(start.reach, end.reach) * (end.bearing - start.bearing)
    length = math.hypot(end.reach - start.reach, longest_arc, end.height - start.height)
    turn = (last * first.inv()).as_rotvec()
    seconds = max(
        _PEAK_SPEED * length / speed,
        _PEAK_SPEED * math.hypot(*turn) / TURN_RATE,
        math.sqrt(_PEAK_ACCELERATION * length / acceleration),
        0.1,
    )
    return Leg(name, start, end, first, turn, seconds, is_straight=not cell.workspace.has_ring)


def plan_back_off(
    cell: Cell, table: TablePlane, placed: Sequence[tuple[Solid, Pose]], tip: Array, rotation: Rotation
) -> list[Leg]:
    """The leg that slides a lowered pusher clear of the objects, or no leg if it is clear already.

    A pusher that rose while it touched an object would drag it up, and a foot would hook under an overhang. The wrist
    goes no nearer to an object that it could hit.

    Args:
        cell: Gives the workspace, the fixed obstacles and the limits.
        table: The calibrated plane of the table.
        placed: Every object on the table, with its pose.
        tip: (3,): the tip's position at the start, in the base frame [m].
        rotation: The pusher's orientation, which it keeps.

    Raises:
        InputError: A foot may be under an object, and cannot slide out.
    """
    height = tip[2] - table.height_at(tip)
    can_hook = cell.pusher.shape.has_foot
    polygons, reaches = [], []
    for solid, pose in placed:
        for corners in (solid.outline, solid.footprint)[: 1 + can_hook]:
            polygon = shapely.Polygon(to_base_frame(corners, pose))
            reach = cell.pusher.reach(min(solid.height - height, cell.pusher.shape.overhang_height))
            if height < solid.height and polygon.dwithin(shapely.Point(tip[:2]), reach + LONGEST_BACK_OFF):
                polygons.append(polygon)
                reaches.append(reach)

    if not polygons or (gaps_now := _signed_distances(tip[:2], polygons) - reaches).min() >= BACK_OFF_GAP / 2:
        return []
    wrist_height = height + cell.pusher.shape.overhang_height - HEIGHT_MARGIN
    tall = [solid.obstacle_at(pose) for solid, pose in placed if solid.height > wrist_height]
    wrist_zones = [forbidden_zone(each, cell.pusher) for each in tall]
    least_wrist_gaps = np.minimum(_signed_distances(tip[:2], wrist_zones), 0.0)
    steps = np.arange(1, _BACK_OFF_STEPS + 1) * LONGEST_BACK_OFF / _BACK_OFF_STEPS
    directions = polar(np.ones(_BACK_OFF_DIRECTIONS), np.arange(_BACK_OFF_DIRECTIONS) * math.tau / _BACK_OFF_DIRECTIONS)
    keep_out = KeepOutZone(cell.obstacles, cell.pusher)
    for step in steps:  # all directions advance together, and each is dropped once it presses on something
        points = tip[:2] + step * directions
        along = _signed_distances(points, polygons) - reaches
        is_allowed = [cell.workspace.contains(*point) and not keep_out.forbids(point) for point in points]
        is_free = np.array(is_allowed, dtype=bool) & (along >= np.minimum(gaps_now, 0.0)).all(axis=1)
        is_free &= (_signed_distances(points, wrist_zones) >= least_wrist_gaps).all(axis=1)
        directions, clearance = directions[is_free], along[is_free].min(axis=1)
        if not is_free.any():
            break
        if clearance.max() >= BACK_OFF_GAP:
            spot = points[is_free][clearance.argmax()]
            ends = Waypoint.above(tip[:2], tip[2]), Waypoint.above(spot, table.height_at(spot) + height)
            return [replace(plan_leg("backing off", *ends, rotation, rotation, cell), is_straight=True)]
    if can_hook and gaps_now.min() < -KEEP_OUT_MARGIN:
        raise InputError("The pusher's foot may be under an object, and has no room to slide out. Free it by hand.")
    return []


def _signed_distances(points: Array, polygons: Sequence[shapely.Polygon]) -> Array:
    """The distance (..., polygons) from these points (..., 2) to each polygon [m]. It is negative inside."""
    places = np.asarray(shapely.points(points))[..., None]
    areas = np.array(polygons, dtype=object)
    distances = shapely.distance(places, shapely.boundary(areas))
    return np.where(shapely.contains(areas, places), -distances, distances)


def plan_approach(
    cell: Cell,
    table: TablePlane,
    obj: PushObject,
    pose: Pose,
    tip: Array,
    rotation: Rotation,
    suggested: Point | None = None,
) -> list[Leg]:
    """The three legs that bring the pusher upright to its pushing height beside the object.

    Args:
        cell: Gives the workspace, the obstacles, the clearance and the limits.
        table: The calibrated plane of the table.
        obj: The object.
        pose: The object's pose.
        tip: (3,): the tip's position at the start, in the base frame [m].
        rotation: The pusher's orientation at the start.
        suggested: Where the planner would land, as `landing` takes it.
    """
    spot, overhead = landing(cell, obj, pose, tip, suggested, rotation)
    here = Waypoint.above(tip[:2], tip[2])
    lifted = here._replace(height=max(here.height, overhead))
    over_spot = Waypoint.above(spot, overhead)
    landed = Waypoint.above(spot, table.height_at(spot) + cell.clearance)
    return [
        plan_leg("lifting", here, lifted, rotation, rotation, cell),
        plan_leg("moving over", lifted, over_spot, rotation, UPRIGHT, cell),
        plan_leg("descending", over_spot, landed, UPRIGHT, UPRIGHT, cell, DESCENT_SPEED_SHARE),
    ]
