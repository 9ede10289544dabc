"""How one simulated trial went, judged by the simulator's truth."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.core.belief import CONTRADICTION
from phys2real.core.episode import Episode
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Tolerance, is_tolerated, pose_error, within, without_offset
from phys2real.runs.run import Run
from phys2real.sim.world import DIVERGED, FELL, TOPPLED, TOUCHED
from phys2real.task.scene import nearest_goal

TIME_LIMIT = "time_limit"
"""Why an episode stopped, if no failure ended it early."""
CONTACTS = 10
"""Estimates are scored at the step of this contact, and at the end."""
CONTACT_MOTION = (0.001, math.radians(1))
"""A contact is a control step in which the object moved farther than this, or turned more."""
CAUSES = {
    "time": "the object was not at the goal when the time was up",
    TOUCHED: "the object or the pusher touched an obstacle",
    TOPPLED: "the object tilted past 45°",
    FELL: "the object left the table, or its centre of mass passed the edge",
    DIVERGED: "the simulation diverged or threw the object",
}
"""Why a trial failed, by the name of its cause."""


class ComError(NamedTuple):
    """An estimate of the centre of mass against the truth, along x and y [m]."""

    error: Array
    sigma: Array


@dataclass(frozen=True)
class Outcome:
    cause: str | None
    """Why it failed, as one of `CAUSES`; None for a success."""
    tight: bool
    fine: bool
    time: float
    """Until first within the success tolerance, summed over the goals [s]. A goal that is never met counts in full."""
    position_error: float
    """The distance to the goal at the end, or at the last step before the trial was cut short [m]."""
    yaw_error: float
    com_at_contacts: ComError | None
    """The estimate at contact number `CONTACTS`, if there were that many."""
    final_com: ComError | None
    prior_is_contradicted: bool | None

    @property
    def success(self) -> bool:
        return self.cause is None


def goals_in_force(episode: Episode, run: Run) -> list[tuple[slice, Array]]:
    """For each of a simulated episode's goals: its rows, and in each the true pose (rows, 3) that would satisfy it."""
    assert episode.true_pose is not None and episode.goal is not None
    scene = run.scene
    legs = []
    first = 0
    for last, tracked_goal in (*episode.earlier_goals, (len(episode.t) - 1, episode.goal)):
        rows = slice(first, last + 1)
        goal = without_offset(tracked_goal, run.settings.correction)
        legs.append((rows, nearest_goal(goal, episode.true_pose[rows], scene.equal_yaws, scene.centroid)))
        first = last
    return legs


def judge(episode: Episode, run: Run, seconds: float, is_scored: bool = True, probing: float = 0.0) -> Outcome:
    """The outcome of a trial with `seconds` for each goal, all of which must be met.

    Its beliefs count as estimates only if it `is_scored`. The first goal has `probing` seconds besides.
    """
    pose = episode.true_pose
    assert pose is not None and episode.stop is not None
    tolerances = run.settings.tolerances
    legs = goals_in_force(episode, run)
    limits = [probing + seconds] + [seconds] * len(run.settings.trial.then)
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
