"""The limits between the policy and the arm, and the checks on the object's pose. Times are the arm's clock.

This module keeps its own geometry on purpose: a guard must not share a mistake with the code that it guards against.

Where obstacles forbid the rod's axis to be. Like `safety`, it keeps its own geometry, apart from the planner's.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Literal

import numpy as np
import shapely
from numpy.typing import ArrayLike

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Limits
from phys2real.objects import hand
from phys2real.objects.pusher import Pusher
from phys2real.perception.calibration.locator import Locator, MarkerPlacement
from phys2real.perception.trackers.interface import Sighting, Tracker
from phys2real.task.surroundings import FOREARM_CLEARANCE, HEIGHT_MARGIN, Layout, Obstacle, reaches_forearm
from phys2real.task.workspace import Workspace

FENCE_MARGIN = 0.003
"""The pusher, and the wrist beside a tall obstacle, is commanded no nearer to it than this [m]."""
SWEPT_BY_ARM = (("shoulder", 0.13, 0.15), ("elbow", 0.3, 0.28))
"""Wherever the rod is, these parts may swing above this z, and within this distance of the base's axis [m]."""
_FAR = 100.0


class KeepOutZone:
    """The zone around each obstacle; and behind one that the forearm could meet, as seen from the base."""

    def __init__(self, obstacles: Layout, pusher: Pusher) -> None:
        self._zone = shapely.union_all([forbidden_zone(obstacle, pusher) for obstacle in obstacles])
        self._rim = self._zone.buffer(1e-6).boundary
        shapely.prepare(self._zone)

    def forbids(self, point: Array, margin: float = 0.0) -> bool:
        """Whether the point (2,) is in the zone, or within `margin` [m] of it."""
        return bool(shapely.dwithin(self._zone, shapely.Point(point), margin))

    def slid_out(self, point: Array) -> Array:
        """The point (2,) itself if it is allowed, and else the nearest that is."""
        if not self.forbids(point):
            return point
        return np.array(shapely.shortest_line(self._rim, shapely.Point(point)).coords[0])


def forbidden_zone(obstacle: Obstacle, pusher: Pusher) -> shapely.Polygon:
    """Where the pusher's axis may not be while its tip is below the obstacle's top."""
    reach = max(pusher.reach(obstacle.top + HEIGHT_MARGIN), pusher.radius)
    zone = shapely.Polygon(obstacle.polygon).buffer(reach + FENCE_MARGIN, quad_segs=32)
    if not reaches_forearm(obstacle, pusher):
        return zone
    corners = shapely.get_coordinates(zone)
    return shapely.multipoints(np.vstack([corners, _FAR * corners])).convex_hull


def hazard_heights(pusher: Pusher) -> tuple[float, float]:
    """The greatest height [m] of an obstacle that the wrist, or the palm, passes over; and the same for the forearm."""
    wrist = hand.PALM_HEIGHT if pusher.kind == "hand" else pusher.length
    below = HEIGHT_MARGIN + 1e-4
    return round(wrist - below, 4), round(pusher.length + FOREARM_CLEARANCE - below, 4)


def obstacles_in_reach(obstacles: Layout, pusher: Pusher, workspace: Workspace) -> list[Obstacle]:
    """Those that the arm could meet with its pusher in the workspace. A camera stand beside the table is not one."""
    region = workspace.region
    return [obstacle for obstacle in obstacles if forbidden_zone(obstacle, pusher).intersects(region)]


def require_room_at_base(obstacles: Layout, table_height: float) -> None:
    """Refuse an obstacle that the shoulder or the elbow could swing into. `table_height` is the table's z [m]."""
    for obstacle in obstacles:
        outline = shapely.Polygon(obstacle.polygon)
        for part, lowest, reach in SWEPT_BY_ARM:
            if table_height + obstacle.top > lowest and outline.distance(shapely.Point(0, 0)) < reach:
                raise InputError(
                    f"The arm's {part} could hit the obstacle at {place_of(obstacle)}. Keep what is over "
                    f"{100 * (lowest - table_height):.0f} cm high at least {100 * reach:.0f} cm from the base's axis."
                )


