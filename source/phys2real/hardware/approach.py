"""The approach to a trial's start: straight up, over the object and the obstacles, and down beside the object.

The pusher travels 4 cm above whatever it passes. If the arm cannot pass over an obstacle, the pusher lands where the
way is free, or the trial is refused.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, polar, to_base_frame
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.arm import TICK
from phys2real.hardware.cell import OVERHEAD_CLEARANCE, Cell
from phys2real.hardware.safety import KeepOutZone, forbidden_zone, place_of
from phys2real.objects.fr3 import comfortable_reach
from phys2real.objects.model import PushObject
from phys2real.perception.observations import TablePlane
from phys2real.task.surroundings import tallest

HIGHEST_PASS = 0.3
"""The pusher passes over nothing whose top is above this z [m], since the upper arm is not much higher."""
LANDING_GAP = 0.03
"""The pusher lands this far from the object [m], to allow for the calibration's error and for a small nudge."""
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
    """A move from rest to rest. It is linear in reach, bearing and height, so it stays inside a ring's sector."""

    name: str
    start: Waypoint
    end: Waypoint
    rotation: Rotation
    """The pusher's orientation at the start."""
    turn: Array
    """(3,): the rotation vector by which the pusher turns on the way, in the base frame."""
    seconds: float

    def at(self, time: float) -> tuple[Array, Rotation]:
        """The tip's position (3,) and orientation in the base frame, this many seconds into the leg."""
        share = min(time / self.seconds, 1.0)
        progress = share**2 * (3 - 2 * share)
        reach, bearing, height = np.array(self.start) + progress * np.subtract(self.end, self.start)
        position = np.array([reach * math.cos(bearing), reach * math.sin(bearing), height])
        return position, Rotation.from_rotvec(progress * self.turn) * self.rotation

    def command_at(self, time: float) -> tuple[Array, Rotation, Array]:
        """The result of `at`, and the velocity (3,) [m/s] that takes the tip to its position at the next tick."""
        tip, rotation = self.at(time)
        next_tip, _ = self.at(time + TICK)
        return tip, rotation, (next_tip - tip) / TICK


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


def landing(cell: Cell, obj: PushObject, pose: Pose, tip: Array) -> tuple[Array, float]:
    """Choose the nearest point just clear of the object that the pusher can get to.

    Args:
        cell: Gives the workspace and the obstacles.
        obj: The object.
        pose: The object's pose.
        tip: (2,) or (3,): the present position of the pusher's tip, in the base frame [m].

    Returns:
        The point (2,), and the z at which the tip travels there [m].

    Raises:
        InputError: There is no such point, or every path leads past an obstacle that the arm cannot reach over.
    """
    gap = LANDING_GAP if obj.height <= cell.pusher.length else 0.0  # the wrist's reach has its own margin
    spots = spots_around(cell, obj, pose, cell.pusher.reach(obj.height) + gap, spacing=0.005)
    if not spots and cell.obstacles:
        raise InputError("The obstacles and the workspace leave the pusher no room beside the object. Move it.")
    if not spots:
        raise InputError("The workspace has no room for the pusher beside the object. Move the object, or widen it.")

    zones = [forbidden_zone(obstacle, cell.pusher) for obstacle in cell.obstacles]
    start = np.array(Waypoint.above(tip[:2], 0.0))
    for spot in sorted(spots, key=lambda spot: math.dist(spot, tip[:2])):
        reaches, bearings, _ = np.linspace(start, Waypoint.above(spot, 0.0), _PATH_POINTS).T
        path = shapely.LineString(polar(reaches, bearings))
        passed = [each for each, zone in zip(cell.obstacles, zones, strict=True) if zone.dwithin(path, _PATH_MARGIN)]
        height = cell.overhead_height(obj, passed)
        if tallest(passed) <= obj.height or _can_pass_at(cell, height, reaches):
            return spot, height
    blocking = max(passed, key=lambda each: each.top)
    raise InputError(
        f"The arm cannot pass over the obstacle at {place_of(blocking)}, {100 * blocking.top:.0f} cm high. "
        "Take it away, or guide the pusher by hand to beside the object."
    )


def _can_pass_at(cell: Cell, height: float, reaches: Array) -> bool:
    """Whether the arm can lift its tip to this z [m], at each of these distances from the base [m]."""
    length = cell.pusher.length
    inner, outer = comfortable_reach(cell.pushing_height + length, height + length, length)
    return bool(height - OVERHEAD_CLEARANCE <= HIGHEST_PASS and inner <= reaches.min() and reaches.max() <= outer)


def plan_leg(
    name: str, start: Waypoint, end: Waypoint, first: Rotation, last: Rotation, speed: float, acceleration: float
) -> Leg:
    """The quickest leg that keeps to the limits.

    Args:
        name: The phase that the operator is shown.
        start: The tip's first position.
        end: The tip's last position.
        first: The pusher's first orientation.
        last: The pusher's last orientation.
        speed: The greatest speed [m/s].
        acceleration: The greatest acceleration [m/s²].
    """
    longest_arc = max(start.reach, end.reach) * (end.bearing - start.bearing)
    length = math.hypot(end.reach - start.reach, longest_arc, end.height - start.height)
    turn = (last * first.inv()).as_rotvec()
    seconds = max(
        _PEAK_SPEED * length / speed,
        _PEAK_SPEED * math.hypot(*turn) / TURN_RATE,
        math.sqrt(_PEAK_ACCELERATION * length / acceleration),
        0.1,
    )
    return Leg(name, start, end, first, turn, seconds)


def plan_approach(
    cell: Cell, table: TablePlane, obj: PushObject, pose: Pose, tip: Array, rotation: Rotation
) -> list[Leg]:
    """The three legs that bring the pusher upright to its pushing height beside the object.

    Args:
        cell: Gives the workspace, the obstacles, the clearance and the limits.
        table: The calibrated plane of the table.
        obj: The object.
        pose: The object's pose.
        tip: (3,): the tip's position at the start, in the base frame [m].
        rotation: The pusher's orientation at the start.
    """
    spot, overhead = landing(cell, obj, pose, tip)
    here = Waypoint.above(tip[:2], tip[2])
    lifted = here._replace(height=max(here.height, overhead))
    over_spot = Waypoint.above(spot, overhead)
    landed = Waypoint.above(spot, table.height_at(spot) + cell.clearance)
    speed = cell.limits.speed
    acceleration = cell.limits.acceleration
    return [
        plan_leg("lifting", here, lifted, rotation, rotation, speed, acceleration),
        plan_leg("moving over", lifted, over_spot, rotation, UPRIGHT, speed, acceleration),
        plan_leg("descending", over_spot, landed, UPRIGHT, UPRIGHT, DESCENT_SPEED_SHARE * speed, acceleration),
    ]
