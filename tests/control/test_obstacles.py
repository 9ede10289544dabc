"""Routes and guards, checked with shapely on the true polygons, which the planner's grid never sees."""

import math

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from phys2real import Belief, Controller, InputError, Method, Obstacle
from phys2real.control.batch import BatchController
from phys2real.control.routing.navigator import require_route
from phys2real.control.routing.planner import ROUTE_GAP, plan_routes
from phys2real.core.belief import Beliefs
from phys2real.geometry.poses import to_base_frame
from phys2real.objects.pusher import WRIST_REACH, Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.file import TaskFile, read_task
from phys2real.task.surroundings import read_obstacles

BAR = [(-0.03, -0.1), (0.03, -0.1), (0.03, 0.1), (-0.03, 0.1)]
PRIOR = Belief((0.0, 0.0), (0.02, 0.02))
START = (0.5, 0.25, math.pi / 2)
GOAL = (0.5, -0.25, math.pi / 2)


def box(*bounds):
    return shapely.box(*bounds).exterior.coords[:-1]


def wall(opening):
    return [box(0.2, -0.02, 0.53 - opening / 2, 0.02), box(0.53 + opening / 2, -0.02, 0.9, 0.02)]


@pytest.fixture(scope="module")
def run():
    return ConfiguredRun.open("any").with_object(BAR)


def test_a_route_turns_the_object_to_pass_a_gate_and_keeps_its_gap(run):
    route = require_route(run, read_obstacles(wall(0.12)), START, GOAL)
    outlines = shapely.polygons(to_base_frame(np.array(BAR), route[:, None]))
    assert shapely.distance(outlines, shapely.multipolygons(shapely.polygons(wall(0.12)))).min() > ROUTE_GAP - 0.003
    assert abs(math.sin(route[np.abs(route[:, 1]).argmin(), 2])) < 0.3
    assert route[-1, :2] == pytest.approx(GOAL[:2]) and math.dist(route[0, :2], START[:2]) < 0.015


@pytest.mark.parametrize("obstacles", [wall(0.07), [box(0.2, 0.0, 0.9, 0.0005)]], ids=["narrow gate", "a foil"])
def test_with_no_route_it_says_so_and_can_carry_on(run, obstacles):
    controller = Controller(run, PRIOR, "vlm")
    controller.reset(GOAL, obstacles)
    with pytest.raises(InputError, match="There is no route"):
        controller.step(START, (0.5, 0.35))
    controller.set_obstacles(wall(0.14))
    assert controller.step(START, (0.5, 0.35)) != (0.5, 0.35) and len(controller.route) > 20


def test_there_is_no_route_that_leaves_the_rod_no_room(run):
    """The object would slide out of the bay, but nothing fits behind it or beside it."""
    bay = [box(0.37, 0.3, 0.63, 0.34), box(0.33, 0.2, 0.38, 0.34), box(0.62, 0.2, 0.67, 0.34)]
    assert len(require_route(run.with_settings(pusher=Pusher(radius=0.003)), read_obstacles(bay), START, GOAL))
    with pytest.raises(InputError, match="leaves the pusher room"):
        require_route(run.with_settings(pusher=Pusher(radius=0.03)), read_obstacles(bay), START, GOAL)


@pytest.mark.parametrize(
    ("obstacles", "message"),
    [
        ([box(0.48, -0.27, 0.52, -0.23)], "Obstacle 1 is over the goal"),
        ([box(0.7, 0.0, 0.72, 0.02), box(0.495, 0.245, 0.505, 0.255)], "Obstacle 2 is over the object's start"),
        ([[(0.4, 0.0), (0.5, 0.1), (0.5, 0.0), (0.4, 0.1)]], "crosses itself"),
        ([box(400, 0, 450, 50)], "in metres"),
        (box(0.4, 0.0, 0.45, 0.05), "list of polygons"),
        ([box(0.7, 0.0, 0.72, 0.02)] * 33, "at most 32"),
    ],
)
def test_bad_obstacles_are_named(run, obstacles, message):
    controller = Controller(run, PRIOR, "vlm")
    with pytest.raises(InputError, match=message):
        controller.reset(GOAL, obstacles)
        controller.step(START, (0.5, 0.35))