def place_of(obstacle: Obstacle) -> str:
    """Its middle, as words."""
    return "({:z.2f}, {:z.2f})".format(*shapely.Polygon(obstacle.polygon).centroid.coords[0])


type Reason = Literal[
    "settled",
    "time_limit",
    "stale_pose",
    "untracked",
    "implausible_pose",
    "tipped",
    "pose_jump",
    "rod_in_object",
    "object_outside",
    "object_moved",
    "touched",
    "edge",
    "intrusion",
    "no_route",
    "policy_stalled",
    "policy_dead",
    "policy_error",
    "force",
    "scraping",
    "singularity",
    "target_to_arm",
    "loop_stalled",
    "reflex",
    "user_stop",
    "arm_error",
    "log_error",
    "interrupted",
    "terminated",
    "unfinished",
]
"""Why a trial ended. docs/deploy.md gives the cause of each."""
ARM_STOPS = ("reflex", "user_stop", "arm_error")
"""The stops that come from the arm itself."""
SIGNAL_STOPS = ("interrupted", "terminated")
"""The stops that come from Ctrl-C or another signal."""
CLEARING_A_REFLEX = "press the stop button and release it, or lock and unlock the joints in Desk"
"""How an operator does that with no program connected."""

MAX_LEAD = 0.006
"""Up to this much of the rod's lag behind its set point is added to a step [m]."""
FASTEST_TURN = 3.0
"""No pushed object turns faster than this [rad/s]."""
LONGEST_DELAY = 0.5
"""A pose is not used if it was captured longer than this before it arrived [s]."""
TIPPING_TILTS = (math.radians(7), math.radians(120))
"""An object that lay flat, and is lost while it leans by an angle between these, has tipped. More is a marker flip."""
LEAST_EDGE_GAP = 0.004
"""The arm stops if the centre of mass, as it is estimated, comes this near the table's edge [m]."""
STILL_TOLERANCE = (0.01, math.radians(6))
"""An object that stays within this [m, rad] of one pose counts as lying still, with any tracker's noise."""


class Stop(Exception):
    """The arm must stop now."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason: Reason = reason
        self.detail = detail


def _limit_length(vector: Array, limit: float) -> Array:
    length = math.hypot(*vector)
    return vector if length <= limit else vector * (limit / length)


def _clamp(workspace: Workspace, point: Array) -> Array:
    """The point (2,), turned about the base into the workspace's sector and moved radially into its ring.

    One that is then outside the workspace's polygon goes to the nearest point that is inside both.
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


def _clamp_step(workspace: Workspace, rod: Array, step: Array, longest: float) -> Array:
    """A target (2,) in the workspace that is at most `longest` [m] from the rod, and as near `rod + step` as may be."""
    step = _limit_length(step, longest)
    # Pushing a point out of the inner circle can lengthen the step to it. Then a shorter one is taken.
    for share in (1.0, 0.98, 0.9, 0.5):
        target = _clamp(workspace, rod + share * step)
        if math.dist(target, rod) <= longest + 1e-12:
            return target
    return _clamp(workspace, rod)


def pose_change(pose: Pose, other: Pose) -> tuple[float, float]:
    """The distance [m] and the absolute angle [rad] between two poses."""
    x, y, yaw = pose
    other_x, other_y, other_yaw = other
    return math.hypot(x - other_x, y - other_y), abs(math.remainder(yaw - other_yaw, math.tau))


