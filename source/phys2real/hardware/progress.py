"""A trial's progress through its goals, as the arm's process judges it from the tracked pose."""

import math

import numpy as np

from phys2real.core.stops import Stop
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import Pose, Tolerance, within
from phys2real.hardware.arm_control import CLOCK_TOLERANCE
from phys2real.hardware.messages import RunTrial
from phys2real.task.scene import nearest_goal


class GoalProgress:
    """Steps through a trial's goals. Each lasts until the object has settled there, or until its time is up.

    Poses are as the tracker reports them, and times count from the start of pushing [s].
    """

    def __init__(self, request: RunTrial) -> None:
        self._request = request
        self._endings: list[tuple[Pose, Pose]] = []
        """For each finished goal: where the object was left, and that goal."""
        self._times_to_arrive: dict[int, float] = {}
        self.is_probing = request.probing_seconds > 0
        """While this is set, for `probing_seconds` at most, no goal is reached and none runs out of time."""
        self._probed_until = 0.0
        self._began = 0.0
        self._tight_since = math.inf

    @property
    def index(self) -> int:
        """The index of the current goal."""
        return len(self._endings)

    @property
    def time_to_arrive(self) -> float | None:
        """The time to first get within the success tolerance, summed over the goals [s]. None if one was missed."""
        times = self._times_to_arrive
        return round(sum(times.values()), 3) if len(times) == len(self._request.goals) else None

    def goal_for(self, pose: Pose | None) -> Pose:
        """The current goal. If several yaws satisfy it, it has the one nearest to the yaw of `pose`."""
        request = self._request
        goal = request.goals[self.index]
        if pose is None or request.equal_yaws == 1:
            return goal
        true_goal, true_pose = np.array([request.corrected(goal), request.corrected(pose)])
        nearest = nearest_goal(true_goal, true_pose, np.array(request.equal_yaws), np.array(request.centroid))
        x, y, yaw = with_offset(nearest, request.correction).tolist()
        return x, y, math.remainder(yaw, math.tau)

    def update(self, pose: Pose, now: float) -> None:
        """Take in the object's pose at this time. Raises `Stop` once the last goal is finished."""
        request = self._request
        if self.is_probing and now < request.probing_seconds:
            self._probed_until = now
            return
        goal = self.goal_for(pose)
        if within(pose, goal, request.tolerances.success):
            self._times_to_arrive.setdefault(self.index, now - self._began)
        is_tight = within(pose, goal, request.tolerances.tight)
        self._tight_since = min(self._tight_since, now) if is_tight else math.inf
        has_settled = now - self._tight_since >= request.settle_seconds - CLOCK_TOLERANCE
        if not has_settled and now - max(self._began, self._probed_until) < request.seconds - CLOCK_TOLERANCE:
            return
        if self.index == len(request.goals) - 1:
            raise Stop("settled", "") if has_settled else Stop("time_limit", "")
        self._endings.append((pose, goal))
        self._began = now
        self._tight_since = math.inf

    def goals_met(self, end: Pose, tolerance: Tolerance) -> int:
        """The number of goals at which the object was left within `tolerance`, given that it is now at `end`."""
        return sum(bool(within(*ending, tolerance)) for ending in (*self._endings, (end, self.goal_for(end))))
