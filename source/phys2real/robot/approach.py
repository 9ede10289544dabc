"""The way to a trial's start: straight up, over everything, and down beside the object."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial.transform import Rotation

from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.objects.model import PushObject
from phys2real.objects.pusher import WRIST_REACH
from phys2real.robot.cell import Cell
from phys2real.robot.frames import UPRIGHT

LANDING_GAP = 0.03
"""Between rod and object [m]: room for the calibration's error, and for a nudge that is too small to stop for."""
TURN_RATE = 0.4
"""Of the rod, as it comes upright [rad/s]."""
_PEAK_OVER_MEAN = 1.5  # speed, along 3s² - 2s³


@dataclass(frozen=True)
class Leg:
    """A move from rest to rest. It is straight in reach, bearing and height, so it keeps inside a ring's sector."""

    name: str
    start: Array
    end: Array
    """Both are the tip's reach, bearing and height."""
    rotation: Rotation
    turn: Array
    """The rod starts at `rotation` and turns by this rotation vector, in the base frame."""
    seconds: float

    def at(self, time: float) -> tuple[Array, Rotation]:
        share = min(time / self.seconds, 1.0)
        share = share**2 * (3 - 2 * share)
        reach, bearing, height = self.start + share * (self.end - self.start)
        position = np.array([reach * math.cos(bearing), reach * math.sin(bearing), height])
        return position, Rotation.from_rotvec(share * self.turn) * self.rotation


def landing_spot(cell: Cell, obj: PushObject, pose: Pose, near: Array) -> Array:
    """The point (2,) in the workspace that is nearest to `near` among those just clear of the object."""
    gap = LANDING_GAP if obj.height <= cell.rod.length else WRIST_REACH
    ring = shapely.Polygon(to_base_frame(obj.outline, pose)).convex_hull.buffer(cell.rod.radius + gap).exterior
    spots = [
        spot for spot in np.array(ring.segmentize(0.005).coords) if cell.workspace.contains(spot[0], spot[1], -0.01)
    ]
    if not spots:
        raise InputError("The workspace has no room for the rod beside the object. Move the object, or widen it.")
    return min(spots, key=lambda spot: math.dist(spot, near))


def plan_approach(cell: Cell, obj: PushObject, pose: Pose, tip: Array, rotation: Rotation) -> list[Leg]:
    def cylindrical(xy: Array, height: float) -> Array:
        return np.array([math.hypot(*xy), math.atan2(xy[1], xy[0]), height])

    def leg(name: str, start: Array, end: Array, rotations: tuple[Rotation, Rotation], speed: float) -> Leg:
        length = math.hypot(*(end - start) * (1.0, max(start[0], end[0]), 1.0))
        turn = (rotations[1] * rotations[0].inv()).as_rotvec()
        seconds = max(
            _PEAK_OVER_MEAN * max(length / speed, math.hypot(*turn) / TURN_RATE),
            math.sqrt(6 * length / cell.limits.acceleration),
            0.1,
        )
        return Leg(name, start, end, rotations[0], turn, seconds)

    spot, overhead, speed = landing_spot(cell, obj, pose, tip[:2]), cell.overhead_height(obj), cell.limits.speed
    lifted, above = cylindrical(tip[:2], max(tip[2], overhead)), cylindrical(spot, overhead)
    return [
        leg("lifting", cylindrical(tip[:2], tip[2]), lifted, (rotation, rotation), speed),
        leg("moving over", lifted, above, (rotation, UPRIGHT), speed),
        leg("descending", above, cylindrical(spot, cell.pushing_height), (UPRIGHT, UPRIGHT), 0.7 * speed),
    ]
