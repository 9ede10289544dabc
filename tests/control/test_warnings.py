"""`Controller` says so when it is used in a way that cannot be meant."""

import numpy as np
import pytest

from phys2real import Belief, Controller

PRIOR = Belief((0.0, 0.04), (0.005, 0.014))


@pytest.mark.parametrize(("yaw", "is_warned_of"), [(90, True), (-4.7, False)])
def test_a_goal_in_degrees(caplog, yaw, is_warned_of):
    Controller.load("tblock", PRIOR, "vlm").reset((0.5, 0.0, yaw))
    assert ("radians" in caplog.text) == is_warned_of


def test_a_sigma_in_millimetres(caplog):
    Controller.load("tblock", Belief((0.0, 0.04), (5, 14)), "vlm")
    assert "sigma" in caplog.text and "metres" in caplog.text


@pytest.mark.parametrize(("share", "warnings"), [(0.05, 1), (0.85, 0)])
def test_calls_that_come_before_the_rod_could_move_but_not_a_fast_simulator(caplog, share, warnings):
    controller = Controller.load("tblock", PRIOR, "vlm")
    controller.reset((0.5, -0.2, 0.0))
    rod = np.array([0.6, -0.3])
    for _ in range(40):
        rod += share * (np.array(controller.step((0.5, 0.2, 0.0), rod)) - rod)
    assert caplog.text.count("far more often") == warnings
