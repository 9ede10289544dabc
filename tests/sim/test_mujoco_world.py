"""The engine `mujoco` against closed-form mechanics, the planar kernel, and a push in a scene that was built apart."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from phys2real import Belief, evaluate
from phys2real.control.scenarios import Scenario
from phys2real.core.episode import FELL, TOPPLED, TOUCHED
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.objects.feet import Mechanics, standing_on
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import find_object, flat_object
from phys2real.objects.pusher import TIP_CLEARANCE, Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import FLANGE_RADIUS, MujocoWorld, UnevenSupport
from phys2real.sim.world import PlanarWorld, WorldSetup
from phys2real.task.sampling import Sampler
from phys2real.task.settings import TaskSettings
from phys2real.task.surroundings import Obstacle

SETTINGS = TaskSettings()
RADIUS = SETTINGS.pusher.radius
NO_FOLDER = Path("no folder")


def rectangle(left, right, half_width):
    return (left, -half_width), (right, -half_width), (right, half_width), (left, half_width)


def box(half_length=0.05, half_width=0.05, height=0.03):
    return flat_object("box", rectangle(-half_length, half_length, half_width), height, 0.5)


def setup_of(obj, count=1, folder=NO_FOLDER, table=(), obstacles=(), settings=SETTINGS, **fields):
    """Trials that start with the object at the origin. `fields` of `Conditions` have one value, or one for each."""
    conditions = Sampler(obj, settings, torch.Generator().manual_seed(0)).draw(count)
    usual = {"start": 0.0, "com": 0.0, "mass": obj.mass, "table_friction": 0.5, "rod_friction": 0.5}
    for name, values in (usual | {"rod_start": (-0.07, 0.0)} | fields).items():
        getattr(conditions, name)[:] = torch.tensor(np.array(values))
    return WorldSetup.drawn([(obj, folder)], settings, conditions, table, [obstacles] * count)


def push_along_x(world, distance, speed=0.05):
    """Move each pusher this far and let everything settle. Returns the causes of failure of each trial."""
    moving = round(distance / speed / world.interval)
    travel = np.r_[np.linspace(0, distance, moving + 1), np.full(round(0.6 / world.interval), distance)]
    failures = world.step(world.pusher[:, None] + np.outer(travel, (1, 0, 0))).failures
    return [[cause for cause, mask in failures.items() if mask[row].any()] for row in range(len(world.pose))]


def test_a_push_through_the_com_only_translates_and_a_reset_repeats_it():
    world = MujocoWorld(setup_of(box(), 2, com=[(0, 0), (0, 0.02)], rod_start=[(-0.07, 0), (-0.07, 0.02)]))
    assert push_along_x(world, 0.06) == [[], []]
    assert world.pusher[:, 0] == pytest.approx(-0.01, abs=3e-4)
    assert world.pose[:, 0, :2] == pytest.approx(np.array([[0.04 + RADIUS, 0]] * 2), abs=1e-3)
    assert np.degrees(world.pose[:, 0, 2]) == pytest.approx(0, abs=2)

    first = world.pose
    world.reset()
    assert world.pose == pytest.approx(np.zeros((2, 1, 3)), abs=1e-4)
    push_along_x(world, 0.06)
    assert np.array_equal(world.pose, first)


def test_the_reference_push_turns_the_tblock_as_in_a_scene_that_was_built_apart(tblock):
    """The pusher moves 12.5 cm across the stem at y = 2 cm. Repeats in that scene differed by up to 8°."""
    com_y, degrees = np.transpose([(-0.007, -33), (0.01, -20), (0.03, 20), (0.04, 31), (0.061, 28)])
    coms = np.outer(com_y, (0, 1))
    world = MujocoWorld(setup_of(tblock, 5, find_object("tblock"), com=coms, rod_start=(-0.04, 0.02)))
    push_along_x(world, 0.125)
    differences = np.abs(np.degrees(world.pose[:, 0, 2]) - degrees)
    assert np.median(differences) < 4
    assert differences.max() < 12


def test_a_slow_push_on_three_feet_agrees_with_the_planar_kernel():
    """The table is slippery, because a harder push shifts weight onto the front foot, and the kernel ignores that."""
    obj, count = box(), 4
    feet = np.array([(0.04, 0.0), (-0.03, 0.04), (-0.03, -0.04)])
    starts = np.column_stack([np.full(count, -0.07), (-0.03, -0.015, 0.01, 0.025)])
    support = UnevenSupport(feet, np.ones(3), np.zeros((1, 2)), amplitude=0.0)
    in_mujoco = MujocoWorld(setup_of(obj, count, rod_start=starts, table_friction=0.1), [support] * count)

    coms = np.zeros((count, 2))
    loaded, radius = standing_on(np.tile(feet[[0, 1, 2, 0]], (count, 1, 1)), np.full(count, 1e-3), coms)
    mechanics = Mechanics(coms, radius, loaded, np.full(count, 0.5), np.zeros(count))
    planar = PlanarWorld(obj, RADIUS, mechanics, (np.zeros((count, 3)), starts), in_mujoco.interval)
    for world in (in_mujoco, planar):
        push_along_x(world, 0.04, speed=0.02)
    assert np.abs(np.degrees(planar.pose[:, 0, 2])).min() > 3
    assert in_mujoco.pose[:, 0, :2] == pytest.approx(planar.pose[:, 0, :2], abs=0.0015)
    assert np.degrees(in_mujoco.pose[:, 0, 2]) == pytest.approx(np.degrees(planar.pose[:, 0, 2]), abs=3)


def test_a_tall_box_topples_if_friction_times_the_pushs_height_exceeds_half_its_length():
    """The box is taller than the pusher, so the flange pushes it, with no friction."""
    half_length, pusher = 0.02, Pusher(length=0.08)
    limit = half_length / (pusher.length + TIP_CLEARANCE)
    conditions = {"table_friction": (0.7 * limit, 1.6 * limit), "rod_friction": 0.0}
    conditions["rod_start"] = -half_length - FLANGE_RADIUS - 0.002, 0.0
    world = MujocoWorld(setup_of(box(half_length, 0.1, 0.12), 2, settings=TaskSettings(pusher=pusher), **conditions))
    assert push_along_x(world, 0.06, speed=0.02) == [[], [TOPPLED]]
    assert world.greatest_tilt[0] < math.radians(2)


def test_an_object_falls_once_its_com_passes_the_edge_and_then_stays_where_it_was_last():
    travel = 0.06 - 0.02 + RADIUS
    table = rectangle(-0.5, travel + 0.01, 0.5)
    world = MujocoWorld(setup_of(box(), 2, table=table, com=[(0.003, 0), (0.02, 0)]))
    assert push_along_x(world, 0.06) == [[], [FELL]]
    fallen = world.pose[1]
    push_along_x(world, 0.001)
    assert np.array_equal(world.pose[1], fallen)


def test_a_light_plate_that_is_pressed_into_the_soft_table_has_not_toppled():
    plate = flat_object("plate", rectangle(-0.02, 0.02, 0.02), 0.005, 0.01)
    setup = setup_of(plate)
    world = MujocoWorld(setup._replace(pusher_start=np.array([[0.0, 0.0, 0.01]])))
    heights = np.r_[np.linspace(0.01, -0.001, 20), np.full(20, -0.001)]
    motion = world.step(np.outer(heights, (0, 0, 1))[None])
    assert motion.pusher[0, -1, 2] < plate.height / 2
    assert not any(mask.any() for mask in motion.failures.values())


def test_an_obstacle_stops_the_object():
    wall = Obstacle(polygon=rectangle(0.07, 0.12, 0.2), height=0.05)
    world = MujocoWorld(setup_of(box(), obstacles=(wall,)))
    assert push_along_x(world, 0.035 - RADIUS) == [[]]
    assert push_along_x(world, 0.015) == [[TOUCHED]]
    assert world.pose[0, 0, 0] == pytest.approx(0.02, abs=0.002)  # without the wall it would be at 0.03


def test_the_pusher_meets_the_folders_colliders_and_not_the_outline(tmp_path):
    write_prism_folder(tmp_path, box(half_length=0.03))
    world = MujocoWorld(setup_of(box(half_length=0.05), folder=tmp_path))
    push_along_x(world, 0.06)
    assert world.pose[0, 0, 0] == pytest.approx(0.02 + RADIUS, abs=0.001)


def test_the_hand_pushes_with_its_fingertips():
    settings = TaskSettings(pusher=Pusher(kind="hand"))
    world = MujocoWorld(setup_of(box(height=0.015), settings=settings))
    assert push_along_x(world, 0.06) == [[]]
    fingertips = settings.pusher.shape.parts[0].corners()
    assert world.pose[0, 0, 0] == pytest.approx(0.04 + fingertips[:, 0].max(), abs=0.001)


def test_the_filter_overrules_a_wrong_prior_in_physics_that_is_not_its_own():
    run = ConfiguredRun.open("any").with_object("tblock")
    scenarios = [Scenario("wrong", (0.0, 0.055), Belief((0.0, -0.025), (0.01, 0.01)), "")]
    trials = standard_trials(run, scenarios, 6, seed=1)
    (batch,) = run_trials(run, scenarios, ["filter"], trials, engine="mujoco", steps=60, seed=1, device="cpu")
    outcomes = [judge(episode, run, 24.0) for episode in batch.episodes]
    assert np.median([np.linalg.norm(outcome.final_com.error) for outcome in outcomes]) < 0.015
    assert np.median([outcome.position_error for outcome in outcomes]) < 0.01


def test_eval_takes_a_task_file_with_an_edge_and_an_obstacle(tmp_path):
    task = tmp_path / "task.toml"
    task.write_text(
        "table = [[0.2, -0.6], [0.9, -0.6], [0.9, 0.6], [0.2, 0.6]]\n"
        "[[obstacles]]\npolygon = [[0.72, -0.02], [0.76, -0.02], [0.76, 0.02], [0.72, 0.02]]\nheight = 0.04\n"
    )
    options = {"object": "tblock", "scenarios": "top", "methods": "dr", "episodes": 2, "seconds": 16.0}
    evaluated = evaluate("any", engine="mujoco", task=task, out=tmp_path / "out", **options)
    (evaluation,) = evaluated.findings.evaluations
    assert evaluated.to_json()["engine"] == "mujoco"
    for outcome in evaluation.outcomes_of("dr"):
        assert outcome.cause in (None, "time")
        assert outcome.position_error < 0.2  # it started 0.4 m away
