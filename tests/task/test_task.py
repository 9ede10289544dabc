from dataclasses import fields

import numpy as np
import pytest
import shapely
import torch
from scipy import stats

from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import to_object_frame
from phys2real.objects.feet import ELLIPSOID
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.action import action_to_target, target_to_action
from phys2real.task.environments import MIN_ROD_GAP
from phys2real.task.observations import COM_SCALE
from phys2real.task.sampling import Sampler, Solids
from phys2real.task.settings import Randomisation, TaskSettings
from phys2real.task.state import Conditions
from phys2real.task.terms import GROUPS, reward_terms

SETTINGS = TaskSettings()
EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0), pose_latency=(0, 0)))


def draw(obj, count):
    return Sampler(obj, SETTINGS, torch.Generator().manual_seed(0)).draw(count)


@pytest.mark.parametrize(
    "settings", [SETTINGS, TaskSettings(pusher={"radius": 0.025}, workspace={"inner": 0.33, "outer": 0.7})]
)
def test_episodes_start_in_reach_with_the_rod_clear_of_the_object(obj, settings):
    drawn = Sampler(obj, settings, torch.Generator().manual_seed(0)).draw(5000)
    assert all(settings.goal_area.contains(x, y, 1e-6) for x, y, _ in torch.cat([drawn.start, drawn.goal]).tolist())
    assert all(settings.workspace.contains(x, y) for x, y in drawn.rod_start.tolist())
    rods = shapely.points(to_object_frame(drawn.rod_start, drawn.start).numpy())
    assert shapely.Polygon(obj.outline).distance(rods).min() >= settings.pusher.radius + MIN_ROD_GAP - 1e-6


def test_starts_and_goals_keep_to_their_own_ranges(tblock):
    goals = {"reach": (0.6, 0.6), "bearing": (-0.5, -0.5), "yaw": (1, 1)}
    settings = TaskSettings(starts={"bearing": (0.3, 0.6)}, goals=goals, near_start_share=0.25)
    drawn = Sampler(tblock, settings, torch.Generator().manual_seed(0)).draw(4000)
    assert torch.allclose(drawn.goal, torch.tensor([0.6 * np.cos(0.5), -0.6 * np.sin(0.5), 1]).float())
    bearing = torch.atan2(drawn.start[:, 1], drawn.start[:, 0])
    assert ((bearing > 0.299) & (bearing < 0.601)).float().mean() == pytest.approx(0.75, abs=0.03)
    assert (bearing < -0.2).float().mean() == pytest.approx(0.25, abs=0.03)


def test_the_terms_give_the_released_features_and_reward(tblock, released):
    stored = {name: torch.tensor(values) for name, values in np.load(released / "task-steps.npz").items()}
    env = PlanarEnv(PushTask(tblock, TaskSettings(rate=2, max_step=0.03), 48, "cpu"), episode_steps=99)
    stored |= {"conditions_feet": torch.tensor(ELLIPSOID).expand(48, -1, -1), "conditions_rod_creep": torch.zeros(48)}
    env.task.script = Conditions(**{field.name: stored[f"conditions_{field.name}"] for field in fields(Conditions)})
    env.reset()
    for action in stored["actions"]:
        obs, reward, _, _ = env.step(action)
    for found, expected in [(reward, stored["reward"]), *((obs[group], stored[f"obs_{group}"]) for group in GROUPS)]:
        assert (found - expected).abs().quantile(0.99) < 1e-3


def test_an_action_is_a_step_in_the_objects_frame_and_can_be_recovered(tblock):
    task, action = PushTask(tblock, EXACT, 1, "cpu"), torch.tensor([[0.5, 0]])
    state = task.state(torch.tensor([[0.5, 0, np.pi / 2]]), torch.tensor([[0.4, 0.1]]))
    target = action_to_target(action, task.scene, state)
    assert target[0].tolist() == pytest.approx([0.4, 0.12], abs=1e-5)
    assert torch.allclose(target_to_action(target, state), action, atol=1e-4)
    assert action_to_target(1e30 * action, task.scene, state)[0].tolist() == pytest.approx([0.4, 0.14], abs=1e-5)


def test_a_replayed_step_equals_an_eager_one_whichever_episodes_end(tblock):
    settings = TaskSettings(twin={"correction": (0.01, 0, 0, 0, 0)})
    eager, recorded = (PlanarEnv(PushTask(tblock, settings, 8, "cpu"), episode_steps=9) for _ in range(2))
    eager.graphed_step.problem = "it is the reference"
    for step in range(40):
        actions = torch.randn(8, 2)
        outcomes = []
        for env in (eager, recorded):
            if step == 20:  # rsl-rl assigns ages, and a curriculum the noise
                env.episode_length_buf = torch.arange(8)
                env.task.com_noise = 0.01
            obs, reward, dones, extras = env.step(actions)
            outcomes.append([*obs.values(), reward, dones, *extras["goal_metrics"].values(), env.state.truth.pose])
        assert all(map(torch.equal, *outcomes))
    assert recorded.graphed_step.is_replaying


