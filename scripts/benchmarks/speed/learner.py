"""Wall time to a 95% teacher, ours and stock rsl-rl's, and how well our learner uses the processor."""

import contextlib
import copy
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from rsl_rl.runners import OnPolicyRunner
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.trials import RUN, SETTINGS, TEACHER_GROUPS, TRIAL_STEPS, run_standard_trials, wall_time
from phys2real.learning import pipeline
from phys2real.learning.phases import TrainingSession, open_phase
from phys2real.learning.ppo import product_dtype
from phys2real.learning.recipe import Recipe
from phys2real.sim.cuda_graphs import EAGER_VARIABLE
from phys2real.sim.engines import open_engine

SUCCESS_RATE = 0.95
TRIALS = 512
"""A teacher is good enough once it has that rate of success in this many standard trials."""
STOCK_ENVS = 1024
STOCK_ROLLOUT_STEPS = 24
STEPS_BETWEEN_CHECKS = 2 * STOCK_ROLLOUT_STEPS * STOCK_ENVS
MAX_STOCK_ITERATIONS = 600
_MLP = {"class_name": "MLPModel", "hidden_dims": [128, 128], "activation": "relu"}
STOCK: dict[str, Any] = {
    "num_steps_per_env": STOCK_ROLLOUT_STEPS,
    "save_interval": MAX_STOCK_ITERATIONS,
    "check_for_nan": False,
    "obs_groups": {"actor": ["policy", "com"], "critic": ["policy", "true_com", "privileged"]},
    "actor": {**_MLP, "distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": _MLP,
    "algorithm": {
        "class_name": "PPO",
        "num_learning_epochs": 3,
        "num_mini_batches": 8,
        "schedule": "adaptive",
        "learning_rate": 1e-3,
        "desired_kl": 0.02,
        "gamma": 0.97,
        "lam": 0.9,
        "entropy_coef": 0.004,
    },
}
"""The settings of stock rsl-rl's PPO. The rest are its defaults."""


@contextlib.contextmanager
def _ours(seed: int, device: str) -> Iterator[tuple[OnPolicyRunner, int]]:
    """Yield the runner of `phys2real train`'s first phase, with its logs and checkpoints, and its iterations."""
    info = Recipe(engine="planar", seed=seed).plan([RUN.obj], None, None, device != "cpu", {})
    with tempfile.TemporaryDirectory() as folder:
        run = pipeline.create_run(Path(folder, "run"), [RUN.object_folder], info)
        with open_phase(run, 0, 0, TrainingSession(device)) as runner:
            yield runner, info.phases[0].iterations


@contextlib.contextmanager
def _stock(seed: int, device: str, in_our_frame: bool = False) -> Iterator[tuple[OnPolicyRunner, int]]:
    """Yield rsl-rl's own runner, and its most iterations. It gets our environment and every core, and logs nothing.

    Its networks see the observation as it is, or `in_our_frame`, as ours do.
    """
    cfg = copy.deepcopy(STOCK)
    if in_our_frame:
        for role in ("actor", "critic"):
            cfg[role]["class_name"] = "phys2real.learning.networks:MirrorModel"
    opened = open_engine(
        "planar", RUN.object_folder, SETTINGS, STOCK_ENVS, SETTINGS.episode_steps, device, TEACHER_GROUPS
    )
    with opened as env:
        env.task.seed(seed)
        env.reset()
        torch.manual_seed(seed)
        runner = OnPolicyRunner(env, cfg, device=device)
        if in_our_frame:
            runner.alg.actor.use_mirror_of(env)
            runner.alg.critic.use_mirror_of(env)
        yield runner, MAX_STOCK_ITERATIONS


SIDES: dict[str, Callable[[int, str], AbstractContextManager[tuple[OnPolicyRunner, int]]]] = {
    "ours": _ours,
    "stock": _stock,
    "stock_in_our_frame": partial(_stock, in_our_frame=True),
}


def time_to_95(side: str, seed: int, device: str) -> dict[str, Any]:
    """Train a teacher until it is good enough. `seconds` leaves out the checks, and is None if it never is."""
    opened = open_engine("planar", RUN.object_folder, SETTINGS, TRIALS, TRIAL_STEPS + 1, device, ("policy", "com"))
    with opened as trial_env, SIDES[side](seed, device) as (runner, iterations):
        run_standard_trials(trial_env, runner.alg.get_policy(), seed)  # loads the kernel, for either side
        steps_per_iteration = runner.env.num_envs * runner.cfg["num_steps_per_env"]
        check_every = max(1, STEPS_BETWEEN_CHECKS // steps_per_iteration)
        seconds = 0.0
        for done in range(check_every, iterations + 1, check_every):
            began = wall_time(device)
            runner.learn(check_every, init_at_random_ep_len=done == check_every)
            seconds += wall_time(device) - began
            successes = run_standard_trials(trial_env, runner.alg.get_policy(), seed).successes
            is_good_enough = successes >= SUCCESS_RATE * TRIALS
            if is_good_enough:
                break
    return {
        "seed": seed,
        "seconds": seconds if is_good_enough else None,
        "steps": done * steps_per_iteration,
        "successes": successes,
    }


def _peak_flops(device: str) -> float:
    """The operations a second in one large matrix product, at the precision of the learner's."""
    size = 2048
    calls = 5
    matrix = torch.randn(size, size, device=device).to(product_dtype(device))
    seconds = timeit.repeat(lambda: matrix @ matrix, number=calls, repeat=7, timer=lambda: wall_time(device))
    return 2 * size**3 * calls / statistics.median(seconds)


def share_of_peak(device: str) -> dict[str, float]:
    """Compare the operations a second in the matrix products of our update with those of one large product."""
    peak_flops = _peak_flops(device)
    seconds = []
    with _ours(0, device) as (runner, _):
        update = runner.alg.update

        def timed_update() -> dict[str, torch.Tensor]:
            began = wall_time(device)
            losses = update()
            seconds.append(wall_time(device) - began)
            return losses

        runner.alg.update = timed_update
        runner.learn(9)
    with patch.dict(os.environ, {EAGER_VARIABLE: "1"}), _ours(0, device) as (runner, _):
        runner.learn(1)
        runner.alg.second_core = None  # the counter sees only its own thread
        with FlopCounterMode(display=False) as counter:
            runner.alg.update()
    operations = counter.get_total_flops()
    update_flops = operations / statistics.median(seconds)
    return {
        "update_operations": operations,
        "update_flops": update_flops,
        "peak_flops": peak_flops,
        "share": update_flops / peak_flops,
    }
