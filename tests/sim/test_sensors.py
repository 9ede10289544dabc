import math

import numpy as np
import pytest
import torch

from phys2real.geometry.poses import wrap
from phys2real.sim.sensors import FAULT_PERIOD, GLITCH_SECONDS, PoseSensor, SensorModel, measured_pose

INTERVAL = 0.02
TIMES = INTERVAL * np.arange(1, 401)
VELOCITY = np.array([0.1, -0.05, 0.3])


def read(model, true_poses, first=(0.0, 0.0, 0.0), chunks=1):
    """What one tracker reports of these poses (k, 3 or 6), when it is given them in so many parts."""
    sensor = PoseSensor(model, INTERVAL, np.array([first]), np.random.default_rng(0))
    return np.concatenate([sensor.read(part[None])[0] for part in np.array_split(true_poses, chunks)])


@pytest.mark.parametrize("latency", [0.0, 0.007, 0.02, 0.13, 0.9])
@pytest.mark.parametrize("chunks", [1, 57, 400])
def test_a_pose_is_as_old_as_the_latency(latency, chunks):
    reported = read(SensorModel(latency=latency), np.outer(TIMES, VELOCITY), chunks=chunks)
    assert reported == pytest.approx(np.outer((TIMES - latency).clip(min=0), VELOCITY))


def test_each_environment_has_its_own_latency():
    latency = np.array([0.0, 0.03, 0.25])
    sensor = PoseSensor(SensorModel(latency=latency), INTERVAL, np.zeros((3, 3)), np.random.default_rng(0))
    sensor.read(np.tile(np.outer(TIMES, VELOCITY), (3, 1, 1)))
    assert sensor.last_seen == pytest.approx(np.outer(TIMES[-1] - latency, VELOCITY))


def test_height_roll_and_pitch_are_as_late_as_the_planar_pose():
    velocity = np.r_[VELOCITY, 0.01, 0.02, -0.03]
    reported = read(SensorModel(latency=0.05), np.outer(TIMES, velocity), first=np.zeros(6))
    assert reported[-1] == pytest.approx((TIMES[-1] - 0.05) * velocity)


def test_a_yaw_that_passes_half_a_turn_is_interpolated_the_short_way():
    (reported,) = read(SensorModel(latency=INTERVAL / 2), np.array([[0.0, 0.0, -3.1]]), first=(0.0, 0.0, 3.1))
    assert wrap(reported[2] - math.pi) == pytest.approx(0)


def test_the_noise_has_the_given_deviations_and_no_bias():
    reported = read(SensorModel(position_noise=0.002, yaw_noise=0.01), np.zeros((5000, 3)))
    assert reported.std(axis=0) == pytest.approx((0.002, 0.002, 0.01), rel=0.05)
    assert (np.abs(reported.mean(axis=0)) < 0.05 * reported.std(axis=0)).all()


def test_the_trackers_offset_is_fixed_and_the_markers_turns_with_the_object():
    poses = np.array([[0.5, 0.1, 0.0], [0.5, 0.1, math.pi / 2]])
    reported = read(SensorModel(offset=(0.01, 0.0, 0.003, 0.0, 0.0)), poses)
    assert reported - poses == pytest.approx(np.array([[0.013, 0, 0], [0.01, 0.003, 0]]))


@pytest.mark.parametrize(
    ("model", "seconds"),
    [
        (SensorModel(dropout=0.6), 0.6),
        (SensorModel(freeze=1.0), 1.0),
        (SensorModel(glitch=(0.02, 0, 0)), GLITCH_SECONDS),
    ],
)
def test_a_fault_returns_in_every_period_but_the_first(model, seconds):
    truth = np.outer(TIMES, VELOCITY)
    reported = read(model, truth, chunks=20)
    periods, phase = np.divmod(TIMES + 1e-6, FAULT_PERIOD)
    is_due = (periods > 0) & (phase < seconds)
    assert np.array_equal(~np.isclose(reported, truth).all(axis=1), is_due)
    assert np.isnan(reported[is_due]).all() == bool(model.dropout)


@pytest.mark.parametrize("model", [SensorModel(dropout=0.6), SensorModel(freeze=0.6)])
def test_the_last_pose_before_a_dropout_or_a_freeze_is_kept(model):
    sensor = PoseSensor(model, INTERVAL, np.zeros((1, 3)), np.random.default_rng(0))
    sensor.read(np.outer(TIMES[TIMES < FAULT_PERIOD + 0.3], VELOCITY)[None])
    assert sensor.last_seen[0] == pytest.approx((FAULT_PERIOD - INTERVAL) * VELOCITY)


def test_training_measures_a_steady_motion_as_trials_do():
    offset, latency, period = (0.01, -0.02, 0.003, 0.001, 0.05), 0.13, 0.4
    in_trials = read(SensorModel(latency=latency, offset=offset), np.outer(TIMES, VELOCITY))[-1]
    newer, older = torch.tensor(np.outer([TIMES[-1], TIMES[-1] - period], VELOCITY))[:, None]
    model = SensorModel(torch.zeros(1), torch.zeros(1), offset=torch.tensor([offset]))
    in_training = measured_pose(newer, older, torch.tensor([latency / period]), model, torch.ones(1, 3))
    assert in_training[0].numpy() == pytest.approx(in_trials, abs=1e-6)
