"""Measuring whether a device gives the CPU's results, and whether captured graphs give those of eager execution.

The tests assert on these measurements, and `scripts/check_gpu` reports them.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import NamedTuple
from unittest.mock import patch

import torch
from rsl_rl.runners import OnPolicyRunner
from torch import Tensor

from phys2real.learning.checkpoint import ensemble_from, read_actor, read_checkpoint
from phys2real.learning.plan import learner_settings
from phys2real.objects.shapes import generate_shapes
from phys2real.runs.info import Learner
from phys2real.runs.run import Run
from phys2real.sim.cuda_graphs import EAGER_VARIABLE, STARTING_CALLS
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.sim.profiling import LaunchCounter, LaunchCounts, wall_time
from phys2real.sim.tracing import tensors_in
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Conditions

MAX_PARITY_GAP = 0.01
"""The most by which nine in ten environments may differ in any value. In the rest, rounding may change a contact."""
MIN_MOVED_SHARE = 0.3
"""A comparison says little unless the object was pushed in this share of the environments."""
MAX_WEIGHT_GAP = 0.02
"""The largest acceptable `GraphComparison.weight_gap` on a GPU, which may sum in any order."""
EPISODE_STEPS = 9
"""Episodes are this short so that every environment is reset many times."""
TRAINING_CASES: tuple[tuple[str, Learner], ...] = (
    ("tblock", "teacher"),
    ("tblock", "students"),
    ("any", "teacher"),
    ("any", "students"),
)


class Parity(NamedTuple):
    """How far a device's results are from the CPU's."""

    gap: float
    """The 90th percentile, over the environments, of the largest difference in any feature, reward or estimate."""
    moved_share: float
    """The share of the environments in which the object was pushed."""


def parity(name: str, device: str, num_envs: int = 256) -> Parity:
    """Run a shipped teacher for a few steps and across a reset, with no sensor noise, on the CPU and on a device.

    Args:
        name: The shipped run.
        device: The device to compare with the CPU.
        num_envs: The number of environments.
    """
    run = Run.open(name)
    exact = run.settings.randomisation.model_copy(update={"position_noise": (0, 0), "yaw_noise": (0, 0)})
    settings = run.settings.model_copy(update={"randomisation": exact})
    script = _task(run, settings, num_envs, "cpu").conditions
    expected, moved_share = _closed_loop(run, settings, script, "cpu")
    found, _ = _closed_loop(run, settings, script, device)
    return Parity(float((expected - found).abs().amax(dim=1).quantile(0.9)), moved_share)


def _task(run: Run, settings: TaskSettings, num_envs: int, device: str) -> PushTask:
    objects = generate_shapes(32, seed=0) if run.info.takes_any_object else run.obj
    return PushTask(objects, settings, num_envs, device)


@torch.no_grad()
def _closed_loop(run: Run, settings: TaskSettings, script: Conditions, device: str) -> tuple[Tensor, float]:
    """The final observations, rewards and ensemble estimates as one tensor (n, k), and the share of moved objects."""
    env = PlanarEnv(_task(run, settings, len(script.start), device), EPISODE_STEPS)
    env.task.script = script.to(device)
    actor = read_actor(run, "teacher").to(device)
    ensemble = ensemble_from(read_checkpoint(run.final_checkpoint("students"))["ensemble_state_dict"]).to(device)
    obs, _ = env.reset()
    env.episode_length_buf[::2] = 4
    for _ in range(EPISODE_STEPS - 1):
        obs, reward, _, _ = env.step(actor(torch.cat([obs["policy"], obs["com"]], dim=1)))
    has_moved = (env.state.truth.pose != env.task.conditions.start).any(dim=1)
    estimate, _ = ensemble.estimate(obs["transition"][:, None])
    values = torch.cat(tensors_in([obs.to_dict(), reward[:, None], estimate]), dim=1)
    return values.cpu(), float(has_moved.float().mean())


class IterationCost(NamedTuple):
    """The cost of one training iteration."""

    seconds: float
    counts: LaunchCounts


class GraphComparison(NamedTuple):
    """The same short training with graph capture and without."""

    eager: IterationCost
    graphed: IterationCost
    weight_gap: float
    """The distance between the two sets of weights, as a share of how far the eager training moved its own."""
    fallbacks: list[str]
    """A message for each function that could not be captured."""


def compare_with_eager(name: str, learner: Learner, num_envs: int, device: str) -> GraphComparison:
    """Train with graph capture and without, until every graph has been replayed. Then time and count an iteration.

    Args:
        name: The shipped run whose task is used.
        learner: What to train.
        num_envs: The number of environments.
        device: Where to train.
    """
    costs = []
    weights = []
    for is_eager in (True, False):
        with LaunchCounter() as counter, _short_training(name, learner, num_envs, device, is_eager) as runner:
            first_weights = _weights(runner)
            runner.learn(STARTING_CALLS + 1, init_at_random_ep_len=True)
            weights.append(_weights(runner))
            began = wall_time(device)
            with contextlib.nullcontext() if is_eager else _refusing_synchronisation(device):
                runner.learn(1)
            seconds = wall_time(device) - began
            with counter.count() as counts:
                runner.learn(1)
        costs.append(IterationCost(seconds, counts))
    eager_weights, graphed_weights = weights
    gap = (graphed_weights - eager_weights).norm() / (eager_weights - first_weights).norm()
    return GraphComparison(costs[0], costs[1], float(gap), counter.fallen_back)


@contextlib.contextmanager
def _short_training(
    name: str, learner: Learner, num_envs: int, device: str, is_eager: bool
) -> Iterator[OnPolicyRunner]:
    """Yield rsl-rl's own runner with our learner, on the task of a shipped run. It starts the same every time."""
    run = Run.open(name)
    cfg = learner_settings(learner, run.settings, 10, network=run.final_phase("teacher").network)
    cfg |= {"save_interval": 1, "check_for_nan": False, "num_steps_per_env": 8}
    cfg["algorithm"]["num_mini_batches"] = min(4, cfg["algorithm"]["num_mini_batches"])
    with patch.dict(os.environ, {EAGER_VARIABLE: "1" if is_eager else ""}), contextlib.redirect_stdout(io.StringIO()):
        torch.manual_seed(0)
        env = PlanarEnv(_task(run, run.settings, num_envs, device), EPISODE_STEPS)
        runner = OnPolicyRunner(env, cfg, device=device)
        if learner == "students":
            runner.alg.load(read_checkpoint(run.final_checkpoint("teacher")), None, strict=True)
        else:
            runner.alg.second_core = None  # `LaunchCounter` sees only its own thread
        yield runner


@contextlib.contextmanager
def _refusing_synchronisation(device: str) -> Iterator[None]:
    """On a GPU, make torch raise at any synchronisation, including those that `LaunchCounter` does not know of."""
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _weights(runner: OnPolicyRunner) -> Tensor:
    return torch.cat([weight.flatten() for weight in tensors_in(runner.alg.save())]).cpu()
