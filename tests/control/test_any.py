"""The shipped run `any` through `Controller`, in a simulation that this file makes with the kernel alone."""

import logging
import math

import numpy as np
import pytest
import shapely
import torch

from phys2real import Belief, Controller, InputError
from phys2real.control.mpc import PerimeterPath
from phys2real.control.policies import Dither, GoalHold
from phys2real.control.registry import BUILT_IN_METHODS
from phys2real.geometry.poses import polar, pose_error, to_base_frame, within
from phys2real.learning.checkpoint import read_actor
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.objects.model import load_object
from phys2real.objects.shapes import generate_shapes
from phys2real.runs.run import SHIPPED_RUNS, ConfiguredRun
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.sim.kernel import push_arrays
from phys2real.task.action import action_to_target
from phys2real.task.settings import Tolerances

TIGHT, FINE = Tolerances().tight, Tolerances().fine
ELL = [(0.0, 0.0), (0.14, 0.0), (0.14, 0.04), (0.04, 0.04), (0.04, 0.1), (0.0, 0.1)]  # its origin is at a corner
BAR = [(-0.02, -0.08), (0.02, -0.08), (0.02, 0.08), (-0.02, 0.08)]
DISC = polar(0.05, math.tau * np.arange(40) / 40).tolist()
BEHIND_THE_BASE = [(-0.9, -0.3), (-0.2, -0.3), (-0.2, 0.1), (-0.4, 0.3), (-0.9, 0.3)]


class ExactLoop:
    """An exact tracker, and a rod that goes straight to each target."""

    def __init__(self, controller, pose, rod, com):
        self.controller, self.pose, self.com = controller, np.array(pose), com
        self.rods = [tuple(rod)]

    def run(self, steps=90):
        run = self.controller.run
        for _ in range(steps):
            self.rods.append(self.controller.step(self.pose, self.rods[-1]))
            row = self.com, run.obj.gyration_radius, ELLIPSOID, 0.4, 0.0
            scene = np.array(run.obj.outline), np.array([run.settings.pusher.radius])
            mechanics = Mechanics(*(np.array([value]) for value in row))
            self.pose = push_arrays(*scene, np.array([self.rods[-2:]]), self.pose[None], mechanics)[0, 0].astype(float)
        return self.pose


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_every_method_pushes_a_bare_outline_within_a_polygon_anywhere(method):
    com = (0.06, 0.03)
    prior = Belief(com, (0.01, 0.01)) if method == "privileged" else None
    controller = Controller.load("any", prior, method, object=ELL, pusher_radius=0.005, workspace=BEHIND_THE_BASE)
    controller.reset(goal := (-0.7, -0.1, 0.5))
    loop = ExactLoop(controller, (-0.45, 0.05, 2.8), (-0.3, -0.2), com)
    assert within(loop.run(), goal, TIGHT)
    assert shapely.Polygon(BEHIND_THE_BASE).contains(shapely.LineString(loop.rods))


def test_a_refused_goal_says_where_an_outline_with_its_origin_at_a_corner_would_lie():
    controller = Controller.load("any", method="dr", object=[(0, 0), (0.14, 0), (0.14, 0.04), (0, 0.04)])
    with pytest.raises(InputError, match=r"centroid at \(0.690, 0.020\)"):
        controller.reset((0.62, 0.0, 0.0))


def test_it_holds_still_at_the_goal_and_keeps_its_belief_for_the_next():
    controller = Controller.load("any", object=BAR)
    controller.reset(goal := (0.5, -0.2, 0.0))
    loop = ExactLoop(controller, (0.5, 0.2, 2.0), (0.45, 0.35), com=(0.0, 0.035))
    assert within(loop.run(), goal, FINE) and len(set(loop.rods[-10:])) == 1
    learned = controller.belief
    assert learned.sigma[1] < controller.prior.sigma[1] / 2 and learned.mean[1] == pytest.approx(0.035, abs=0.015)

    with pytest.raises(InputError, match="unreachable"):
        controller.set_goal((0.9, 0.0, 0.0))
    controller.set_goal(goal := (0.55, 0.1, -1.5))
    loop.run(1)
    assert controller.belief.sigma == pytest.approx(learned.sigma, rel=0.05)
    assert within(loop.run(), goal, TIGHT)
    controller.reset(goal)
    assert controller.belief == controller.prior


@pytest.mark.parametrize(
    ("outline", "goal", "goal_yaw", "yaw"),
    [
        (BAR, (0.55, 0.0, 0.0), None, 0.0),
        (BAR, (0.55, 0.0, 0.0), "symmetric", math.pi),
        (BAR, (0.55, 0.0), None, None),
        (DISC, (0.55, 0.0, 0.0), None, None),
    ],
)
def test_which_yaws_satisfy_a_goal(outline, goal, goal_yaw, yaw):
    controller = Controller.load("any", method="dr", object=outline, goal_yaw=goal_yaw)
    controller.reset(goal)
    pose = ExactLoop(controller, (0.5, 0.05, 2.8), (0.45, 0.25), com=(0.0, 0.0)).run()
    distance, angle = pose_error(pose, (0.55, 0.0, yaw or 0.0))
    assert distance < 0.01
    assert angle > 1.0 if yaw is None else angle < 0.09


