from dataclasses import fields

import numpy as np
import pytest
import shapely
import torch
from phys2real.task.observation import COM_SCALE
from phys2real.task.outline import Outline
from phys2real.task.reward import reward_terms, room_needed
from scipy import stats

from phys2real.engines.planar import PlanarEnv
from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import pose_error, to_object_frame
from phys2real.task.conditions import MIN_ROD_GAP, Sampler, inertia_about_com
from phys2real.task.settings import ROD_RADIUS, Randomisation, TaskSettings
from phys2real.task.task import PushTask

SETTINGS = TaskSettings()
EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0), pose_latency=(0, 0)))


def draw(obj, count):
    return Sampler(obj, SETTINGS, torch.Generator().manual_seed(0)).draw(count)


def test_episodes_start_in_reach_with_the_rod_clear_of_the_object(obj):
    drawn = draw(obj, 20_000)
    assert all(SETTINGS.goal_area.contains(x, y, 1e-6) for x, y, _ in torch.cat([drawn.start, drawn.goal]).tolist())
    assert all(SETTINGS.workspace.contains(x, y) for x, y in drawn.rod_start.tolist())
    rods = shapely.points(to_object_frame(drawn.rod_start, drawn.start).numpy())
    assert shapely.Polygon(obj.outline).distance(rods).min() >= ROD_RADIUS + MIN_ROD_GAP - 1e-6


def test_the_tblocks_com_is_uniform_over_the_papers_range(tblock):
    x, y = draw(tblock, 5000).com.T.numpy()
    assert stats.kstest(x, stats.uniform(-0.03, 0.06).cdf).pvalue > 0.01
    assert stats.kstest(y, stats.uniform(-0.035, 0.11).cdf).pvalue > 0.01


def test_inertia_matches_a_cloud_of_point_masses(tblock):
    grid = np.mgrid[-0.0995:0.1:0.001, -0.0995:0.1:0.001, 0.001:0.04:0.002].reshape(3, -1).T
    body = grid[shapely.contains_xy(shapely.Polygon(tblock.outline), grid[:, :2])]
    points = np.vstack([body, (0.03, 0.08, 0.02)])
    masses = 0.343 * np.append(np.full(len(body), 0.6 / len(body)), 0.4)
    com = np.average(points, axis=0, weights=masses)
    spread = (masses[:, None] * (points - com)).T @ (points - com)
    inertia = inertia_about_com(tblock, torch.tensor([0.343]), torch.tensor(com[None, :2]))[0]
    assert inertia.numpy() == pytest.approx(np.trace(spread) * np.eye(3) - spread, abs=1e-6)


def test_every_drawn_inertia_could_belong_to_a_real_body(obj):
    drawn = draw(obj, 2000)
    low, middle, high = torch.linalg.eigvalsh(inertia_about_com(obj, drawn.mass, drawn.com)).T
    assert (low > 0).all()
    assert (low + middle > high).all()


def test_a_reset_redraws_everything_for_its_environments_and_nothing_for_others(tblock):
    settings = TaskSettings(randomisation={"offset": ([-0.01] * 5, [0.01] * 5)})
    env = PlanarEnv(PushTask(tblock, settings, 4, "cpu", seed=0), episode_steps=5)
    before = env.task.conditions.rows(torch.arange(4))
    env.episode_length_buf[1] = 4
    obs, _, dones, extras = env.step(torch.ones(4, 2))
    assert dones.tolist() == [0, 1, 0, 0] == extras["time_outs"].tolist()
    for field in fields(before):
        changed = getattr(before, field.name) != getattr(env.task.conditions, field.name)
        assert changed.reshape(4, -1).all(dim=1).tolist() == [False, True, False, False], field.name
    assert torch.equal(obs["com"], env.task.conditions.com / COM_SCALE)
    assert obs["transition"].any(dim=1).tolist() == [True, False, True, True]


def test_a_step_leaves_earlier_observations_alone(tblock):
    env = PlanarEnv(PushTask(tblock, SETTINGS, 8, "cpu", seed=0), episode_steps=1)
    first = env.get_observations()
    copy = first.clone()
    env.step(torch.ones(8, 2))
    assert (first == copy).all()


