"""The outcome of one simulated trial, judged by the true poses: its success, its time and its estimation error."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.core.belief import CONTRADICTION
from phys2real.core.episode import DIVERGED, FELL, TOPPLED, TOUCHED, Episode
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Tolerance, is_tolerated, pose_error, within
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import nearest_goal

TIME_LIMIT = "time_limit"
"""Why an episode stopped, if no failure ended it early."""
CONTACTS = 10
"""Estimates are scored at the step of this contact, and at the end."""
CONTACT_MOTION = (0.001, math.radians(1))
"""A contact is a control step in which the object moved or turned by more than this [m, rad]."""
CAUSES = {
    "time": "the object was not at the goal when the time was up",
    TOUCHED: "the object or the pusher touched an obstacle",
    TOPPLED: "the object tilted past 45°",
    FELL: "the object left the table, or its centre of mass passed the edge",
    DIVERGED: "the simulation diverged or threw the object",
}
"""Why a trial failed, by the name of its cause."""


class ComError(NamedTuple):
    """The error of an estimate of the centre of mass, and its standard deviation, each along x and y (2,) [m]."""

    error: Array
    sigma: Array


@dataclass(frozen=True)
class Outcome:
    """The outcome of one trial. The tolerances are the task's."""

    cause: str | None
    """Why the trial failed, as one of `CAUSES`; None for a success."""
    tight: bool
    """Whether the object ended within the tight tolerance."""
    fine: bool
    """Whether it ended within the fine tolerance."""
    time: float
    """Time until the object was first within the success tolerance, summed over the goals [s]. A goal that it never
    reached counts with its whole time limit."""
    position_error: float
    """The distance to the goal at the end, or at the last step before the trial was cut short [m]."""
    yaw_error: float
    """The yaw error at the same step [rad]."""
    com_at_contacts: ComError | None
    """The estimate at contact number `CONTACTS`, if there were that many."""
    final_com: ComError | None
    """The estimate at the end. None if the method estimates nothing."""
    prior_is_contradicted: bool | None
    """Whether the pushes contradicted the prior. None if the method does not test its prior."""

    @property
    def success(self) -> bool:
        return self.cause is None


def goals_in_force(episode: Episode, run: ConfiguredRun) -> list[tuple[slice, Array]]:
    """For each goal of a simulated episode: its rows, and the nearest true pose (rows, 3) that satisfies it."""
    assert episode.true_pose is not None and episode.goal is not None
    scene = run.scene
    legs = []
    first = 0
    for last, tracked_goal in (*episode.earlier_goals, (len(episode.t) - 1, episode.goal)):
        rows = slice(first, last + 1)
        goal = without_offset(tracked_goal, run.settings.twin.correction)
        legs.append((rows, nearest_goal(goal, episode.true_pose[rows], scene.equal_yaws, scene.centroid)))
        first = last
    return legs


def judge(
    episode: Episode, run: ConfiguredRun, seconds: float, is_scored: bool = True, probing: float = 0.0
) -> Outcome:
    """The outcome of a simulated trial. It is a success if every goal was met when that goal's time ran out.

    Args:
        episode: The trial, with its true poses.
        run: The run, whose task gives the tolerances and the goals.
        seconds: The time limit for each goal [s].
        is_scored: Whether the episode's beliefs are estimates, which can be compared with the truth.
        probing: The further time that the first goal has, for a method that probes first [s].
    """
    pose = episode.true_pose
    assert pose is not None and episode.stop is not None
    tolerances = run.settings.tolerances
    legs = goals_in_force(episode, run)
    limits = [probing + seconds] + [seconds] * len(run.protocol.trial.then)
    ran_out = episode.stop.reason == TIME_LIMIT
    cause = "time" if ran_out else episode.stop.reason
    distances, angles = np.transpose([pose_error(pose[rows][-1], goal[-1]) for rows, goal in legs])

    def ends_within(tolerance: Tolerance) -> bool:
        return ran_out and bool(is_tolerated(distances, angles, tolerance).all())

    def time_to_reach(rows: slice, goal: Array, limit: float) -> float:
        at_goal = within(pose[rows], goal, tolerances.success)
        return float(episode.t[rows][at_goal.argmax()] - episode.t[rows][0]) if at_goal.any() else limit

    def com_error(row: int) -> ComError | None:
        if episode.belief is None or not is_scored:
            return None
        mean, sigma = episode.belief[row]
        return ComError(mean - episode.true_com, sigma.copy())

    contact_rows = 1 + np.flatnonzero(~within(pose[:-1], pose[1:], CONTACT_MOTION))
    return Outcome(
        cause=None if ends_within(tolerances.success) else cause,
        tight=ends_within(tolerances.tight),
        fine=ends_within(tolerances.fine),
        time=sum(time_to_reach(*leg, limit) for leg, limit in zip(legs, limits, strict=False))
        if ran_out
        else sum(limits),
        position_error=float(distances[-1]),
        yaw_error=float(angles[-1]),
        com_at_contacts=com_error(contact_rows[CONTACTS - 1]) if len(contact_rows) >= CONTACTS else None,
        final_com=com_error(-1),
        prior_is_contradicted=None if episode.doubt is None else bool(episode.doubt[-1] > CONTRADICTION),
    )
