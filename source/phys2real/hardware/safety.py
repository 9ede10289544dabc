"""The limits between the policy and the arm: where the pusher may be commanded, and how fast.

The policy only suggests targets. `SetPoint` clips each to one step from the pusher and into the workspace, and follows
it within the speed and acceleration limits, outside the obstacles' `KeepOutZone`.

This module and `guards` have their own geometry on purpose. A safety check must not share a mistake with the planner
that it guards against, so do not replace their helpers with those of `phys2real.geometry` or `phys2real.control`.
"""

import itertools
import math
from functools import cache, lru_cache

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.core.errors import InputError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Point
from phys2real.hardware.arm import sweeps_of
from phys2real.hardware.cell import CAREFUL_SPEED, Cell, Limits
from phys2real.objects.pusher import Pusher
from phys2real.task.surroundings import HEIGHT_MARGIN, Layout, Obstacle, reaches_forearm
from phys2real.task.workspace import Workspace

KEEP_OUT_MARGIN = 0.003
"""The pusher, and the wrist beside a tall obstacle, is commanded no nearer to an obstacle than this [m]."""
MAX_LEAD = 0.006
"""Up to this much of the pusher's lag behind its set point is added to each step [m]."""
SMOOTHING_SECONDS = 0.03
"""In a cell that allows more than `CAREFUL_SPEED`, the acceleration builds up and dies away over this time [s]."""
REACTION_SECONDS = 0.15
"""The time from the capture of a pose until the arm acts on it [s]."""


def stoppable_speed(room: float, limits: Limits) -> float:
    """The speed [m/s] from which the arm needs only `room` [m] more to stop than it does from `CAREFUL_SPEED`.

    From the speed v it needs v t + v² / 2a, with the reaction time t and the acceleration limit a.
    """
    acceleration = limits.acceleration
    reaction = acceleration * REACTION_SECONDS
    return math.sqrt((CAREFUL_SPEED + reaction) ** 2 + 2 * acceleration * max(room, 0.0)) - reaction


class KeepOutZone:
    """The union of every obstacle's `forbidden_zone`: where the pusher's axis may not be commanded."""

    def __init__(self, obstacles: Layout, pusher: Pusher) -> None:
        self._zone = shapely.union_all([forbidden_zone(obstacle, pusher) for obstacle in obstacles])
        self._rim = self._zone.buffer(1e-6).boundary
        shapely.prepare(self._zone)

    def forbids(self, point: Array, margin: float = 0.0) -> bool:
        """Whether a point (2,) of the base frame is in the zone, or within `margin` [m] of it."""
        return bool(shapely.dwithin(self._zone, shapely.Point(point), margin))

    def distance(self, point: Array) -> float:
        """How far a point (2,) of the base frame is from the zone [m]."""
        return float(self._zone.distance(shapely.Point(point)))

    def nearest_allowed(self, point: Array) -> Array:
        """The nearest point (2,) outside the zone, which is `point` itself if that is allowed."""
        if not self.forbids(point):
            return point
        return np.array(shapely.shortest_line(self._rim, shapely.Point(point)).coords[0])


@lru_cache(maxsize=256)
def forbidden_zone(obstacle: Obstacle, pusher: Pusher) -> shapely.Polygon:
    """Where the pusher's axis may not be while its tip is below the obstacle's top, in the base frame.

    The zone is the obstacle, grown by the reach of whatever could hit it: the pusher, or for an obstacle within 1 cm
    of the flange's height or taller, the wrist. If the forearm could hit it too, the zone includes all that lies
    behind it as seen from the base.
    """
    reach = max(pusher.reach(obstacle.top + HEIGHT_MARGIN), pusher.radius)
    zone = shapely.Polygon(obstacle.polygon).buffer(reach + KEEP_OUT_MARGIN, quad_segs=32)
    if not reaches_forearm(obstacle, pusher):
        return zone
    corners = shapely.get_coordinates(zone)
    far_behind = 100.0 * corners
    return shapely.multipoints(np.vstack([corners, far_behind])).convex_hull


def require_room_for_links(obstacles: Layout, cell: Cell) -> None:
    """Refuse an obstacle that a link of the cell's arm could swing into."""
    for (part, lowest, radius), obstacle in itertools.product(sweeps_of(cell) if obstacles else (), obstacles):
        is_within = shapely.Polygon(obstacle.polygon).distance(shapely.Point(0, 0)) < radius
        if is_within and cell.table_height + obstacle.top > lowest:
            where = f"at least {100 * radius:.0f} cm from the base's axis" if radius < math.inf else "out of the cell"
            raise InputError(
                f"The arm's {part} could hit the obstacle at {place_of(obstacle)}. Keep what is over "
                f"{100 * (lowest - cell.table_height):.0f} cm high {where}."
            )


def place_of(obstacle: Obstacle) -> str:
    """The obstacle's centroid as "(x, y)", for a message."""
    return "({:z.2f}, {:z.2f})".format(*shapely.Polygon(obstacle.polygon).centroid.coords[0])