def test_phase_one_and_a_half_tells_a_com_with_an_error_that_lasts_the_episode(tblock):
    env = PlanarEnv(PushTask(tblock, SETTINGS, 2000, "cpu", seed=0, com_noise=0.015), episode_steps=9)
    first, second = env.get_observations(), env.step(torch.ones(2000, 2))[0]
    assert torch.equal(first["com"], second["com"])
    assert (COM_SCALE * (first["com"] - first["true_com"])).std().item() == pytest.approx(0.015, rel=0.05)


def test_the_tracked_pose_is_late_and_noisy_by_the_drawn_amounts(tblock):
    ranges = Randomisation(position_noise=(0.001, 0.001), yaw_noise=(0.01, 0.01), pose_latency=(0.04, 0.04))
    task = PushTask(tblock, TaskSettings(randomisation=ranges), 4000, "cpu", seed=0)
    task.reset(torch.arange(4000))
    task.advance(task.object_pose + torch.tensor([0.04, 0.0, 0.0]), task.conditions.rod_start)
    error = task.frame[:, :3] - task.object_pose
    assert error.mean(dim=0).tolist() == pytest.approx([-0.004, 0, 0], abs=4e-4)
    assert error.std(dim=0).tolist() == pytest.approx([0.001, 0.001, 0.01], rel=0.05)


def test_the_true_parameters_satisfy_the_students_torque_equation(tblock):
    torch.manual_seed(0)
    env = PlanarEnv(PushTask(tblock, EXACT, 512, "cpu", seed=0), episode_steps=99)
    task = env.task
    for _ in range(20):
        towards = -to_object_frame(task.frame[:, 3:5], task.object_pose)
        equation = env.step(0.5 * towards / towards.norm(dim=1, keepdim=True))[0]["transition"]
    com, radius = task.conditions.com / COM_SCALE, task.conditions.support_radius / COM_SCALE
    left = (equation[:, :2] * com).sum(dim=1) + equation[:, 2] * (radius**2 + com.square().sum(dim=1))
    assert (left - equation[:, 4]).abs().median() < 0.1 * equation[:, 4].abs().median()


def test_reward_prefers_progress_and_room_to_work(tblock):
    observer, goal = PushTask(tblock, SETTINGS, 1, "cpu", seed=0).observer, torch.tensor([[0.5, 0.0, 0.0]] * 3)
    before, after = goal - torch.tensor([0.05, 0, 0]), goal - torch.tensor([[0, 0, 0], [0.05, 0, 0], [0.15, 0, 0]])
    rod = after[:, :2] + torch.tensor([0.04, 0.0])
    old_errors, errors = (columns(*pose_error(pose, goal)) for pose in (before, after))
    terms = reward_terms(observer, old_errors, errors, after, rod, room_needed(observer, goal))
    assert terms["progress"].sign().tolist() == [1, 0, -1]
    assert terms["at_goal"][0] > terms["at_goal"][1] > terms["at_goal"][2]
    assert terms["keep_room"].sign().tolist() == [0, 0, -1]


def test_the_task_makes_no_tensor_on_the_default_device(tblock):
    """Stands in for CUDA: a tensor made without naming the device would land on `meta` and fail to combine."""
    env = PlanarEnv(PushTask(tblock, SETTINGS, 4, "cpu", seed=0), episode_steps=1)
    actions = torch.ones(4, 2)
    with torch.device("meta"):
        obs, reward, _, _ = env.step(actions)
        inertia = inertia_about_com(tblock, env.task.conditions.mass, env.task.conditions.com)
    assert all(tensor.isfinite().all() for tensor in (*obs.values(), reward, inertia))


def test_the_wrist_starts_clear_of_an_object_that_is_taller_than_the_rod(tblock):
    tall = tblock.model_copy(update={"height": 0.2})
    drawn = Sampler(tall, TaskSettings(), torch.Generator().manual_seed(0)).draw(2000)
    assert Outline(tall.outline)(to_object_frame(drawn.rod_start, drawn.start))[0].min() > 0.14