def test_a_task_file_gives_obstacles_as_sections_or_as_corners(tmp_path):
    corners = "[[0.4, 0.0], [0.4, 0.1], [0.5, 0.1], [0.4, 0.0]]"
    found = []
    for text in (f"[[obstacles]]\nPolygon = {corners}", f"obstacles = [{corners}]"):
        (tmp_path / "task.toml").write_text(text)
        found.append(read_task(tmp_path / "task.toml", TaskFile()).surroundings.obstacles)
    assert found[0] == found[1] and shapely.Polygon(found[0][0].polygon).area == pytest.approx(0.005)


def test_a_tall_obstacle_is_kept_from_the_wrist_and_a_taller_one_from_the_forearm():
    corners = box(0.5, 0.0, 0.55, 0.05)
    low, tall, taller = (
        shapely.Polygon(Obstacle(polygon=corners, height=h).keep_out(Pusher())) for h in (0.1, 0.13, 0.3)
    )
    assert low.equals(shapely.Polygon(corners))
    assert tall.contains(low.buffer(WRIST_REACH - 1e-6)) and not tall.contains(shapely.Point(0.78, 0.02))
    assert taller.contains(tall.buffer(-1e-6)) and taller.contains(shapely.Point(0.85, 0.02))


class Puppet:
    """A policy that makes whatever move it is handed."""

    move = (0.0, 0.0)

    def __init__(self, run):
        pass

    def reset(self, scene, goal):
        pass

    def act(self, frame, beliefs):
        return frame.pusher + Puppet.move


puppet = Method(policy=Puppet)
PUPPET = f"{__name__}:puppet"
MAZE = [
    [(0.4, 0.0), (0.6, 0.0), (0.6, 0.1), (0.58, 0.1), (0.58, 0.02), (0.4, 0.02)],
    [(0.45, 0.05), (0.56, 0.045), (0.45, 0.052)],
    box(0.29, -0.05, 0.375, -0.049),
]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(-1, 1) | st.floats(-0.05, 0.05), st.floats(-0.2, 0.2), st.integers(1, 6)), max_size=12)
)
def test_no_sequence_of_policy_outputs_takes_the_target_into_an_obstacle(run, moves):
    controller = Controller(run, PRIOR, PUPPET)
    controller.reset((0.45, -0.4, 0.0), MAZE)
    solid = shapely.union_all(list(map(shapely.Polygon, MAZE)))
    rod = (0.42, 0.06)
    for *Puppet.move, repeats in moves:
        for _ in range(repeats):
            target = controller.step((0.45, -0.3, 0.0), rod)
            assert shapely.LineString([rod, target]).distance(solid) > run.settings.pusher.radius
            assert math.dist(rod, target) <= run.settings.max_step and run.workspace.contains(*target, 1e-3)
            rod = target


def test_a_push_that_would_drive_the_object_into_an_obstacle_is_held_back(run):
    Puppet.move = (0.0, -0.04)
    moves = []
    for top in (0.1, 0.2):
        controller = Controller(run, PRIOR, PUPPET)
        controller.reset((0.5, 0.4, math.pi / 2), [box(0.4, top - 0.03, 0.6, top)])
        moves.append(0.29 - controller.step(START, (0.5, 0.29))[1])
    assert moves[0] > 0.039 and moves[1] < 0.02  # the gap is 12 cm, and then 2


def test_a_rod_beyond_a_wall_finds_its_own_way_to_the_object(run):
    Puppet.move = (0.0, 0.04)
    controller = Controller(run, PRIOR, PUPPET)
    controller.reset((0.5, 0.4, math.pi / 2), [box(0.2, 0.08, 0.68, 0.1)])
    rod = (0.45, 0.0)
    for _ in range(13):
        rod = controller.step(START, rod)
    assert rod[1] > 0.11


def test_a_goal_that_only_an_obstacles_height_blocks_says_so(run):
    with pytest.raises(InputError, match=r"at 50 cm, obstacle 1 is taken to be 14 cm wider all round for .* wrist"):
        Controller(run, PRIOR, "vlm").reset(GOAL, [Obstacle(polygon=box(0.47, -0.1, 0.53, -0.09), height=0.5)])


class Rammer(Puppet):
    """A policy that pushes the object towards -y for ever, and that nothing takes the rod from."""

    finds_routes = True

    def act(self, frame, beliefs):
        return frame.object_pose[:, :2] + (0.0, -0.02)


