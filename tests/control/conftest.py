"""A closed loop for one `Controller`, on the planar kernel, with a tracker that is noisy and late."""

import math

import numpy as np
import pytest

from phys2real import InputError
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.sim.kernel import push_arrays


@pytest.fixture(scope="session")
def drive():
    return _drive


def _drive(controller, pose, rod, steps, com=(0.0, 0.0), noise=0.0, seed=0):
    """The true poses (k, 3) at four moments of each step, and the error that ended the trial, if one did.

    `noise` is in metres, and comes with 0.75° of yaw for each millimetre. Poses are a quarter of a period old.
    """
    obj = controller.run.obj
    random = np.random.default_rng(seed)
    radius = np.array([controller.run.settings.pusher.radius])
    support = np.array([obj.gyration_radius * random.uniform(0.6, 1.7)])
    mechanics = Mechanics(np.array([com]), support, np.array([ELLIPSOID]), random.uniform(0.1, 0.8, 1), np.zeros(1))
    poses = [np.array(pose, float)] * 2
    for _ in range(steps):
        tracked = poses[-2] + noise * random.normal(size=3) * (1, 1, math.radians(750))
        try:
            target = controller.step(tracked, rod)
        except InputError as error:
            return np.array(poses), error
        path = np.linspace(rod, target, 5)[None]
        poses += list(push_arrays(np.array(obj.outline), radius, path, poses[-1][None], mechanics, 4)[0])
        rod = target
    return np.array(poses, float), None
