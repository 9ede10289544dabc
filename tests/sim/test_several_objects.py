"""Several objects and a pusher that lifts, in the engine `mujoco`, against geometry and Coulomb's law."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from several_objects import LOW, RADIUS, SETTINGS, box_at, contacts_of, failures_of, lead_through, setup_of

from phys2real import InputError
from phys2real.core.episode import FELL, TOPPLED, TOUCHED
from phys2real.objects.shapes import generate_shape
from phys2real.sim import mujoco_world
from phys2real.sim.engines import open_world
from phys2real.sim.mujoco_world import FLANGE_RADIUS, MujocoWorld
from phys2real.sim.rollout import rollout
from phys2real.sim.sensors import SensorModel
from phys2real.sim.servo import ServoModel
from phys2real.task.surroundings import Obstacle


def test_a_lifted_pusher_passes_over_one_object_and_pushes_the_next():
    world = MujocoWorld(setup_of([[box_at(0.0, 0.0), box_at(0.2, 0.0)]], (-0.07, 0.0, LOW)))
    motion = lead_through(world, (-0.07, 0, 0.04), (0.1, 0, 0.04), (0.1, 0, LOW), (0.2, 0, LOW))
    assert motion.pusher[0, :, 2].max() == pytest.approx(0.04, abs=0.001)
    assert motion.pusher[0, :, 2].min() > 0.002
    assert world.pose[0, :, 0] == pytest.approx([0.0, 0.24 + RADIUS], abs=0.001)
    assert (contacts_of(motion), failures_of(motion)) == (([], [1], []), {})


def test_an_object_that_has_long_been_at_rest_is_pushed_by_its_neighbour():
    world = MujocoWorld(setup_of([[box_at(0.0, 0.3), box_at(0.1, 0.0), box_at(0.0, 0.0)]], (-0.15, 0.0, LOW)))
    motion = lead_through(world, (0.0, 0, LOW))
    assert world.pose[0, :, 0] == pytest.approx([0.0, 0.12 + RADIUS, 0.04 + RADIUS], abs=0.0015)
    assert contacts_of(motion) == ([[1, 2]], [2], [])

    first = world.pose
    world.reset()
    lead_through(world, (0.0, 0, LOW))
    assert np.array_equal(world.pose, first)


def test_an_object_moves_among_sleeping_ones_as_it_does_alone():
    offsets = np.random.default_rng(0).uniform(-0.03, 0.03, 6)
    starts = np.column_stack([np.full(6, -0.08), offsets, np.full(6, LOW)])
    ends = []
    for others in ([], [box_at(0.0, 0.3), box_at(0.0, -0.3)]):
        world = MujocoWorld(setup_of([[*others, box_at(0.0, 0.0)]] * 6, starts))
        lead_through(world, starts + np.array([0.07, 0, 0]), speed=0.04)
        ends.append(world.pose[:, -1])
    assert np.degrees(np.abs(ends[0][:, 2])).max() > 15
    assert ends[1][:, :2] == pytest.approx(ends[0][:, :2], abs=0.001)
    assert np.degrees(ends[1][:, 2]) == pytest.approx(np.degrees(ends[0][:, 2]), abs=2)


def test_an_untouched_object_stays_where_it_is_wherever_its_centre_of_mass_lies():
    slab = generate_shape(27, 17, (0.05, 0.09))  # one convex collider, with rounded corners
    coms = np.random.default_rng(0).uniform(0.3, 1.0, (8, 1)) * np.resize(slab.com_region, (8, 2))
    slabs = [box_at(0.1 * index, 0.0, obj=slab, mass=slab.mass, com=com) for index, com in enumerate(coms)]
    world = MujocoWorld(setup_of([slabs], (0.0, 0.3, LOW)))
    before = world.pose
    for x in np.linspace(0.01, 0.3, 15):
        lead_through(world, (x, 0.3, LOW))
    assert (np.abs(world.pose - before) < (0.001, 0.001, 0.02)).all()


def test_each_object_of_each_trial_has_its_own_weight_and_friction_on_the_table():
    """The pusher's spring is stretched by the force μ m g."""
    drawn = np.array([[(0.5, 0.2), (2.0, 0.3)], [(1.0, 0.5), (1.0, 0.1)]])
    trials = [
        [box_at(0.0, 0.2 * index, mass=m, table_friction=mu, pusher_friction=0.0) for index, (m, mu) in enumerate(row)]
        for row in drawn.tolist()
    ]
    world = MujocoWorld(setup_of(trials, (-0.06, 0.0, LOW)))
    for index, y in enumerate((0.0, 0.2)):
        lead_through(world, (-0.06, world.pusher[0, 1], LOW), (-0.06, y, LOW))
        path = np.linspace(world.pusher, world.pusher + np.array([0.04, 0, 0]), 101, axis=1)
        lag = (path[:, 1:] - world.step(path).pusher)[:, 50:, 0].mean(axis=1)
        assert mujoco_world.STIFFNESS * lag == pytest.approx(9.81 * drawn[:, index].prod(axis=1), rel=0.1)


