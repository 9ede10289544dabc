import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from phys2real.sim.servo import ServoState, follow
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings

SETTINGS = TaskSettings()


def test_the_rods_path_solves_the_delayed_first_order_equation():
    rod, set_point, velocity, target = np.array([[0.5, 0.0], [0.503, 0.001], [0.06, 0.02], [0.49, 0.03]])
    latency, lag, period = 0.05, 0.07, SETTINGS.period
    turning_point = set_point + velocity * latency

    def slope(time, position):
        late = turning_point + (target - turning_point) * (time - latency) / period
        return ((set_point + velocity * time if time < latency else late) - position) / lag

    servo = ServoState(*(torch.tensor(value)[None] for value in (rod, set_point, velocity)))
    path, _ = follow(
        servo,
        torch.tensor(target)[None],
        torch.tensor([latency]),
        torch.tensor([lag]),
        SETTINGS.period,
        SETTINGS.max_step,
    )
    expected = solve_ivp(slope, (0, period), rod, t_eval=np.linspace(0, period, 9), rtol=1e-9, atol=1e-10).y.T
    assert path[0].numpy() == pytest.approx(expected, abs=1e-6)


def test_the_rod_never_exceeds_its_speed_limit():
    torch.manual_seed(0)
    servo = ServoState(*torch.zeros(3, 256, 2))
    latency, lag = 0.05 * torch.rand(256), 0.01 + 0.06 * torch.rand(256)
    for _ in range(30):
        path, servo = follow(servo, torch.randn(256, 2), latency, lag, SETTINGS.period, SETTINGS.max_step)
        assert path.diff(dim=1).norm(dim=-1).max() / (SETTINGS.period / 8) <= MAX_ROD_SPEED * 1.001
