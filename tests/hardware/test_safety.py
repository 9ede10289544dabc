"""The limits on the command, and the approach, whatever the policy asks for."""

import math

import numpy as np
import pytest
import shapely
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from phys2real.core.stops import Stop
from phys2real.geometry.poses import to_base_frame
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import LANDING_GAP, plan_approach
from phys2real.hardware.safety import REACTION_SECONDS, KeepOutZone, SetPoint, stoppable_speed
from phys2real.objects.fr3 import JOINTS, link_poses, pushing_posture
from phys2real.perception.observations import TablePlane
from phys2real.task.surroundings import Obstacle

shares = st.floats(0, 1)
anything = st.floats() | st.floats(-1, 1)
offsets = st.tuples(st.floats(-0.05, 0.05), st.floats(-0.05, 0.05))


def in_workspace(workspace, out, left):
    reach = workspace.inner + out * (workspace.outer - workspace.inner)
    bearing = (2 * left - 1) * workspace.half_angle
    return reach * np.array([math.cos(bearing), math.sin(bearing)])


@given(
    shares,
    shares,
    st.lists(st.tuples(st.tuples(anything, anything) | offsets, st.booleans(), st.integers(0, 90)), max_size=25),
    st.sampled_from([0.0, 0.001, 0.005, 0.01]),
)
@example(out=0.0, left=0.25, outputs=[((-0.03125, -0.03125), True, 0)], seconds=0.0)  # along the inner circle
def test_no_sequence_of_targets_takes_the_command_outside_the_limits(cell, out, left, outputs, seconds):
    workspace = cell.workspace
    limits = cell.limits
    set_point = SetPoint(in_workspace(workspace, out, left), workspace, limits)
    rod = set_point.position
    for target, is_relative, ticks in outputs:
        try:
            set_point.aim(np.add(target, rod * is_relative), rod, seconds=0.4)
        except Stop:
            assert not np.all(np.abs(target) < 1e300)
            continue
        assert workspace.contains(*set_point.target, 1e-9)
        assert math.dist(set_point.target, rod) <= limits.step + 1e-9
        for _ in range(ticks):
            position = set_point.position
            velocity = set_point.velocity
            set_point.advance(seconds)
            assert workspace.contains(*set_point.position, 1e-9)
            assert math.dist(set_point.position, position) <= limits.speed * seconds + 1e-9
            if workspace.contains(*set_point.position, -0.002):
                assert math.dist(set_point.velocity, velocity) <= limits.acceleration * seconds + 1e-9
            following = rod + 0.1 * (set_point.position - rod)
            if workspace.contains(*following):
                rod = following


@given(offsets)
def test_the_set_point_goes_straight_to_a_fair_target_in_about_a_period(cell, offset):
    start = np.array([0.5, 0.0])
    target = start + 0.55 * np.array(offset)
    set_point = SetPoint(start, cell.workspace, cell.limits)
    line = shapely.LineString([start, target + 1e-12])
    set_point.aim(target, start, 0.4)
    for _ in range(95):
        set_point.advance(0.005)
        assert line.distance(shapely.Point(set_point.position)) < 5e-4
    assert set_point.position == pytest.approx(target, abs=3e-4)


def test_a_set_point_that_brakes_comes_to_rest_within_its_stopping_distance(cell):
    set_point = SetPoint((0.5, 0.0), cell.workspace, cell.limits)
    set_point.aim((0.5, 0.04), set_point.position, seconds=0.4)
    for tick in range(60):
        if tick == 30:
            braked_at = set_point.position
            set_point.brake()
        set_point.advance(0.005)
    stopping_distance = cell.limits.speed**2 / (2 * cell.limits.acceleration)
    assert math.dist(set_point.position, braked_at) == pytest.approx(stopping_distance, abs=3e-4)
    assert set_point.velocity == pytest.approx((0, 0), abs=1e-9)


@given(st.tuples(shares, shares, shares, shares), st.floats(-4, 4), st.floats(0.003, 0.5), offsets)
def test_the_approach_keeps_clear_of_the_object_and_inside_the_limits(cell, obj, where, yaw, height, lean):
    pose = (*in_workspace(cell.workspace.shrunk(0.05), *where[:2]), yaw)
    start = np.append(in_workspace(cell.workspace, *where[2:]), height)
    legs = plan_approach(
        cell, TablePlane(0.0), obj, pose, start, Rotation.from_rotvec(5 * np.append(lean, 0.1)) * UPRIGHT
    )
    paths = [np.array([leg.at(time)[0] for time in np.linspace(0, leg.seconds, 40)]) for leg in legs]
    outline = shapely.Polygon(to_base_frame(obj.outline, pose))

    assert paths[0][:, :2] == pytest.approx(np.tile(start[:2], (40, 1)))
    assert paths[1][:, 2].min() >= obj.height + 0.039
    assert outline.distance(shapely.points(paths[2][:, :2])).min() >= cell.pusher.radius + LANDING_GAP - 1e-3
    assert paths[2][-1, 2] == pytest.approx(0.003)
    assert (legs[1].at(legs[1].seconds)[1] * UPRIGHT.inv()).magnitude() < 1e-9
    for leg, path, before in zip(legs, paths, [[start], *paths], strict=False):
        assert path[0] == pytest.approx(before[-1])
        assert all(cell.workspace.contains(x, y, 1e-9) for x, y, _ in path)
        assert np.linalg.norm(np.diff(path, axis=0), axis=1).max() <= cell.limits.speed * leg.seconds / 39 + 1e-9


