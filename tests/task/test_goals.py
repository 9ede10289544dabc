import math

import numpy as np
import pytest

from phys2real.core.errors import InputError
from phys2real.objects.model import object_of_outline
from phys2real.task.goals import Region, is_goal_met, read_goal

BAR = object_of_outline([(-0.05, -0.01), (0.05, -0.01), (0.05, 0.01), (-0.05, 0.01)])
STRIP = [(0.4, -0.02), (0.6, -0.02), (0.6, 0.02), (0.4, 0.02)]


def test_a_goal_is_a_pose_a_position_or_a_region_by_its_shape():
    assert read_goal(np.array([0.5, 0, 1])) == (0.5, 0.0, 1.0)
    assert read_goal([0.5, 0]) == (0.5, 0.0)
    assert read_goal(np.array(STRIP)) == read_goal(STRIP) == Region(STRIP)


@pytest.mark.parametrize("goal", [None, "0.5 0", [], [0.5], [0.5, math.nan], STRIP[:2], np.multiply(STRIP, 1000)])
def test_an_unusable_goal_is_refused(goal):
    with pytest.raises(InputError):
        read_goal(goal)


@pytest.mark.parametrize(
    ("pose", "goal", "goal_yaw", "is_met"),
    [
        ((0.5, 0, 0), Region(STRIP), "exact", True),
        ((0.5, 0, 0.5), Region(STRIP), "exact", False),
        ((0.5, 0, 2), (0.51, 0), "exact", True),
        ((0.5, 0, 2), (0.53, 0), "exact", False),
        ((0.5, 0, math.pi), (0.5, 0, 0), "exact", False),
        ((0.5, 0, math.pi), (0.5, 0, 0), "symmetric", True),
    ],
)
def test_a_goal_is_met(pose, goal, goal_yaw, is_met):
    assert is_goal_met(BAR, pose, goal, (0.02, 0.1), goal_yaw) == is_met