def test_each_object_has_its_own_friction_on_the_pusher():
    """A pusher that meets a side at 27° to its normal drags the box along if it sticks, and else slides."""
    boxes = [box_at(0.0, y, 0.1, 0.1, pusher_friction=friction) for y, friction in ((0.0, 0.0), (0.4, 1.0))]
    starts = np.array([(-0.101 - RADIUS, y - 0.05, LOW) for y in (0.0, 0.4)])
    world = MujocoWorld(setup_of([boxes] * 2, starts))
    lead_through(world, starts + np.array([0.02, 0.01, 0]), speed=0.02)
    slipped, stuck = world.pose[0, 0], world.pose[1, 1] - (0, 0.4, 0)
    assert slipped[1] == pytest.approx(0, abs=0.002)
    assert stuck[:2] == pytest.approx([0.019, 0.0095], abs=0.002)


def test_only_the_object_that_the_flange_knocks_over_has_toppled():
    tall = box_at(0.0, 0.0, 0.015, 0.1, 0.16, table_friction=0.8, pusher_friction=0.0)
    world = MujocoWorld(setup_of([[box_at(0.0, 0.3), tall]], (-0.02 - FLANGE_RADIUS, 0.0, LOW)))
    motion = lead_through(world, (-0.03, 0, LOW), speed=0.03)
    assert (contacts_of(motion), failures_of(motion)) == (([], [], [1]), {TOPPLED: [1]})


def test_only_the_object_that_is_pushed_over_the_edge_has_fallen():
    table = (-0.5, -0.5), (0.12, -0.5), (0.12, 0.5), (-0.5, 0.5)
    world = MujocoWorld(setup_of([[box_at(0.09, 0.0), box_at(0.0, 0.0)]], (-0.06, 0.0, LOW), table=table))
    assert failures_of(lead_through(world, (0.01, 0, LOW))) == {FELL: [0]}


def test_an_obstacle_marks_the_object_that_touches_it_and_all_if_the_pusher_does():
    wall = Obstacle(polygon=((0.06, -0.5), (0.1, -0.5), (0.1, 0.5), (0.06, 0.5)), height=0.05)
    starts = np.array([(-0.06, 0.0, LOW), (0.02, 0.15, LOW), (0.02, 0.15, 0.06)])
    world = MujocoWorld(setup_of([[box_at(0.0, 0.3), box_at(0.0, 0.0)]] * 3, starts, obstacles=(wall,)))
    motion = lead_through(world, starts + np.array([0.035, 0, 0]))
    assert [failures_of(motion, trial) for trial in range(3)] == [{TOUCHED: [1]}, {TOUCHED: [0, 1]}, {}]


def test_a_rollout_tracks_each_object_with_its_own_errors_and_limits_the_speed_in_space():
    places = np.array([[(0.0, 0.2), (0.0, 0.4)], [(0.2, 0.2), (0.2, 0.4)]])
    world = MujocoWorld(setup_of([[box_at(*place) for place in row] for row in places], (0.0, 0.0, LOW)))
    shifts = np.array([[0.01, 0.02], [0.03, 0.04]])
    sensor = SensorModel(offset=np.outer(shifts, (1, 0, 0, 0, 0)))
    calls = []

    def control(*arguments):
        calls.append(arguments)
        return np.array([(3.0, 0.0, 4.0 + LOW)] * 2)

    loop = rollout(world, control, sensor, ServoModel(0.0, 1e-9, SETTINGS.max_step), SETTINGS.period)
    *_, last = itertools.islice(loop, 4)
    poses, pusher, trails = calls[-1]
    assert poses[..., 0] == pytest.approx(places[..., 0] + shifts, abs=1e-4)
    assert np.array_equal(last.tracked_pose[:, -1], poses)
    assert trails[1].object_pose[:, -1] == pytest.approx(poses[:, 1], abs=1e-5)
    assert pusher[0] - (0, 0, LOW) == pytest.approx(3 * SETTINGS.max_step * np.array([0.6, 0, 0.8]), abs=5e-4)


def test_the_planar_engine_refuses_several_objects():
    setup = setup_of([[box_at(0.0, 0.0), box_at(0.2, 0.0)]], (-0.07, 0.0, LOW))
    with pytest.raises(InputError, match="--engine mujoco"), open_world("planar", setup):
        pass


def test_the_world_and_the_rollout_need_no_torch():
    code = "import sys, phys2real.sim.mujoco_world, phys2real.sim.rollout; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
