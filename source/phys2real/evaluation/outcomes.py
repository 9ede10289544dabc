"""How one simulated trial went, judged by the simulator's truth."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.estimation.belief import CONTRADICTION
from phys2real.evaluation.trials import TIME_LIMIT
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import pose_error, within
from phys2real.task.settings import TaskSettings

CONTACTS = 10
"""Estimates are scored at the step of this contact, and at the end."""
CONTACT_MOTION = (0.001, math.radians(1))
"""A contact is a control step in which the object moved farther than this, or turned more."""
CAUSES = {
    "time": "it was not at the goal when the time was up",
    "toppled": "it tilted past 45°",
    "fell": "it left the table",
    "solver": "the simulation diverged or threw it",
}
"""What became of the object in a trial that failed."""


class ComError(NamedTuple):
    """An estimate of the centre of mass against the truth, along x and y [m]."""

    error: Array
    sigma: Array


@dataclass(frozen=True)
class Outcome:
    cause: str | None
    """Why it failed, as one of `CAUSES`; None for a success."""
    tight: bool
    time: float
    """The time until first within the success tolerance [s]. A trial that never is, or is cut short, counts in full."""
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


def judge(episode: Episode, settings: TaskSettings, seconds: float, is_scored: bool = True) -> Outcome:
    """The outcome of a trial whose time limit is `seconds`. Its beliefs count as estimates only if it `is_scored`."""
    pose = episode.true_pose
    assert pose is not None and episode.stop is not None
    goal = without_offset(episode.goal, settings.correction)
    at_goal = within(pose, goal, settings.tolerances.success)
    ran_out = episode.stop.reason == TIME_LIMIT
    cause = "time" if ran_out else episode.stop.reason
    distance, angle = pose_error(pose[-1], goal)

    def com_error(row: int) -> ComError | None:
        if episode.belief is None or not is_scored:
            return None
        mean, sigma = episode.belief[row]
        return ComError(mean - episode.true_com, sigma.copy())

    contact_rows = 1 + np.flatnonzero(~within(pose[:-1], pose[1:], CONTACT_MOTION))
    return Outcome(
        cause=None if ran_out and at_goal[-1] else cause,
        tight=ran_out and bool(within(pose[-1], goal, settings.tolerances.tight)),
        time=float(episode.t[at_goal.argmax()]) if ran_out and at_goal.any() else seconds,
        position_error=float(distance),
        yaw_error=float(angle),
        com_at_contacts=com_error(contact_rows[CONTACTS - 1]) if len(contact_rows) >= CONTACTS else None,
        final_com=com_error(-1),
        prior_is_contradicted=None if episode.doubt is None else bool(episode.doubt[-1] > CONTRADICTION),
    )