class SetPoint:
    """What the arm is told in the table's plane. It follows the policy's targets only as far as the limits allow.

    It never leaves the workspace or crosses the `fence`, and keeps to the speed limit. It keeps to the acceleration
    limit too, except where one of those two stops it.
    """

    def __init__(
        self, start: ArrayLike, workspace: Workspace, limits: Limits, fence: KeepOutZone | None = None
    ) -> None:
        self._workspace = workspace
        self.fence = fence
        self._limits = limits
        self.position = _clamp(workspace, np.array(start, dtype=float))
        self.target = self.position
        self.velocity: Array = np.zeros(2)
        self._cruise_speed = 0.0

    def aim(self, target: Point, rod: Array, seconds: float) -> None:
        """Head for `target` in a straight line, to arrive in `seconds`. The policy saw the rod at `rod` (2,)."""
        step = np.asarray(target, dtype=float) - rod
        if not math.isfinite(math.hypot(*step)):
            raise Stop("policy_error", f"The policy gave the target {target}. Mend the method, or train the run again.")
        # Friction in the joints keeps the rod behind its set point. Without that lead, small steps would not move it.
        direction = step / (math.hypot(*step) or 1.0)
        lag = float((self.position - rod) @ direction)
        lead = min(max(lag, 0.0), MAX_LEAD)
        self.target = _clamp_step(self._workspace, rod, step + lead * direction, self._limits.step)
        self._cruise_speed = min(math.dist(self.target, self.position) / seconds, self._limits.speed)

    def brake(self) -> None:
        """Give up the target, and come to rest as soon as the acceleration limit allows."""
        self.target = self.position
        self._cruise_speed = 0.0

    def advance(self, seconds: float) -> None:
        """Move `position` on towards the target for this long."""
        if seconds <= 0:
            return
        limits = self._limits
        remaining = self.target - self.position
        braking_speed = math.sqrt(2 * limits.acceleration * math.hypot(*remaining))
        wanted_velocity = _limit_length(remaining / seconds, min(self._cruise_speed, braking_speed))
        velocity = self.velocity + _limit_length(wanted_velocity - self.velocity, limits.acceleration * seconds)
        position = _clamp(self._workspace, self.position + velocity * seconds)
        if self.fence is not None:
            position = _clamp(self._workspace, self.fence.slid_out(position))
            if self.fence.forbids(position):
                position = self.position
        if math.dist(position, self.position) > limits.speed * seconds * (1 + 1e-9):
            position = self.position  # pushing a point out of the inner circle can lengthen its move
        self.velocity = (position - self.position) / seconds
        self.position = position


def check_arm(command: Array, tip: Array, force: Array, limits: Limits, has_hand: bool = False) -> None:
    """Raise `Stop` if the force (3,) on the rod is too great, or its tip (3,) too far from the command (3,)."""
    newtons = math.hypot(*force)
    gap = math.dist(command, tip)
    # The comparisons are written so that a NaN fails them.
    if not newtons <= limits.force:
        met = f"met {newtons:.0f} N. Clear what is in its way, and check the table's height."
        wedging = "Its fingers can also wedge on the top edge of an object, which a rod does not."
        raise Stop("force", f"The Hand {met} {wedging}" if has_hand else f"The rod {met}")
    if not gap <= limits.target_to_arm:
        raise Stop(
            "target_to_arm",
            f"The rod was {1000 * gap:.0f} mm from its command. Clear what is in its way, and check the payload.",
        )


def _placed(points: ArrayLike, pose: Pose) -> Array:
    """Points (..., 2) of an object at this pose, in the base frame."""
    x, y, yaw = pose
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.asarray(points) @ [[cos, sin], [-sin, cos]] + (x, y)


def check_obstacles(footprint: ArrayLike, pose: Pose, obstacles: Sequence[shapely.Polygon]) -> None:
    """Raise `Stop` if an object with this footprint (corners, 2) meets one of the obstacles at this pose."""
    placed = shapely.Polygon(_placed(footprint, pose))
    for obstacle in obstacles:
        if placed.intersects(obstacle):
            x, y = placed.intersection(obstacle).centroid.coords[0]
            raise Stop("touched", f"The object reached an obstacle, at ({x:z.2f}, {y:z.2f}). Leave it more room.")


