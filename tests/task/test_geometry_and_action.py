import math

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from phys2real.task.outline import Outline
from pydantic import ValidationError
from scipy.integrate import solve_ivp

from phys2real.geometry.poses import polar, wrap
from phys2real.task.action import Servo, action_to_target, follow, target_to_action
from phys2real.task.settings import MAX_ROD_SPEED, TaskSettings

SETTINGS = TaskSettings()
WORKSPACE = SETTINGS.workspace


@given(st.floats(-100, 100))
def test_wrapping_keeps_the_direction(angle):
    wrapped = wrap(torch.tensor(angle, dtype=torch.float64)).item()
    assert abs(wrapped) <= math.pi + 1e-12
    assert (math.cos(wrapped), math.sin(wrapped)) == pytest.approx((math.cos(angle), math.sin(angle)), abs=1e-9)


def test_signed_distance_and_normal_agree_with_shapely(obj):
    rng, polygon = np.random.default_rng(0), shapely.Polygon(obj.outline)
    points = rng.uniform(-0.2, 0.2, (4000, 2))
    points[:1000, 1] = rng.choice(np.array(obj.outline)[:, 1], 1000)  # level with a corner, where ray tests slip
    distance, normal = Outline(obj.outline)(torch.tensor(points, dtype=torch.float32))
    sign = np.where(shapely.contains_xy(polygon, points), -1, 1)
    assert distance.numpy() == pytest.approx(sign * polygon.exterior.distance(shapely.points(points)), abs=1e-6)
    assert polygon.exterior.distance(shapely.points(points - (distance[:, None] * normal).numpy())).max() < 1e-6


@given(
    reach=st.floats(WORKSPACE.inner, WORKSPACE.outer),
    bearing=st.floats(-WORKSPACE.half_angle, WORKSPACE.half_angle),
    scale=st.sampled_from([0.0, 0.3, 1.0, 1e6, 1e30]),
)
def test_no_action_leaves_the_workspace_or_exceeds_a_step(reach, bearing, scale):
    rod = polar(torch.tensor(reach), torch.tensor(bearing)).expand(64, 2)
    actions = polar(torch.tensor(scale), torch.linspace(0, math.tau, 64))
    targets = action_to_target(actions, torch.tensor([[0.5, 0.0, 0.7]]), rod, SETTINGS)
    assert all(WORKSPACE.contains(x, y) for x, y in targets.tolist())
    assert (targets - rod).norm(dim=1).max() <= SETTINGS.max_step


def test_an_action_is_a_step_in_the_objects_frame_and_can_be_recovered():
    pose, rod, action = torch.tensor([[0.5, 0, math.pi / 2]]), torch.tensor([[0.4, 0.1]]), torch.tensor([[0.5, 0]])
    target = action_to_target(action, pose, rod, SETTINGS)
    assert target[0].tolist() == pytest.approx([0.4, 0.12], abs=1e-5)
    assert torch.allclose(target_to_action(target, pose, rod, SETTINGS), action, atol=1e-5)


def test_the_rods_path_solves_the_delayed_first_order_equation():
    rod, set_point, velocity, target = np.array([[0.5, 0.0], [0.503, 0.001], [0.06, 0.02], [0.49, 0.03]])
    latency, lag, period = 0.05, 0.07, SETTINGS.period
    turning_point = set_point + velocity * latency

    def slope(time, position):
        late = turning_point + (target - turning_point) * (time - latency) / period
        return ((set_point + velocity * time if time < latency else late) - position) / lag

    servo = Servo(*(torch.tensor(value)[None] for value in (rod, set_point, velocity)))
    path, _ = follow(servo, torch.tensor(target)[None], torch.tensor([latency]), torch.tensor([lag]), SETTINGS)
    expected = solve_ivp(slope, (0, period), rod, t_eval=np.linspace(0, period, 9), rtol=1e-9, atol=1e-10).y.T
    assert path[0].numpy() == pytest.approx(expected, abs=1e-6)


def test_the_rod_never_exceeds_its_speed_limit():
    torch.manual_seed(0)
    servo = Servo(*torch.zeros(3, 256, 2))
    latency, lag = 0.05 * torch.rand(256), 0.01 + 0.06 * torch.rand(256)
    for _ in range(30):
        path, servo = follow(servo, torch.randn(256, 2), latency, lag, SETTINGS)
        assert path.diff(dim=1).norm(dim=-1).max() / (SETTINGS.period / 8) <= MAX_ROD_SPEED * 1.001


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": 5.0}, "exceed the rod's"),
        ({"goal_margin": 0.3}, "no room"),
        ({"randomisation": {"rod_friction": (0.8, 0.2)}}, "lower bound first"),
        ({"randomisation": {"pose_latency": (0, 1)}}, "at most one control period"),
        ({"raet": 1.0}, "Extra inputs"),
    ],
)
def test_impossible_settings_are_refused(options, cause):
    with pytest.raises(ValidationError, match=cause):
        TaskSettings(**options)
