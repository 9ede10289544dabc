import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from phys2real.sim.servo import Servo, ServoModel, ServoState, follow

PERIOD = 0.4
MAX_STEP = 0.04
TIMES = np.linspace(0, PERIOD, 9)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_the_pushers_path_solves_the_delayed_first_order_equation(array):
    pusher, set_point, velocity, target = np.array([[0.5, 0.0], [0.503, 0.001], [0.06, 0.02], [0.49, 0.03]])
    latency, lag = 0.05, 0.07
    turning_point = set_point + velocity * latency

    def slope(time, position):
        late = turning_point + (target - turning_point) * (time - latency) / PERIOD
        return ((set_point + velocity * time if time < latency else late) - position) / lag

    state = ServoState(*(array(value)[None] for value in (pusher, set_point, velocity)))
    model = ServoModel(array([latency]), array([lag]), MAX_STEP)
    path, _ = follow(state, array(target)[None], model, PERIOD, array(TIMES))
    expected = solve_ivp(slope, (0, PERIOD), pusher, t_eval=TIMES, rtol=1e-9, atol=1e-10).y.T
    assert np.asarray(path[0]) == pytest.approx(expected, abs=1e-6)


def test_trials_and_training_move_the_pusher_alike_and_within_its_speed_limit():
    random = np.random.default_rng(0)
    latency, lag = random.uniform(0, 0.05, 64), random.uniform(0.01, 0.07, 64)
    in_trials = Servo(ServoModel(latency, lag, MAX_STEP), PERIOD, np.zeros((64, 2)), random)
    state = ServoState(*torch.zeros(3, 64, 2, dtype=torch.float64))
    model = ServoModel(torch.tensor(latency), torch.tensor(lag), MAX_STEP)
    for target in random.normal(0, 0.05, (30, 64, 2)):
        path = in_trials.path_to(target, TIMES)
        in_training, state = follow(state, torch.tensor(target), model, PERIOD, torch.tensor(TIMES))
        assert path == pytest.approx(in_training.numpy(), abs=1e-9)
        assert np.linalg.norm(np.diff(path, axis=1), axis=-1).max() <= 1.001 * MAX_STEP / 8


def test_the_pusher_waits_at_its_target_when_the_next_one_is_late():
    servo = Servo(ServoModel(0.05, 0.02, MAX_STEP), PERIOD, np.zeros((1, 2)), np.random.default_rng(0))
    target = np.array([[0.03, 0.0]])
    for _ in range(2):
        path = servo.path_to(target, 3 * TIMES)
        assert path[0, :, 0].max() <= 0.03 + 1e-9
        assert path[:, -1] == pytest.approx(target)


def test_jitter_delays_each_command_by_up_to_its_size():
    model = ServoModel(latency=0.05, lag=1e-6, max_step=MAX_STEP, latency_jitter=0.1)
    servo = Servo(model, PERIOD, np.zeros((500, 2)), np.random.default_rng(0))
    travelled = servo.path_to(np.tile([0.04, 0.0], (500, 1)), TIMES)[:, -1, 0]
    delays = PERIOD - travelled / (0.04 / PERIOD)
    assert (delays.min(), delays.max()) == pytest.approx((0.05, 0.15), abs=0.003)
