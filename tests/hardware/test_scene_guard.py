"""The arm's own guard against the edge, obstacles and new things, whatever the policy says."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from phys2real import Belief, Obstacle
from phys2real.core.stops import Stop
from phys2real.hardware.guards import LONGEST_WAIT, SceneGuard
from phys2real.perception.observations import Disturbance

TABLE = [(0.0, -0.3), (0.9, -0.3), (0.9, 0.5), (0.0, 0.5)]
WALL = Obstacle(polygon=[(0.3, 0.12), (0.7, 0.12), (0.7, 0.14), (0.3, 0.14)], height=0.05)
ROD = np.array([0.4, 0.4])


def hardware_of(cell, obj):
    return SimpleNamespace(cell=cell, obj=obj, solid=obj, disturbance=None, update_cell=lambda: None)


def test_the_arm_stops_when_the_estimated_com_reaches_the_edge_however_the_object_overhangs(cell, tblock):
    guard = SceneGuard(hardware_of(cell.with_table(TABLE), tblock))
    belief = Belief((0.0, 0.06), (0.01, 0.01))
    guard.check_push((0.5, -0.33, 0.0), belief, ROD)
    with pytest.raises(Stop, match="edge"):
        guard.check_push((0.5, -0.238, math.pi), belief, ROD)


def test_a_touch_is_judged_by_the_whole_footprint_as_it_is_known_now(cell, tblock):
    hardware = hardware_of(cell.with_obstacles([WALL]), tblock)
    guard = SceneGuard(hardware)
    guard.check_push((0.5, 0.0, 0.0), None, ROD)
    hardware.solid = tblock.model_copy(update={"footprint": ((-0.1, -0.1), (0.1, -0.1), (0.1, 0.13), (-0.1, 0.13))})
    with pytest.raises(Stop, match="touched"):
        guard.check_push((0.5, 0.0, 0.0), None, ROD)


def test_a_new_obstacle_is_fenced_at_once_and_stops_an_arm_that_is_already_too_near(cell, tblock):
    hardware = hardware_of(cell, tblock)
    guard = SceneGuard(hardware)
    hardware.cell = cell.with_obstacles([WALL.model_copy(update={"height": 0.14})])
    guard.update(0.005)
    assert guard.fence.forbids(np.array([0.5, 0.25]))
    with pytest.raises(Stop, match="no_route"):
        guard.check_push((0.5, -0.1, 0.0), None, np.array([0.5, 0.25]))


def test_the_arm_waits_for_a_disturbance_but_not_for_ever(cell, tblock):
    hardware = hardware_of(cell, tblock)
    guard = SceneGuard(hardware)
    for disturbance in (Disturbance((0.7, 0.3), is_near=False), None, Disturbance((0.7, 0.3), is_near=False)):
        hardware.disturbance = disturbance
        guard.update(0.9 * LONGEST_WAIT)
        assert guard.must_wait == (disturbance is not None)
    with pytest.raises(Stop, match="kept moving"):
        guard.update(0.2 * LONGEST_WAIT)