class SetPoint:
    """The position that the arm is commanded to in the table's plane. It follows the policy's targets within limits.

    It never leaves the workspace, enters the keep-out zone or exceeds the speed limit. It keeps to the acceleration
    limit too, except where the boundary of the workspace or of the zone stops it, at no more than `CAREFUL_SPEED`.

    Args:
        start: (2,): the first position, in the base frame [m].
        workspace: Where the pusher may go.
        limits: The greatest step, speed and acceleration.
        keep_out: The zone around the obstacles, if there are any. It may be replaced at any time.
    """

    def __init__(
        self, start: ArrayLike, workspace: Workspace, limits: Limits, keep_out: KeepOutZone | None = None
    ) -> None:
        self._workspace = workspace
        self._limits = limits
        self.keep_out = keep_out
        self.position = _clamp(workspace, np.array(start, dtype=float))
        self.target = self.position
        self.velocity: Array = np.zeros(2)
        self._acceleration = np.zeros(2)
        self._cruise_speed = 0.0
        self.room = math.inf
        """How much farther than from `CAREFUL_SPEED` the pushed object may go on if the arm must stop [m]."""

    def aim(self, target: Point, pusher_xy: Array, seconds: float) -> None:
        """Head for a target in a straight line. Raises `Stop` if the target is not finite.

        Args:
            target: The policy's target, in the base frame [m].
            pusher_xy: (2,): where the policy saw the pusher when it chose the target [m].
            seconds: The time in which to arrive, if the speed limit allows.
        """
        step = np.asarray(target, dtype=float) - pusher_xy
        if not math.isfinite(math.hypot(*step)):
            raise Stop("policy_error", f"The policy gave the target {target}. Fix the method, or train the run again.")
        # Joint friction keeps the pusher behind its set point. Without that lead, small steps would not move it.
        direction = step / (math.hypot(*step) or 1.0)
        lag = float((self.position - pusher_xy) @ direction)
        lead = min(max(lag, 0.0), MAX_LEAD)
        self.target = _clamp_step(self._workspace, pusher_xy, step + lead * direction, self._limits.step)
        self._cruise_speed = min(math.dist(self.target, self.position) / seconds, self._limits.speed)

    def brake(self) -> None:
        """Give up the target, and come to rest as soon as the acceleration limit allows."""
        self.target = self.position
        self._cruise_speed = 0.0

    def advance(self, seconds: float) -> None:
        """Move `position` towards the target for this long."""
        if seconds <= 0:
            return
        limits = self._limits
        remaining = self.target - self.position
        smoothing = SMOOTHING_SECONDS if limits.is_fast else 0.0
        delay = 1.5 * smoothing * limits.acceleration
        braking_speed = math.sqrt(delay**2 + 2 * limits.acceleration * math.hypot(*remaining)) - delay
        wanted_velocity = _limit_length(remaining / seconds, min(self._cruise_speed, braking_speed, self._top_speed()))
        wanted = _limit_length((wanted_velocity - self.velocity) / max(smoothing, seconds), limits.acceleration)
        self._acceleration += (wanted - self._acceleration) * seconds / max(smoothing / 3, seconds)
        velocity = _limit_length(self.velocity + self._acceleration * seconds, limits.speed)
        position = _clamp(self._workspace, self.position + velocity * seconds)
        if self.keep_out is not None:
            position = _clamp(self._workspace, self.keep_out.nearest_allowed(position))
            if self.keep_out.forbids(position):
                position = self.position
        if math.dist(position, self.position) > limits.speed * seconds * (1 + 1e-9):
            position = self.position  # projecting a point out of the inner circle can lengthen its move
        self.velocity = (position - self.position) / seconds
        self.position = position

    def _top_speed(self) -> float:
        """The speed limit [m/s]. Above `CAREFUL_SPEED`, it falls in time for every boundary and for the `room`."""
        if not self._limits.is_fast:
            return self._limits.speed
        to_edge = _region(self._workspace).exterior.distance(shapely.Point(self.position))
        to_zone = math.inf if self.keep_out is None else self.keep_out.distance(self.position)
        while_smoothing = 2 * SMOOTHING_SECONDS * self._limits.speed
        return stoppable_speed(min(self.room, to_edge, to_zone) - while_smoothing, self._limits)


def _limit_length(vector: Array, limit: float) -> Array:
    length = math.hypot(*vector)
    return vector if length <= limit else vector * (limit / length)


def _clamp(workspace: Workspace, point: Array) -> Array:
    """The point (2,), turned about the base into the workspace's sector and moved radially into its ring.

    If it is then outside the workspace's polygon, it goes to the nearest point that is inside both.
    """
    x, y = point
    reach = min(max(math.hypot(x, y), workspace.inner), workspace.outer)
    bearing = min(max(math.atan2(y, x), -workspace.half_angle), workspace.half_angle)
    in_ring = reach * np.array([math.cos(bearing), math.sin(bearing)])
    if not workspace.polygon:
        return in_ring
    return np.array(shapely.shortest_line(_region(workspace), shapely.Point(in_ring)).coords[0])


@cache
def _region(workspace: Workspace) -> shapely.Polygon:
    return workspace.region


def _clamp_step(workspace: Workspace, start: Array, step: Array, longest: float) -> Array:
    """The target (2,) in the workspace that is nearest to `start + step`, and at most `longest` [m] from `start`."""
    step = _limit_length(step, longest)
    # Projecting a point out of the inner circle can lengthen the step to it. Then a shorter step is tried.
    for share in (1.0, 0.98, 0.9, 0.5):
        target = _clamp(workspace, start + share * step)
        if math.dist(target, start) <= longest + 1e-12:
            return target
    return _clamp(workspace, start)
