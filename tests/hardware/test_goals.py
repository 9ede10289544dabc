"""How a trial steps through its goals, checked on made-up poses."""

from pathlib import Path

import numpy as np
import pytest

from phys2real.core.stops import Stop
from phys2real.hardware.messages import RunTrial
from phys2real.hardware.progress import GoalProgress
from phys2real.hardware.records import DeploymentFolder
from phys2real.task.settings import Tolerances

FIRST = (0.5, 0.2, 0.0)
SECOND = (0.5, -0.2, 1.0)
LOOSE = Tolerances(success=(0.08, 0.6), tight=(0.06, 0.5))


def progress_towards(*goals, **more):
    return GoalProgress(RunTrial(DeploymentFolder(Path()), 1, goals, 10.0, 0.4, LOOSE, **more))


def ending(progress, pose_at):
    """The name of the stop that ends the trial and its time [s], for an object that is at `pose_at(time)`."""
    for now in np.arange(0.0, 60.0, 0.1):
        try:
            progress.update(pose_at(now), now)
        except Stop as stop:
            return stop.reason, pytest.approx(now)
    return None


@pytest.mark.parametrize(
    ("error", "expected", "time_to_arrive"),
    [(0.05, ("settled", 2.0), 0.0), (0.07, ("time_limit", 10.0), 0.0), (0.09, ("time_limit", 10.0), None)],
)
def test_a_trial_ends_after_two_seconds_within_its_own_tight_tolerance(error, expected, time_to_arrive):
    progress = progress_towards(FIRST)
    assert ending(progress, lambda now: (0.5 + error, 0.2, 0.4)) == expected
    assert progress.time_to_arrive == time_to_arrive


def test_each_goal_has_its_own_time_and_counts_where_the_object_was_left():
    progress = progress_towards(FIRST, SECOND)
    assert ending(progress, lambda now: SECOND) == ("settled", 12.1)
    assert (progress.goals_met(SECOND, LOOSE.success), progress.time_to_arrive) == (1, None)


def test_probing_has_its_own_time_in_which_no_goal_is_reached():
    assert ending(progress_towards(FIRST, probing_seconds=5.05), lambda now: SECOND) == ("time_limit", 15.0)
    assert ending(progress_towards(FIRST, probing_seconds=5.05), lambda now: FIRST) == ("settled", 7.1)
