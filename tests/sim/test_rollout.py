"""The loop's timing, in a world where the object simply moves with the pusher."""

import itertools

import numpy as np
import pytest

from phys2real.core.errors import Phys2RealError
from phys2real.sim.rollout import pushing_one, rollout
from phys2real.sim.sensors import SensorModel
from phys2real.sim.servo import ServoModel
from phys2real.sim.world import Motion, at_pushing_height

PERIOD = 0.4
SPEED = 0.1
PERFECT_SENSOR = SensorModel()
PERFECT_SERVO = ServoModel(latency=0.0, lag=1e-9, max_step=SPEED * PERIOD)


class CarryingWorld:
    interval = 0.05

    def __init__(self):
        self.pose, self.pusher = np.zeros((1, 1, 3)), at_pushing_height(np.zeros((1, 2)))

    def step(self, path):
        assert path[:, 0] == pytest.approx(self.pusher)
        motion = Motion(path[:, 1:, None] * (1, 1, 0), path[:, 1:], {})
        self.pose, self.pusher = motion.pose[:, -1], motion.pusher[:, -1]
        return motion


def run(items, sensor=PERFECT_SENSOR, servo=PERFECT_SERVO, **options):
    """Head along x at full speed. Returns the rollout's items, and the arguments of each call of the controller."""
    calls = []

    def control(*arguments):
        calls.append(arguments)
        return np.array([[10.0, 0.0]])

    steps = rollout(CarryingWorld(), pushing_one(control), sensor, servo, PERIOD, **options)
    return list(itertools.islice(steps, items)), calls


def test_the_latencies_of_the_servo_and_the_sensor_add_up():
    servo = ServoModel(latency=0.03, lag=0.02, max_step=SPEED * PERIOD)
    steps, calls = run(6, SensorModel(latency=0.12), servo)
    pose, pusher, trail = calls[-1]
    assert len(calls) == 6
    assert not steps[0].truth.pose.any()
    assert pusher[0, 0] == pytest.approx(SPEED * (5 * PERIOD - 0.03 - 0.02))
    assert pose[0, 0] == pytest.approx(SPEED * (5 * PERIOD - 0.03 - 0.02 - 0.12))
    assert trail.age == pytest.approx(0.05 * np.arange(7, 0, -1))
    assert trail.object_pose[0, :, 0] == pytest.approx(pose[0, 0] - SPEED * trail.age)
    assert trail.pusher[0, :, 0] == pytest.approx(pusher[0, 0] - SPEED * trail.age)


def test_a_stride_changes_only_how_the_samples_are_grouped():
    sensor = SensorModel(position_noise=0.001, latency=0.07)
    whole, whole_calls = run(1 + 4, sensor)
    split, split_calls = run(1 + 4 * 3, sensor, stride=3)
    assert [step.tracked_pose.shape[1] for step in split[:5]] == [1, 3, 3, 2, 3]
    assert len(split_calls) == len(whole_calls)
    assert np.array_equal(*(np.hstack([step.tracked_pose for step in steps]) for steps in (whole, split)))


def test_the_seed_decides_the_noise():
    first, again, other = (run(3, SensorModel(0.001), seed=seed)[0][-1].tracked_pose for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_during_a_dropout_the_controller_gets_the_last_pose_that_was_seen():
    steps, calls = run(9, SensorModel(dropout=1.0))  # the last is at 3.2 s, and the dropout began at 3 s
    pose, _, trail = calls[-1]
    assert np.isnan(steps[-1].tracked_pose[0, -1]).all()
    assert np.isnan(trail.object_pose[0, :, 0]).tolist() == [False] * 3 + [True] * 4
    assert pose[0, 0] == pytest.approx(SPEED * 2.95)


def test_jitter_varies_the_control_period_about_its_mean():
    steps, _ = run(200, period_jitter=0.2)
    periods = CarryingWorld.interval * np.array([step.tracked_pose.shape[1] for step in steps[1:]])
    assert (periods.min(), periods.mean(), periods.max()) == pytest.approx((0.3, 0.4, 0.5), abs=0.015)


def test_a_pose_that_is_not_finite_never_reaches_the_controller():
    class DivergingWorld(CarryingWorld):
        def step(self, path):
            return super().step(path)._replace(pose=np.full((1, path.shape[1] - 1, 1, 3), np.nan))

    steps = rollout(DivergingWorld(), lambda _, pusher, __: pusher, PERFECT_SENSOR, PERFECT_SERVO, PERIOD)
    next(steps)
    with pytest.raises(Phys2RealError, match="not finite"):
        next(steps)