@pytest.mark.parametrize("learner", ["teacher", "dr"])
def test_the_graphs_give_the_targets_of_the_trained_networks(learner):
    run = ConfiguredRun.open("any").with_object("hammer").with_settings(holds_still=False)
    env = PlanarEnv(PushTask(load_object("hammer"), run.settings, 1, "cpu", seed=1), episode_steps=9)
    actor = read_actor(run.trained, learner)
    for _ in range(10):
        groups, _ = env.reset()
        state = env.state
        features = groups["policy"] if learner == "dr" else torch.cat([groups["policy"], groups["com"]], dim=1)
        expected = action_to_target(actor(features), env.task.scene, state)[0].tolist()
        controller = Controller(run, Belief(state.com[0], (0.01, 0.01)), "dr" if learner == "dr" else "privileged")
        controller.reset(state.goal[0])
        assert controller.step(state.frame.object_pose[0], state.rod[0]) == pytest.approx(expected, abs=5e-5)


def test_a_hold_bears_noise_but_not_a_knock_or_a_lucky_pose():
    rng = np.random.default_rng(0)
    num_envs, noise = 500, (0.001, 0.001, 0.01)
    goal, rod, moving = np.zeros((num_envs, 3)), np.ones((num_envs, 2)), np.zeros((num_envs, 2))

    def share_held(hold, error, steps):
        for _ in range(steps):
            target = hold.apply(moving, rod, error + rng.normal(0, noise, goal.shape), goal)
        return (target == rod).all(axis=1).mean()

    hold = GoalHold(FINE, num_envs)
    assert share_held(hold, 0.0, 30) > 0.99
    assert share_held(hold, np.array([0.02, 0.0, 0.0]), 1) == 0
    assert share_held(hold, 0.0, 1) > 0.7
    assert share_held(hold, np.array([0.006, 0.0, 0.0]), 8) < 0.02


def test_only_an_environment_in_which_nothing_gets_anywhere_is_dithered():
    dither = Dither(sigma=0.002, gyration_radius=0.05, max_step=0.04)
    for step in range(12):
        pose = np.array([(0.5, 0.0, math.pi * (-1) ** step), (0.5, 0.001 * step, 0.0), (0.5, 0.0, 0.0)])
        rod = np.array([(0.4, 0.02 * (step % 2)), (0.4, 0.0), (0.4, 0.04 * step)])
        is_dithered = (dither.apply(pose, rod) != pose).any(axis=1)
        assert is_dithered.tolist() == [step >= 7, False, False]


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("any", {}, "must be told which"),
        ("any", {"object": "teapot"}, "Unknown object"),
        ("any", {"object": 1000 * np.array(ELL)}, "millimetres"),
        ("any", {"object": [ELL[0], ELL[2], ELL[1], *ELL[3:]]}, "crosses itself"),
        ("any", {"object": "hammer", "workspace": [(0.3, 0), (0.6, 0), (0.6, 0.2), (0.3, 0.2)]}, "too small"),
        ("any", {"object": ELL, "workspace": 1000 * np.array(BEHIND_THE_BASE)}, "in metres"),
        ("any", {"object": ELL, "workspace": [(0, 0), (1, 1), (1, 0), (0, 1)]}, "workspace crosses itself"),
        ("any", {"object": ELL, "pusher_radius": 5}, "pusher_radius"),
        ("any", {"object": ELL, "pusher_radius": math.nan}, "pusher_radius"),
        ("any", {"object": ELL, "goal_yaw": "round"}, "Unknown goal_yaw"),
        ("tblock", {"object": "hammer"}, "tblock alone"),
        ("tblock", {"object": ELL}, "tblock alone"),
        ("tblock", {"workspace": BEHIND_THE_BASE}, "Use the run `any`"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(run, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        Controller.load(run, method="dr", **options)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"object": ELL, "pusher_radius": 0.003}, ""),
        ({"object": 0.15 * np.array(ELL)}, "shapes of 4 to 36 cm"),
        ({"object": 2.5 * np.array(ELL)}, "shapes of 4 to 36 cm"),
        ({"object": ELL, "pusher_radius": 0.04}, "radii of 3 to 30 mm"),
    ],
)
def test_what_it_was_not_trained_for_is_warned_of_with_the_range(caplog, options, warning):
    with caplog.at_level(logging.WARNING):
        Controller.load("any", method="dr", **options)
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_a_run_of_one_object_takes_that_object_and_keeps_to_a_polygon(tblock):
    polygon = [(0.3, -0.42), (0.8, -0.42), (0.8, 0.42), (0.3, 0.42)]
    controller = Controller.load("tblock", method="dr", object=tblock.outline[::-1], workspace=polygon)
    controller.reset(goal := (0.5, -0.2, 0.0))
    loop = ExactLoop(controller, (0.5, 0.2, 1.0), (0.65, 0.4), com=(0.0, 0.02))
    assert within(loop.run(), goal, Tolerances().success)
    assert shapely.Polygon(polygon).contains(shapely.LineString(loop.rods))
    assert shapely.Polygon(polygon).contains(shapely.Polygon(to_base_frame(tblock.outline, loop.pose)))