rammer = Method(policy=Rammer)


def least_gap(outline, poses, obstacles):
    placed = shapely.polygons(to_base_frame(np.array(outline), poses[:, None]))
    return shapely.distance(placed, shapely.union_all(list(map(shapely.Polygon, obstacles)))).min()


@pytest.mark.parametrize("seed", range(4))
def test_the_trackers_noise_does_not_carry_a_stubborn_policy_into_an_obstacle(run, drive, seed):
    obstacles = [box(0.3, 0.12, 0.7, 0.15)]
    controller = Controller(run, PRIOR, f"{__name__}:rammer")
    controller.reset((0.5, 0.4, math.pi / 2), obstacles)
    poses, error = drive(controller, START, (0.5, 0.3), 150, noise=0.002, seed=seed)
    assert error is None and 0.003 < least_gap(BAR, poses, obstacles) < 0.025


class HelpedPuppet(Puppet):
    accepts_rescue = True


helped_puppet = Method(policy=HelpedPuppet)


def test_a_policy_that_stalls_is_helped_along_its_route_only_if_it_accepts_that(run, drive):
    Puppet.move = (0.0, 0.0)
    gains = []
    for method in (PUPPET, f"{__name__}:helped_puppet"):
        controller = Controller(run, PRIOR, method)
        controller.reset(GOAL, wall(0.3))
        gains.append(START[1] - drive(controller, START, (0.5, 0.33), 45)[0][-1, 1])
    assert gains[0] == 0 and gains[1] > 0.04


def test_the_rod_keeps_clear_on_the_way_from_its_last_target_too(run):
    """An arm trails its target, and goes on towards it for a moment. From there, this move would cut the corner."""
    corner = shapely.box(0.5, -0.1, 0.6, 0.0)
    controller = Controller(run, PRIOR, PUPPET)
    controller.reset((0.45, -0.4, 0.0), [corner.exterior.coords])
    Puppet.move = (0.0, -0.04)
    last_target = controller.step((0.45, -0.3, 0.0), (0.483, 0.042))
    Puppet.move = (0.04, 0.0)
    target = controller.step((0.45, -0.3, 0.0), (0.483, 0.017))
    assert shapely.LineString([last_target, target]).distance(corner) > run.settings.pusher.radius + 0.0039


WIDE = [(-0.06, -0.1), (0.06, -0.1), (0.06, 0.1), (-0.06, 0.1)]


@pytest.mark.parametrize(
    "better", [{"outline": WIDE}, {"outline": BAR, "footprint": WIDE}], ids=["outline", "footprint"]
)
def test_goals_routes_and_the_guard_use_a_better_outline(run, drive, better):
    controller = Controller(run, PRIOR, "vlm")
    controller.reset(GOAL, wall(0.12))
    controller.step(START, (0.5, 0.35))
    controller.set_outline(**better)
    with pytest.raises(InputError, match="There is no route"):
        controller.step(START, (0.5, 0.35))
    with pytest.raises(InputError, match="Obstacle 1 is over the goal"):
        controller.reset(GOAL, [box(0.45, -0.2, 0.55, -0.19)])

    obstacles = [box(0.3, 0.1, 0.7, 0.13)]
    controller = Controller(run, PRIOR, f"{__name__}:rammer")
    controller.reset((0.5, 0.4, math.pi / 2), obstacles)
    controller.set_outline(**better)
    poses, _ = drive(controller, START, (0.5, 0.33), 20)
    assert 0.003 < least_gap(WIDE, poses, obstacles) < 0.02


@pytest.mark.parametrize("method", ["mpc", "probe"])
def test_methods_that_plan_for_themselves_go_around_a_better_outline(run, method):
    controller = Controller(run, PRIOR, method)
    controller.reset(GOAL)
    controller.set_outline(WIDE)
    rod = (0.5, 0.16)  # on the goal's side, so that it first has to go around
    target = controller.step(START, rod)
    outline = shapely.Polygon(to_base_frame(np.array(WIDE), np.array(START)))
    assert outline.distance(shapely.LineString([rod, target])) > run.settings.pusher.radius


