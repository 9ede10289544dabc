"""Routes and guards, checked with shapely on the true polygons, which the planner's grid never sees."""

import math

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from phys2real import Belief, Controller, InputError, Method, Obstacle
from phys2real.geometry.poses import to_base_frame
from phys2real.methods.routing.navigator import require_route
from phys2real.methods.routing.search import ROUTE_GAP
from phys2real.objects.pusher import WRIST_REACH, Pusher
from phys2real.runs.run import Run
from phys2real.task.file import read_task
from phys2real.task.obstacles import read_obstacles
from phys2real.task.settings import TaskSettings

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
    return Run.open("any").with_object(BAR)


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


def test_a_task_file_gives_obstacles_as_tables_or_as_corners(tmp_path):
    corners = "[[0.4, 0.0], [0.4, 0.1], [0.5, 0.1], [0.4, 0.0]]"
    found = []
    for text in (f"[[obstacles]]\nPolygon = {corners}", f"obstacles = [{corners}]"):
        (tmp_path / "task.toml").write_text(text)
        found.append(read_task(tmp_path / "task.toml", TaskSettings()).obstacles)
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
    with pytest.raises(InputError, match="at 50 cm, obstacle 1 is taken to be 14 cm wider all round for the wrist"):
        Controller(run, PRIOR, "vlm").reset(GOAL, [Obstacle(polygon=box(0.47, -0.1, 0.53, -0.09), height=0.5)])