def check_edge(com: Point, pose: Pose, table: shapely.Polygon) -> None:
    """Raise `Stop` if a centre of mass, given in the frame of an object at this pose, is at the table's edge."""
    place = shapely.Point(_placed(com, pose))
    if not table.contains(place) or table.exterior.distance(place) < LEAST_EDGE_GAP:
        raise Stop("edge", "The object's centre of mass reached the table's edge. Move it back by hand, with care.")


class PoseMonitor:
    """Keeps the newest pose that can be believed."""

    def __init__(self, tracker: Tracker, locator: Locator, limits: Limits) -> None:
        self._tracker = tracker
        self._locator = locator
        self._limits = limits
        self.pose: Pose | None = None
        self.seen_at = -math.inf
        """When `pose` was captured, if the tracker can tell, and else when it arrived."""
        self.arrived_at = -math.inf
        self.is_seen = False
        """Whether the tracker's last report was a good pose."""
        self.confidence: float | None = None
        """That of the last report, if the tracker states one."""
        self._trouble: Reason = "stale_pose"
        self._heard_at = -math.inf
        self._last_seen: tuple[Sighting, MarkerPlacement] | None = None
        self._jump: Stop | None = None

    def update(self, now: float) -> None:
        """Take the tracker's newest report, if there is one."""
        self._jump = None
        sighting = self._tracker.poll()
        if sighting is None or sighting.delay > LONGEST_DELAY:
            return
        self._heard_at = now
        self.is_seen = False
        self.confidence = sighting.confidence
        if sighting.tracker_from_marker is None:
            self._trouble = "untracked"
            return
        placement = self._locator.place(sighting)
        self._last_seen = sighting, placement
        if not placement.is_plausible:
            self._trouble = "implausible_pose"
            return
        self.arrived_at = now - sighting.age
        seen_at = self.arrived_at - sighting.delay
        self._jump = self._jump_to(placement.pose, seen_at)
        self.pose = placement.pose
        self.seen_at = seen_at
        self.is_seen = True
        self._trouble = "stale_pose"

    def check(self, now: float) -> Pose:
        """The object's pose. Raises `Stop` if it has just jumped, or if no good one has come in time."""
        if self._jump is not None:
            raise self._jump
        if self.pose is not None and now - self.arrived_at <= self._limits.pose_timeout:
            return self.pose
        if self._trouble == "stale_pose" or now - self._heard_at > self._limits.pose_timeout:
            raise Stop("stale_pose", f"No fresh pose comes from the tracker. {self._tracker.hint()}")
        if self.pose is not None and TIPPING_TILTS[0] < self._tilt < TIPPING_TILTS[1]:
            raise Stop(
                "tipped",
                f"The object tipped, by {math.degrees(self._tilt):.0f}° when last seen. Lay it on a broader side.",
            )
        if self._trouble == "untracked":
            raise Stop("untracked", f"The tracker does not see the object. {self._tracker.hint()}")
        raise Stop(
            "implausible_pose",
            "The object seems tilted or off the table. Lay it flat; if it is, the tracker or the marker has moved, "
            "or the up axis has changed: calibrate again.",
        )

    @property
    def _tilt(self) -> float:
        """By how much the object leant when it was last seen [rad]."""
        assert self._last_seen is not None
        sighting, placement = self._last_seen
        return max(sighting.tilt, math.acos(np.clip(placement.up[2], -1.0, 1.0)))

    def _jump_to(self, pose: Pose, seen_at: float) -> Stop | None:
        """The stop that is due if no pushing could have taken the object from its last pose to this one."""
        if self.pose is None:
            return None
        distance, angle = pose_change(pose, self.pose)
        elapsed = seen_at - self.seen_at
        max_distance = self._limits.pose_jump + 2 * self._limits.speed * elapsed
        max_angle = self._limits.yaw_jump + FASTEST_TURN * elapsed
        if distance <= max_distance and angle <= max_angle:
            return None
        return Stop(
            "pose_jump",
            f"The object jumped by {100 * distance:.1f} cm and {math.degrees(angle):.0f}°. "
            "If nothing touched it, look for reflections or a symmetric set of markers.",
        )