def test_an_object_that_is_moved_behind_a_wall_is_pushed_no_farther(run):
    sealed = read_obstacles([box(0.2, -0.02, 0.9, 0.02)])
    near_goal = (0.5, -0.15, math.pi / 2)
    controller = Controller(run, PRIOR, "vlm")
    controller.reset(GOAL, sealed)
    controller.step(near_goal, (0.62, -0.15))
    with pytest.raises(InputError, match="There is no route"):
        controller.step(START, (0.5, 0.3))
    assert controller.step(near_goal, (0.62, -0.15)) != (0.62, -0.15)

    batch = BatchController(run, "vlm")
    batch.reset(np.array([GOAL, GOAL]), Beliefs.of(PRIOR, PRIOR), [sealed, sealed])
    batch.step(np.array([near_goal, near_goal]), np.array([(0.62, -0.15)] * 2))
    rods = np.array([(0.5, 0.3), (0.62, -0.15)])
    held, moving = np.abs(batch.step(np.array([START, near_goal]), rods) - rods).max(axis=1)
    assert held == 0 and moving > 0.005


@pytest.mark.parametrize("method", ["filter", "dr", "mpc"])
@pytest.mark.parametrize("obstacles", [[], [box(0.3, 0.1, 0.35, 0.15)]], ids=["free", "among obstacles"])
def test_at_the_goal_a_rod_that_was_moved_is_not_driven_back_through_the_object(run, method, obstacles):
    controller = Controller(run, PRIOR, method)
    controller.reset(GOAL, obstacles)
    for rod in ((0.5, -0.2), (0.5, -0.2), (0.5, -0.3), (0.5, -0.3)):
        assert controller.step(GOAL, rod) == pytest.approx(rod, abs=1e-4)


@pytest.mark.parametrize("moved_to", [(0.37, 0.25), (0.63, 0.25)])
def test_a_probing_push_is_given_up_when_its_rod_is_moved(run, moved_to):
    controller = Controller(run, PRIOR, "probe")
    controller.reset(GOAL)
    outline = shapely.Polygon(to_base_frame(np.array(BAR), np.array(START)))
    rod = (0.5, 0.32)
    while outline.distance(shapely.Point(target := controller.step(START, rod))) > 0.005:
        rod = target
    way = shapely.LineString([moved_to, controller.step(START, moved_to)])
    assert outline.distance(way) > run.settings.pusher.radius


@pytest.mark.parametrize(
    "obstacle",
    [box(0.46, 0.19, 0.54, 0.21), box(0.61, 0.2, 0.66, 0.3), box(0.47, 0.335, 0.53, 0.38)],
    ids=["1 cm ahead of the object", "1 cm beside it", "1 cm from the rod"],
)
def test_an_obstacle_that_is_put_down_close_by_is_gone_around(run, drive, obstacle):
    controller = Controller(run, PRIOR, "vlm")
    controller.reset(GOAL)
    controller.step(START, (0.5, 0.315))
    controller.set_obstacles([obstacle])
    poses, error = drive(controller, START, (0.5, 0.315), 150, noise=0.0005)
    assert error is None and least_gap(BAR, poses, [obstacle]) > 0.003
    assert math.dist(poses[-1, :2], GOAL[:2]) < 0.03


def test_tall_things_beyond_the_arms_reach_cost_no_planning_and_block_no_goal(run, drive):
    stand = Obstacle(polygon=box(1.2, -0.2, 1.5, 0.2), height=1.8)
    paths = []
    searches = plan_routes.cache_info()
    for obstacles in ([], [stand]):
        controller = Controller(run, PRIOR, "vlm")
        controller.reset(GOAL)
        controller.set_obstacles(obstacles)
        paths.append(drive(controller, START, (0.5, 0.35), 10)[0])
    assert np.array_equal(*paths) and plan_routes.cache_info() == searches

    # The wrist never comes near this one, so the object may use the room around it.
    controller = Controller(run.with_object(np.array(BAR) * 1.7), PRIOR, "vlm")
    controller.reset((0.66, 0.0, math.pi / 2), [stand, Obstacle(polygon=box(0.96, -0.05, 1.0, 0.05), height=1.2)])
    with pytest.raises(InputError, match=r"Obstacle 2 is over the goal.*stands at \(0.50, -0.25\)"):
        controller.reset(GOAL, [stand, box(0.48, -0.27, 0.52, -0.23)])