@pytest.mark.parametrize("height", [0.003, 0.04, 0.08])
def test_the_default_workspace_keeps_the_joints_off_their_limits_on_an_fr3_and_a_panda(cell, height):
    panda = np.array([[-2.89, -1.76, -2.89, -3.07, -2.89, -0.01, -2.89], [2.89, 1.76, 2.89, -0.07, 2.89, 3.75, 2.89]])
    lower, upper = np.array([(joint.lower, joint.upper) for joint in JOINTS]).T
    for out in np.linspace(0, 1, 9):
        xy = in_workspace(cell.workspace, out, 1.0)
        angles = pushing_posture(xy, height + cell.pusher.length)
        assert (link_poses(angles)[-1] @ (0, 0, 0.107 + cell.pusher.length, 1))[:3] == pytest.approx((*xy, height))
        assert np.all(np.maximum(lower, panda[0]) + 0.09 < angles)
        assert np.all(angles < np.minimum(upper, panda[1]) - 0.09)


def test_no_target_takes_the_command_out_of_a_polygon_that_is_not_convex(cell):
    corners = [(0.2, -0.3), (0.7, -0.3), (0.7, -0.01), (0.5, -0.01), (0.5, 0.01), (0.9, 0.01), (0.9, 0.3), (0.2, 0.3)]
    allowed = shapely.Polygon(corners).buffer(1e-9)
    set_point = SetPoint((0.6, -0.05), type(cell.workspace)(polygon=corners), cell.limits)
    rng = np.random.default_rng(0)
    path = [set_point.position]
    for heading in np.repeat(rng.uniform(0, math.tau, 40), 5):
        set_point.aim(path[-1] + 0.05 * np.array([math.cos(heading), math.sin(heading)]), path[-1], seconds=0.4)
        for _ in range(20):
            set_point.advance(0.02)
            path.append(set_point.position)
    assert shapely.contains_xy(allowed, path).all() and all(cell.workspace.contains(*point, 1e-9) for point in path)
    assert np.hypot(*np.diff(path, axis=0).T).max() <= 0.02 * cell.limits.speed + 1e-9
    assert (shapely.distance(allowed.exterior, shapely.points(path)) < 1e-6).mean() > 0.05


def test_a_fast_command_accelerates_smoothly_and_meets_a_keep_out_zone_slowly(cell):
    limits = cell.limits.model_copy(update={"speed": 0.25})
    wall = Obstacle(polygon=[(0.4, 0.2), (0.6, 0.2), (0.6, 0.3), (0.4, 0.3)], height=0.04)
    set_point = SetPoint((0.5, -0.2), cell.workspace, limits, KeepOutZone([wall], cell.pusher))
    speeds = []
    for tick in range(500):
        if tick % 20 == 0:
            set_point.aim((0.5, set_point.position[1] + 0.04), set_point.position, 0.1)
        set_point.advance(0.005)
        speeds.append(set_point.velocity[1])
    moving = np.array(speeds[: np.flatnonzero(np.array(speeds) > 1e-6)[-1] - 1])
    accelerations = np.diff(moving, prepend=0.0) / 0.005
    assert 0.24 < moving.max() <= 0.25 and moving[-1] < 0.105
    assert np.abs(accelerations).max() <= limits.acceleration + 1e-9
    assert np.abs(np.diff(accelerations, prepend=0.0)).max() < 0.6 * limits.acceleration


@given(st.floats(0, 0.1))
def test_the_speed_that_some_room_allows_stops_within_that_room(cell, room):
    def stopping_distance(speed):
        return REACTION_SECONDS * speed + speed**2 / (2 * cell.limits.acceleration)

    assert stopping_distance(stoppable_speed(room, cell.limits)) - stopping_distance(0.1) == pytest.approx(
        room, abs=1e-9
    )


def test_the_approach_is_no_faster_in_a_fast_cell(cell, tblock):
    fast = cell.model_copy(update={"limits": cell.limits.model_copy(update={"speed": 0.25})})
    start = TablePlane(0.0), tblock, (0.5, 0.2, 0.0), np.array([0.4, -0.2, 0.2]), UPRIGHT
    assert [leg.seconds for leg in plan_approach(fast, *start)] == [leg.seconds for leg in plan_approach(cell, *start)]
