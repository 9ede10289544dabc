"""The limits between the policy and the arm, and the checks on the object's pose. Times are the arm's clock."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, pose_error
from phys2real.objects.model import Point
from phys2real.robot.calibration import Locator
from phys2real.robot.cell import Limits
from phys2real.robot.trackers.sighting import Tracker
from phys2real.task.areas import Workspace

type Reason = Literal[
    "settled",
    "time_limit",
    "stale_pose",
    "untracked",
    "implausible_pose",
    "pose_jump",
    "object_outside",
    "object_moved",
    "policy_stalled",
    "policy_dead",
    "policy_error",
    "force",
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
MAX_LEAD = 0.006
FASTEST_TURN = 3.0
"""Of a pushed object [rad/s]."""


class Stop(Exception):
    """The arm must stop now."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason: Reason = reason
        self.detail = detail


def _no_longer_than(vector: Array, length: float) -> Array:
    norm = math.hypot(*vector)
    return vector if norm <= length else vector * (length / norm)


def _into(workspace: Workspace, point: Array) -> Array:
    reach = min(max(math.hypot(*point), workspace.inner), workspace.outer)
    bearing = min(max(math.atan2(point[1], point[0]), -workspace.half_angle), workspace.half_angle)
    return reach * np.array([math.cos(bearing), math.sin(bearing)])


def _step_into(workspace: Workspace, rod: Array, step: Array, longest: float) -> Array:
    """Pushing a point out of the inner circle can lengthen the step to it. Then a shorter one is taken."""
    for share in (1.0, 0.98, 0.9, 0.5):
        if math.dist(target := _into(workspace, rod + share * step), rod) <= longest + 1e-12:
            return target
    return _into(workspace, rod)


class SetPoint:
    """What the arm is told in the table's plane. It follows the policy's targets only as far as the limits allow.

    It never leaves the workspace, and keeps to the speed limit. It keeps to the acceleration limit too, except
    where the workspace's edge stops it.
    """

    def __init__(self, start: ArrayLike, workspace: Workspace, limits: Limits) -> None:
        self._workspace, self._limits = workspace, limits
        self.position = self.target = _into(workspace, np.array(start, dtype=float))
        self.velocity: Array = np.zeros(2)
        self._cruise = 0.0

    def aim(self, target: Point, rod: Array, seconds: float) -> None:
        """Head for `target` in a straight line, to arrive in `seconds`."""
        step = np.asarray(target, dtype=float) - rod
        if not math.isfinite(math.hypot(*step)):
            raise Stop("policy_error", f"The policy gave the target {target}. Train it again.")
        # Friction in the joints keeps the rod behind its set point. Without that lead, small steps would not move it.
        direction = step / (math.hypot(*step) or 1.0)
        lead = min(max(float((self.position - rod) @ direction), 0.0), MAX_LEAD)
        step = step + lead * direction
        self.target = _step_into(self._workspace, rod, _no_longer_than(step, self._limits.step), self._limits.step)
        self._cruise = min(math.dist(self.target, self.position) / seconds, self._limits.speed)

    def advance(self, seconds: float) -> None:
        if seconds <= 0:
            return
        acceleration, way = self._limits.acceleration, self.target - self.position
        braking = math.sqrt(2 * acceleration * math.hypot(*way))
        wanted = _no_longer_than(way / seconds, min(self._cruise, braking))
        velocity = self.velocity + _no_longer_than(wanted - self.velocity, acceleration * seconds)
        position = _into(self._workspace, self.position + velocity * seconds)
        if math.dist(position, self.position) > self._limits.speed * seconds * (1 + 1e-9):
            position = self.position  # pushing a point out of the inner circle can lengthen its move
        self.position, self.velocity = position, (position - self.position) / seconds


def check_arm(command: Array, tip: Array, force: Array, limits: Limits) -> None:
    """The comparisons are written so that a NaN fails them."""
    newtons, gap = math.hypot(*force), math.dist(command, tip)
    if not newtons <= limits.force:
        raise Stop("force", f"The rod met {newtons:.0f} N. Clear what is in its way, and check the table's height.")
    if not gap <= limits.target_to_arm:
        raise Stop(
            "target_to_arm",
            f"The rod was {1000 * gap:.0f} mm from its command. Clear what is in its way, and check the payload.",
        )


class PoseWatch:
    """Keeps the newest pose that can be believed."""

    def __init__(self, tracker: Tracker, locator: Locator, limits: Limits) -> None:
        self._tracker, self._locator, self._limits = tracker, locator, limits
        self.pose: Pose | None = None
        self.seen_at = -math.inf
        self.is_seen = False
        """Whether the tracker's last report was a good pose."""
        self._trouble: Reason = "stale_pose"
        self._heard_at = -math.inf
        self._jump: Stop | None = None

    def update(self, now: float) -> None:
        self._jump = None
        if (sighting := self._tracker.poll()) is None:
            return
        self._heard_at, self.is_seen = now, False
        if sighting.tracker_from_marker is None:
            self._trouble = "untracked"
        elif not (placement := self._locator.place(sighting)).is_plausible:
            self._trouble = "implausible_pose"
        else:
            self._accept(placement.pose, now - sighting.age)

    def check(self, now: float) -> Pose:
        if self._jump is not None:
            raise self._jump
        if self.pose is not None and now - self.seen_at <= self._limits.pose_timeout:
            return self.pose
        if self._trouble == "stale_pose" or now - self._heard_at > self._limits.pose_timeout:
            raise Stop("stale_pose", f"No fresh pose comes from the tracker. {self._tracker.hint()}")
        if self._trouble == "untracked":
            raise Stop("untracked", f"The tracker does not see the object. {self._tracker.hint()}")
        raise Stop(
            "implausible_pose",
            "The object seems tilted or off the table. Lay it flat; if it is, the tracker or the marker has moved, "
            "or the up axis has changed: calibrate again.",
        )

    def _accept(self, pose: Pose, seen_at: float) -> None:
        if self.pose is not None:
            (distance, angle), elapsed = pose_error(pose, self.pose), seen_at - self.seen_at
            limits = self._limits
            if distance > limits.pose_jump + 2 * limits.speed * elapsed or (
                angle > limits.yaw_jump + FASTEST_TURN * elapsed
            ):
                self._jump = Stop(
                    "pose_jump",
                    f"The object jumped by {100 * distance:.1f} cm and {math.degrees(angle):.0f}°. "
                    "If nothing touched it, look for reflections or a symmetric set of markers.",
                )
        self.pose, self.seen_at, self.is_seen, self._trouble = pose, seen_at, True, "stale_pose"