def test_no_shipped_run_holds_tensorboard_events():
    assert {path.name for path in SHIPPED_RUNS.iterdir()} == {"any", "hammer", "tblock"}
    assert not list(SHIPPED_RUNS.rglob("*tfevents*"))


def test_probing_finds_the_com_inside_a_polygon_and_then_goes_to_the_goal():
    com = (0.06, 0.02)
    controller = Controller.load("any", None, "probe", object=ELL, pusher_radius=0.005, workspace=BEHIND_THE_BASE)
    controller.reset(goal := (-0.7, -0.1, 0.5))
    loop = ExactLoop(controller, (-0.45, 0.05, 2.8), (-0.3, -0.2), com)
    loop.run(3)
    assert controller.is_probing and max(controller.belief.sigma) > 0.01
    assert within(loop.run(130), goal, TIGHT) and not controller.is_probing
    assert math.dist(controller.belief.mean, com) < 0.003 and max(controller.belief.sigma) <= 0.0026
    assert shapely.Polygon(BEHIND_THE_BASE).contains(shapely.LineString(loop.rods))
    controller.set_goal((-0.6, 0.0, 0.0))
    assert not controller.is_probing
    controller.reset(goal)
    assert controller.is_probing


def test_probing_stops_when_its_time_is_up_or_the_prior_is_good_enough(tmp_path):
    (task := tmp_path / "task.toml").write_text("[probe]\nseconds = 4.0\nsigma = 0.0001")
    for prior, steps in ((None, 10), (Belief((0, 0), (0.00005, 0.00005)), 0)):
        controller = Controller.load("any", prior, "probe", object=BAR, task=task)
        controller.reset((0.5, -0.2, 0.0))
        loop = ExactLoop(controller, (0.5, 0.1, 0.0), (0.4, 0.1), (0.0, 0.0))
        assert [(loop.run(1), controller.is_probing)[1] for _ in range(12)] == [True] * steps + [False] * (12 - steps)


@pytest.mark.parametrize("max_step", [0.01, 0.04, 0.1])
def test_no_step_along_the_perimeter_touches_the_object_and_no_route_passes_a_closed_stop(max_step):
    random = np.random.default_rng(0)
    for obj in generate_shapes(8, seed=3):
        perimeter = PerimeterPath(obj, 0.003, max_step)
        steps = np.stack([perimeter.stops, np.roll(perimeter.stops, int(max_step / perimeter.spacing), axis=0)], axis=1)
        assert shapely.Polygon(obj.outline).distance(shapely.linestrings(steps)).min() > 0.003
        count = len(perimeter.stops)
        is_open = random.random(count) > 0.05
        routes = perimeter.routes(5, is_open)
        for stop in np.flatnonzero(np.isfinite(routes)):
            passed = (5 + int(np.sign(routes[stop])) * np.arange(int(abs(routes[stop])) + 1)) % count
            assert passed[-1] == stop and is_open[passed[1:]].all()
        assert np.abs(perimeter.routes(5, np.ones(count, bool))).max() == count // 2


def test_a_better_outline_in_mid_trial_steers_the_policy_and_keeps_the_belief():
    short = [(-0.04, -0.05), (0.04, -0.05), (0.04, 0.05), (-0.04, 0.05)]
    long = [(-0.04, -0.05), (0.04, -0.05), (0.04, 0.13), (-0.04, 0.13)]
    prior = Belief((0.0, 0.0), (0.01, 0.01))
    refined, fresh = (Controller.load("any", prior, "vlm", object=outline) for outline in (short, long))
    for controller in (refined, fresh):
        controller.reset((0.5, -0.2, 0.0))
    refined.set_outline(long)
    assert refined.step((0.5, 0.1, 0.0), (0.57, 0.2)) == fresh.step((0.5, 0.1, 0.0), (0.57, 0.2))
    assert refined.belief == prior
    with pytest.raises(InputError, match="trained on tblock alone"):
        Controller.load("tblock", prior, "vlm").set_outline(long)