def test_no_table_meets_the_same_episode_twice(tblock):
    env = PlanarEnv(PushTask(tblock, SETTINGS, 6, "cpu"), episode_steps=3, groups=())
    env.episode_length_buf = torch.arange(6) % 3
    masses, episodes = set(env.task.conditions.mass.tolist()), 6
    for _ in range(12):
        episodes += env.step(torch.zeros(6, 2))[2].sum()
        masses |= set(env.task.conditions.mass.tolist())
    assert len(masses) == episodes == 30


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
    inertia = Solids.of([tblock]).inertia_about_com(torch.tensor([0.343]), torch.tensor(com[None, :2]))[0]
    assert inertia.numpy() == pytest.approx(np.trace(spread) * np.eye(3) - spread, abs=1e-6)


def test_every_drawn_inertia_could_belong_to_a_real_body(obj):
    drawn = draw(obj, 2000)
    low, middle, high = torch.linalg.eigvalsh(Solids.of([obj]).inertia_about_com(drawn.mass, drawn.com)).T
    assert (low > 0).all()
    assert (low + middle > high).all()


def test_a_reset_redraws_everything_for_its_environments_and_nothing_for_others(tblock):
    settings = TaskSettings(randomisation={"offset": ([-0.01] * 5, [0.01] * 5), "feet_share": 1, "rod_creep": (0, 1)})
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
    start, rod = task.conditions.start, task.conditions.rod_start
    task.command(task.state(start, rod), torch.zeros(4000, 2))
    state = task.state(start + torch.tensor([0.04, 0.0, 0.0]), rod)
    error = state.frame.object_pose - state.truth.pose
    assert error.mean(dim=0).tolist() == pytest.approx([-0.004, 0, 0], abs=4e-4)
    assert error.std(dim=0).tolist() == pytest.approx([0.001, 0.001, 0.01], rel=0.05)


def test_the_true_parameters_satisfy_the_students_torque_equation(tblock):
    torch.manual_seed(0)
    on_ellipsoids = EXACT.model_copy(update={"randomisation": EXACT.randomisation.model_copy(update={"feet_share": 0})})
    env = PlanarEnv(PushTask(tblock, on_ellipsoids, 512, "cpu", seed=0), episode_steps=99)
    task = env.task
    for _ in range(20):
        towards = -env.state.truth.rod_in_object
        equation = env.step(0.5 * towards / towards.norm(dim=1, keepdim=True))[0]["transition"]
    com, radius = task.conditions.com / COM_SCALE, task.conditions.support_radius / COM_SCALE
    left = (equation[:, :2] * com).sum(dim=1) + equation[:, 2] * (radius**2 + com.square().sum(dim=1))
    assert (left - equation[:, 4]).abs().median() < 0.1 * equation[:, 4].abs().median()


def test_reward_prefers_progress_and_room_to_work(tblock):
    task = PushTask(tblock, SETTINGS, 3, "cpu")
    goal = task.conditions.goal.copy_(torch.tensor([0.5, 0.0, 0.0]))
    before, after = goal - torch.tensor([0.05, 0, 0]), goal - torch.tensor([[0, 0, 0], [0.05, 0, 0], [0.15, 0, 0]])
    rod = after[:, :2] + torch.tensor([0.04, 0.0])
    task.command(task.state(before, rod), torch.zeros(3, 2))
    terms = {term.name: term(task.scene, task.state(after, rod)) for term in reward_terms(SETTINGS)}
    assert terms["progress"].sign().tolist() == [1, 0, -1]
    assert terms["success"].tolist() == [0.25, 0, 0]
    assert terms["nearness"][0] > terms["nearness"][1] > terms["nearness"][2]
    assert terms["object_crowding"].sign().tolist() == [0, 0, -1]


def test_the_task_makes_no_tensor_on_the_default_device(tblock):
    """Stands in for CUDA: a tensor made without naming the device would land on `meta` and fail to combine."""
    env = PlanarEnv(PushTask(tblock, SETTINGS, 4, "cpu", seed=0), episode_steps=1)
    actions = torch.ones(4, 2)
    with torch.device("meta"):
        obs, reward, _, _ = env.step(actions)
        inertia = Solids.of([tblock]).inertia_about_com(env.task.conditions.mass, env.task.conditions.com)
    assert all(tensor.isfinite().all() for tensor in (*obs.values(), reward, inertia))


def test_the_wrist_starts_clear_of_an_object_that_is_taller_than_the_rod(tblock):
    tall = tblock.model_copy(update={"height": 0.2})
    drawn = Sampler(tall, TaskSettings(), torch.Generator().manual_seed(0)).draw(2000)
    assert (
        signed_distance(torch.tensor(tall.outline), to_object_frame(drawn.rod_start, drawn.start)).distance.min() > 0.14
    )
