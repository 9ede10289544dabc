"""How far a trial has come through its goals. Poses are as tracked, and times count from the start of pushing."""

import math

import numpy as np

from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import Pose, Tolerance, within
from phys2real.hardware.hardware import CLOCK_TOLERANCE
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.safety import Stop
from phys2real.task.goals import nearest_goal

SETTLE_SECONDS = 2.0
"""A goal is done with once the object has been within the tight tolerance for this long."""


class GoalProgress:
    """Each goal is pushed for until the object has settled there, or its time is up. Then the next one begins."""

    def __init__(self, request: RunTrial) -> None:
        self._request = request
        self._endings: list[tuple[Pose, Pose]] = []
        """For each goal that is done with: where the object was left, and that goal."""
        self._times_to_arrive: dict[int, float] = {}
        self.is_probing = request.probing_seconds > 0
        """While this is set, for `probing_seconds` at most, no goal is reached and none runs out of time."""
        self._probed_until = 0.0
        self._began = 0.0
        self._tight_since = math.inf

    @property
    def index(self) -> int:
        """Which of the goals is being pushed for."""
        return len(self._endings)

    @property
    def time_to_arrive(self) -> float | None:
        """Until first within the success tolerance, summed over the goals [s]; None if one of them never was."""
        times = self._times_to_arrive
        return round(sum(times.values()), 3) if len(times) == len(self._request.goals) else None

    def goal_for(self, pose: Pose | None) -> Pose:
        """The present goal. Where several yaws satisfy it, this has the one nearest that of `pose`."""
        request = self._request
        goal = request.goals[self.index]
        if pose is None or request.equal_yaws == 1:
            return goal
        true_goal, true_pose = np.array([request.corrected(goal), request.corrected(pose)])
        nearest = nearest_goal(true_goal, true_pose, np.array(request.equal_yaws), np.array(request.centroid))
        x, y, yaw = with_offset(nearest, request.correction).tolist()
        return x, y, math.remainder(yaw, math.tau)

    def follow(self, pose: Pose, now: float) -> None:
        """Take in a pose. Raises `Stop` once the last goal is done with."""
        request = self._request
        if self.is_probing and now < request.probing_seconds:
            self._probed_until = now
            return
        goal = self.goal_for(pose)
        if within(pose, goal, request.tolerances.success):
            self._times_to_arrive.setdefault(self.index, now - self._began)
        is_tight = within(pose, goal, request.tolerances.tight)
        self._tight_since = min(self._tight_since, now) if is_tight else math.inf
        has_settled = now - self._tight_since >= SETTLE_SECONDS - CLOCK_TOLERANCE
        if not has_settled and now - max(self._began, self._probed_until) < request.seconds - CLOCK_TOLERANCE:
            return
        if self.index == len(request.goals) - 1:
            raise Stop("settled" if has_settled else "time_limit", "")
        self._endings.append((pose, goal))
        self._began = now
        self._tight_since = math.inf

    def goals_met(self, end: Pose, tolerance: Tolerance) -> int:
        """At how many goals the object was left within `tolerance`, if it is now at `end`."""
        return sum(bool(within(*ending, tolerance)) for ending in (*self._endings, (end, self.goal_for(end))))
