import pytest
import torch
from rsl_rl.runners import OnPolicyRunner

from phys2real import InputError
from phys2real.learning.checkpoint import read_checkpoint
from phys2real.learning.ensemble import pool, solve_least_squares
from phys2real.learning.plan import learner_settings
from phys2real.runs.run import Run
from phys2real.sim.cuda_graphs import EAGER_VARIABLE
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.task.settings import TaskSettings


def students_runner(tblock, num_envs, episode_steps, mini_batches):
    torch.manual_seed(0)
    settings = TaskSettings(window=12)
    cfg = learner_settings("students", settings, iterations=4) | {"save_interval": 1}
    cfg["algorithm"]["num_mini_batches"] = mini_batches
    return OnPolicyRunner(PlanarEnv(PushTask(tblock, settings, num_envs, "cpu", seed=0), episode_steps), cfg)


def with_teacher(runner):
    runner.alg.load(read_checkpoint(Run.open("tblock").final_checkpoint("teacher")), None, strict=True)
    return runner


def test_the_sweep_solves_regularised_least_squares():
    torch.manual_seed(0)
    rows, precision = torch.randn(9, 5, dtype=torch.float64), torch.rand(4, dtype=torch.float64) + 0.1
    left, right = torch.cat([rows[:, :4], precision.sqrt().diag()]), torch.cat([rows[:, 4], rows.new_zeros(4)])
    expected = torch.linalg.lstsq(left, right).solution
    solution, covariance, misfit = solve_least_squares((rows.T @ rows)[None, ..., None], precision[None, :, None])
    assert torch.allclose(solution.squeeze(), expected)
    assert torch.allclose(covariance.squeeze(), torch.linalg.inv(left.T @ left))
    assert torch.allclose(misfit.squeeze(), (left @ expected - right).square().sum())


def test_pooling_gives_the_moments_of_the_mixture():
    torch.manual_seed(0)
    means, variances = torch.randn(10, 1), torch.rand(10, 1)
    samples = means + variances.sqrt() * torch.randn(10, 100_000)
    assert torch.cat(pool(means, variances)).tolist() == pytest.approx(
        [samples.mean().item(), samples.var().item()], abs=0.01
    )


def test_students_refuse_to_learn_without_a_teacher(tblock):
    with pytest.raises(InputError, match="--checkpoint"):
        students_runner(tblock, 2, 10, 1).learn(1)


def test_rollouts_are_steered_by_the_estimate_that_training_scores(monkeypatch, tblock):
    """Across resets and across the seam between two rollouts, and never by the true CoM."""
    monkeypatch.setenv(EAGER_VARIABLE, "1")  # a replay would not call the hook
    runner = with_teacher(students_runner(tblock, num_envs=3, episode_steps=29, mini_batches=1))
    algorithm, told = runner.alg, []
    runner.learn(1, init_at_random_ep_len=True)
    algorithm.policy.teacher.register_forward_pre_hook(lambda _, inputs: told.append(inputs[0]["com"].clone()))
    algorithm.update = dict
    runner.learn(1)

    latest = algorithm.sequences.rows(torch.arange(3, 6).expand(10, 3))
    scored, _ = pool(*algorithm.predict(latest, torch.arange(48)))
    assert torch.allclose(scored.view(3, -1, 2), torch.stack(told, dim=1), atol=2e-3)
    assert (scored - latest.true_com[0].flatten(0, 1)).abs().mean() > 0.1


def test_students_learn_and_differ_while_the_teacher_stays_frozen(tblock):
    runner = with_teacher(students_runner(tblock, num_envs=128, episode_steps=30, mini_batches=25))
    teacher = {name: weight.clone() for name, weight in runner.alg.policy.teacher.state_dict().items()}
    losses, update = [], runner.alg.update
    runner.alg.update = lambda: losses.append(update()) or losses[-1]
    runner.learn(4)
    assert losses[-1]["nll"] < losses[0]["nll"] - 0.1
    assert all(torch.equal(teacher[name], weight) for name, weight in runner.alg.policy.teacher.state_dict().items())
    assert len(runner.alg.policy.ensemble.prior_mean[:, 1, 0].unique()) == 10
