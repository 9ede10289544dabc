"""The Franka in Isaac Lab as a world with several objects and a pusher that lifts, against geometry."""

import numpy as np
import pytest
from several_objects import LOW, RADIUS, box_at, contacts_of, failures_of, lead_through, setup_of

from phys2real import evaluate
from phys2real.core.episode import MAX_OBJECTS, TOPPLED
from phys2real.objects.model import find_object, load_object
from phys2real.objects.pusher import Pusher
from phys2real.sim.engines import open_world
from phys2real.task.settings import TaskSettings

pytestmark = [pytest.mark.isaaclab, pytest.mark.filterwarnings("ignore")]


def test_each_trial_has_its_own_objects_and_reports_what_happened_to_each():
    aside = box_at(0.4, 0.4)
    tblock = aside._replace(obj=load_object("tblock"), folder=find_object("tblock"))
    tall = box_at(0.5, 0.0, 0.012, 0.06, 0.2, table_friction=0.8, pusher_friction=0.0)
    slippery, rough = (box_at(0.5, y, 0.1, 0.1, pusher_friction=friction) for y, friction in ((0.0, 0.0), (0.3, 1.0)))
    side = 0.399 - RADIUS
    # Each trial's objects, and its pusher's start and three waypoints.
    trials = {
        "over": (
            [box_at(0.42, 0.0), box_at(0.56, 0.0)],
            [(0.35, 0, LOW), (0.35, 0, 0.04), (0.49, 0, 0.04), (0.49, 0, LOW)],
        ),
        "train": ([box_at(0.52, 0.0, 0.05), box_at(0.42, 0.0)], [(0.35, 0, LOW), *[(0.4, 0, LOW)] * 3]),
        "knocked": ([tblock, tall], [(0.4, 0, 0.02), *[(0.475, 0, 0.02)] * 3]),
        "slips": ([slippery, rough], [(side, -0.05, LOW), *[(side + 0.02, -0.04, LOW)] * 3]),
        "sticks": ([slippery, rough], [(side, 0.25, LOW), *[(side + 0.02, 0.26, LOW)] * 3]),
    }
    objects, paths = zip(*trials.values(), strict=True)
    start, *waypoints = np.swapaxes(paths, 0, 1)
    over, train, knocked, slips, sticks = range(len(trials))
    with open_world("isaaclab", setup_of(objects, start)) as world:
        first = world.pose
        assert first == pytest.approx(np.array([[each.start for each in row] for row in objects]), abs=1e-5)
        motion = lead_through(world, *waypoints)
        moved = world.pose - first
        world.reset()
        assert world.pose == pytest.approx(first, abs=1e-6)
        assert world.pusher == pytest.approx(start, abs=1e-5)

    assert motion.pusher[over, :, 2].max() == pytest.approx(0.04, abs=0.002)
    assert motion.pusher[over, -1] == pytest.approx(waypoints[-1][over], abs=0.001)
    assert motion.pusher[over, :, 2].min() > 0.001
    assert np.abs(moved[over]).max() < 0.001
    assert contacts_of(motion, over) == ([], [], [])

    assert moved[train, :, 0] == pytest.approx([0.01 + RADIUS, 0.02 + RADIUS], abs=0.002)
    assert contacts_of(motion, train) == ([[0, 1]], [1], [])

    assert [failures_of(motion, trial) for trial in range(len(trials))] == [{}, {}, {TOPPLED: [1]}, {}, {}]
    assert contacts_of(motion, knocked)[2] == [1]
    assert np.array_equal(motion.pose[knocked, -1], motion.pose[knocked, -10])

    assert moved[slips, 0, 1] == pytest.approx(0, abs=0.003)
    assert moved[sticks, 1, :2] == pytest.approx([0.019, 0.0095], abs=0.003)


@pytest.mark.parametrize("engine", ["mujoco", "isaaclab"])
def test_the_foot_pushes_low_and_tall_objects_with_its_rim_and_passes_over_one_when_lifted(engine):
    pusher = Pusher(kind="foot")
    low, tall = box_at(0.5, 0.0, height=0.02), box_at(0.5, 0.0, 0.03, 0.03, 0.2)
    trials = [[each, box_at(0.5, 0.3)] for each in (low, tall, low)]
    start = np.array([(0.4, 0.0, LOW), (0.4, 0.0, LOW), (0.4, 0.0, 0.03)])
    with open_world(engine, setup_of(trials, start, TaskSettings(pusher=pusher))) as world:
        motion = lead_through(world, start + np.array([0.07, 0, 0]), speed=0.04)
    expected = [0.47 + pusher.radius + 0.04, 0.47 + pusher.radius + 0.03, 0.5]
    assert motion.pose[:, -1, 0, 0] == pytest.approx(expected, abs=0.002)
    assert [contacts_of(motion, trial) for trial in range(3)] == [([], [0], [])] * 2 + [([], [], [])]
    assert not any(failures_of(motion, trial) for trial in range(3))


@pytest.mark.parametrize("engine", ["mujoco", pytest.param("isaaclab", marks=pytest.mark.long)])
def test_a_table_holds_the_most_objects_that_a_task_may_list(engine):
    """From five objects on, MuJoCo Warp uses its sparse solver."""
    boxes = [box_at(0.45 + 0.15 * (index % 2), 0.1 * (index // 2) - 0.35) for index in range(MAX_OBJECTS)]
    x, y, _ = boxes[-1].start
    with open_world(engine, setup_of([boxes], (x, y + 0.07, LOW))) as world:
        first = world.pose
        motion = lead_through(world, (x, y + 0.035, LOW))
    shifts = np.zeros((MAX_OBJECTS, 2))
    shifts[-1, 1] = -0.005 - RADIUS
    assert (motion.pose[0, -1] - first[0])[:, :2] == pytest.approx(shifts, abs=0.002)
    assert (contacts_of(motion), failures_of(motion)) == (([], [MAX_OBJECTS - 1], []), {})


def test_eval_has_the_franka_push_two_objects_to_their_goals(tmp_path):
    task = tmp_path / "task.toml"
    task.write_text(
        '[[objects]]\nname = "tblock"\nstart = [0.5, 0.2, 0.0]\ngoal = [0.5, 0.27, 0.0]\n'
        '[[objects]]\nname = "hammer"\nstart = [0.5, -0.2, 1.57]\ngoal = [0.57, -0.2, 1.57]\n'
    )
    (result,) = evaluate("any", engine="isaaclab", task=task, episodes=2, out=tmp_path / "out").to_json()["results"]
    assert result["successes"] == 2
