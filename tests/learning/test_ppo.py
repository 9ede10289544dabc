import math

import pytest
import torch
from rsl_rl.algorithms import PPO
from rsl_rl.models import MLPModel
from rsl_rl.modules import MLP
from rsl_rl.runners import OnPolicyRunner
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict

from phys2real.learning import ppo
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.muon import Muon, orthogonalise
from phys2real.learning.networks import MirrorMLP
from phys2real.learning.plan import learner_settings
from phys2real.runs.run import Run
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.settings import Randomisation, TaskSettings

EXACT = TaskSettings(randomisation=Randomisation(position_noise=(0, 0), yaw_noise=(0, 0)))


def teacher(obj, num_envs, iterations=10, **noise):
    torch.manual_seed(0)
    env = PlanarEnv(PushTask(obj, EXACT, num_envs, "cpu", seed=0), EXACT.episode_steps)
    cfg = learner_settings("teacher", EXACT, iterations) | {"save_interval": iterations}
    cfg["actor"]["distribution_cfg"] |= noise
    return OnPolicyRunner(env, cfg)


def signs_of(env, group):
    return torch.tensor(
        [sign for term, size in env.layout[group] for sign in getattr(term, "mirror_signs", [1] * size)]
    )


def test_a_released_network_keeps_its_own_frame_whatever_the_task_declares(tblock, released):
    run = Run.open(released / "finished-run")
    runner = teacher(tblock, 64)
    actor, obs = runner.alg.actor, runner.env.get_observations()
    weights = read_checkpoint(run.final_checkpoint("teacher"))["actor_state_dict"]
    assert torch.equal(actor.mlp.input_flips, weights["mlp.input_flips"])
    actor.load_state_dict(weights)

    features = torch.cat([obs["policy"], obs["com"], torch.ones(64, 1)], dim=1)
    is_left = runner.env.state.rod_in_object[:, :1] < 0
    expected = actor.mlp.in_own_frame(torch.where(is_left & (weights["mlp.input_flips"] > 0), -features, features))
    assert torch.allclose(actor(obs), torch.where(is_left, torch.tensor([-1.0, 1.0]), 1.0) * expected, atol=1e-5)


def test_the_networks_frame_has_the_normal_along_y_and_a_turn_to_the_left(tblock):
    runner = teacher(tblock, 256)
    mlp, state, obs = runner.alg.actor.mlp, runner.env.state, runner.env.get_observations()
    inputs, frame = mlp.to_own_frame(torch.cat([obs["policy"], obs["com"]], dim=1))
    outwards = mlp.from_own_frame(torch.tensor([[0.0, 1.0]]).expand(256, 2), frame)
    assert torch.allclose(outwards, state.normal, atol=1e-5)
    assert torch.allclose(mlp.from_own_frame(inputs[:, -3:-1], frame), obs["com"], atol=1e-5)
    assert (inputs[state.goal_angle > 0.5, 2] > 0.9).all()


@pytest.mark.parametrize("shape", [(128, 32), (32, 128), (10, 18, 32)])
def test_orthogonalising_approaches_the_polar_factor(shape):
    torch.manual_seed(0)
    matrices = 1e-3 * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    scales = left.mT @ orthogonalise(matrices) @ right.mT
    diagonal = scales.diagonal(dim1=-2, dim2=-1)
    assert torch.allclose(scales, diagonal.diag_embed(), atol=1e-3)
    assert 0.6 < diagonal.min() < diagonal.max() < 1.21


def test_matrices_move_as_under_torchs_muon_and_the_rest_as_under_adam():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(24, 16, requires_grad=True), torch.zeros(24, requires_grad=True)] for _ in range(2))
    optimisers = [
        Muon(ours, ours[:1]),
        torch.optim.Muon(theirs[:1], lr=1.5e-3, momentum=0.9, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[1:], betas=(0.9, 0.99)),
    ]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours[0] - theirs[0]).norm() < 0.05 * theirs[0].norm()  # torch's multiplies in bfloat16
    assert torch.allclose(ours[1], theirs[1])


def test_the_declared_features_are_those_that_change_sign_in_a_mirrored_world(tblock):
    """The world is reflected in the plane y = 0, through the robot's base; the T-block is its own mirror image."""
    envs = [PlanarEnv(PushTask(tblock, EXACT, 64, "cpu", seed=0), 99) for _ in range(2)]
    envs[0].task.script, envs[1].task.script = (envs[0].task.conditions.rows(torch.arange(64)) for _ in range(2))
    mirrored = envs[1].task.script
    for pose in (mirrored.start, mirrored.goal):
        pose[:, 1], pose[:, 2] = -pose[:, 1], math.pi - pose[:, 2]
    mirrored.rod_start[:, 1] *= -1
    mirrored.com[:, 0] *= -1

    for env in envs:
        env.reset()
        for _ in range(5):
            env.step(-20 * env.state.rod_in_object)  # straight at the object
    plain, reflected = (env.get_observations().exclude("transition") for env in envs)
    for group, values in plain.items():
        signs = signs_of(envs[0], group)
        assert (values * signs - reflected[group]).abs().median(dim=0).values.max() < 0.01, group


