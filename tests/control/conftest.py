"""One `Controller` in the product's rollout on the planar engine, with a tracker that is noisy and late."""

import itertools
import math

import numpy as np
import pytest

from phys2real import InputError
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.sim.rollout import pushing_one, rollout
from phys2real.sim.sensors import SensorModel
from phys2real.sim.servo import ServoModel
from phys2real.sim.world import PlanarWorld


@pytest.fixture(scope="session")
def drive():
    return _drive


def _drive(controller, pose, rod, steps, com=(0.0, 0.0), noise=0.0, seed=0):
    """The true poses (k, 3) at the start and at four moments of each step, and the error that ended the trial, if any.

    `noise` is in metres, and comes with 0.75° of yaw for each millimetre. Poses are a quarter of a period old.
    """
    obj, settings, period = controller.run.obj, controller.run.settings, controller.period
    random = np.random.default_rng(seed)
    support = np.array([obj.gyration_radius * random.uniform(0.6, 1.7)])
    mechanics = Mechanics(np.array([com]), support, np.array([ELLIPSOID]), random.uniform(0.1, 0.8, 1), np.zeros(1))
    world = PlanarWorld(obj, settings.pusher.radius, mechanics, (np.array([pose]), np.array([rod])), period / 4)
    sensor = SensorModel(position_noise=noise, yaw_noise=noise * math.radians(750), latency=period / 4)
    servo = ServoModel(latency=0.0, lag=0.01, max_step=settings.max_step)

    @pushing_one
    def control(object_pose, pusher, _):
        return np.array([controller.step(object_pose[0], pusher[0])])

    poses = []
    try:
        for step in itertools.islice(rollout(world, control, sensor, servo, period, seed, stride=1), 4 * steps):
            poses.append(step.truth.pose[0, -1, 0])
    except InputError as error:
        return np.array([*poses, world.pose[0, 0]]), error
    return np.array(poses), None