def test_a_policy_that_ignores_the_side_answers_a_mirror_image_with_a_mirrored_action(tblock):
    runner = teacher(tblock, 32)
    actor, obs = runner.alg.actor, runner.env.get_observations()
    reflected = obs.clone()
    for group in ("policy", "com"):
        reflected[group] *= signs_of(runner.env, group)
    flip = torch.tensor([-1.0, 1.0])
    assert not torch.allclose(actor(obs), actor(reflected) * flip)
    actor.mlp[0].weight.data[:, -1] = 0.0
    assert torch.allclose(actor(obs), actor(reflected) * flip)


def test_weights_of_a_plain_mlp_still_give_its_actions():
    plain, ours, features = (
        MLP(31, 2, [128, 128], "relu"),
        MirrorMLP(31, [128, 128], "relu", 2),
        torch.randn(64, 31),
    )
    ours.load_state_dict(plain.state_dict())
    assert torch.allclose(ours(features), plain(features), atol=1e-6)


def test_the_returns_and_the_gradient_are_those_of_rsl_rls_own_ppo(tblock, monkeypatch):
    """rsl-rl gets our networks with no frame of their own, and our rollout as they saw it."""
    monkeypatch.setattr(ppo, "product_dtype", lambda _: torch.float32)
    runner = teacher(tblock, 32, init_std=0.9, learn_std=True)
    ours, rollout = runner.alg, runner.alg.rollout
    ours.update = dict
    runner.learn(1, init_at_random_ep_len=True)
    assert rollout.time_outs.any()

    def as_obs(actor_inputs, critic_inputs):
        return TensorDict(actor=actor_inputs, critic=critic_inputs, batch_size=[32])

    first = as_obs(rollout.actor_inputs[0], rollout.critic_inputs[0])
    models = []
    for role, outputs in (("actor", 2), ("critic", 1)):
        gaussian = {"class_name": "GaussianDistribution", "std_type": "log"} if role == "actor" else None
        models.append(MLPModel(first, {role: [role]}, role, outputs, [128, 128], "relu", distribution_cfg=gaussian))
        models[-1].load_state_dict(getattr(ours, role).state_dict(), strict=False)
    options = {name: getattr(ours, name) for name in ("entropy_coef", "clip_param", "gamma", "lam")}
    storage = RolloutStorage("rl", 32, 12, first, [2])
    theirs = PPO(*models, storage, 1, 1, use_clipped_value_loss=False, schedule="fixed", **options)
    with torch.no_grad():
        for step in range(12):
            obs = as_obs(rollout.actor_inputs[step], rollout.critic_inputs[step])
            theirs.act(obs)
            theirs.transition.actions = rollout.actions[step]
            theirs.transition.actions_log_prob = theirs.actor.get_output_log_prob(rollout.actions[step])
            theirs.process_env_step(
                obs, rollout.rewards[step], rollout.dones[step], {"time_outs": rollout.time_outs[step]}
            )
        last, _ = ours.critic.mlp.to_own_frame(ours.critic.get_latent(runner.env.get_observations()))
        theirs.compute_returns(as_obs(rollout.actor_inputs[0], last))
        for mine, other in zip(ours.actor.mlp.parameters(), theirs.actor.mlp.parameters(), strict=True):
            other.copy_(mine.add_(0.05 * torch.randn_like(mine)))  # so that some ratios are clipped
    for name, expected in {
        "log_probs": storage.actions_log_prob,
        "returns": storage.returns,
        "advantages": storage.advantages,
    }.items():
        assert torch.allclose(getattr(rollout, name), expected[..., 0], atol=1e-4), name

    monkeypatch.setattr(Muon, "step", lambda _: None)
    ppo.MuonPPO.update(ours), theirs.update()
    for role in ("actor", "critic"):
        for mine, other in zip(*(getattr(side, role).parameters() for side in (ours, theirs)), strict=True):
            assert torch.allclose(mine.grad, other.grad, atol=1e-5, rtol=1e-3)
            assert mine.grad.any()


def test_the_second_core_changes_nothing(tblock):
    weights = []
    for has_second_core in (True, False):
        runner = teacher(tblock, 512)
        runner.alg.second_core = runner.alg.second_core if has_second_core else None
        runner.learn(2)
        weights.append([*runner.alg.actor.parameters(), *runner.alg.critic.parameters()])
    assert all(map(torch.equal, *weights))
