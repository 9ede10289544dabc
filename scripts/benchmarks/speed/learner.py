"""Wall time to a 95% teacher, ours and stock rsl-rl's, and how well our learner uses the processor."""

import contextlib
import statistics
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rsl_rl.runners import OnPolicyRunner
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.trials import RUN, SETTINGS, TEACHER_GROUPS, TRIAL_STEPS, run_standard_trials, wall_time
from phys2real.engines.opening import open_engine
from phys2real.learning import pipeline
from phys2real.learning.phases import Session, open_phase
from phys2real.learning.plan import Budget, plan_phases
from phys2real.learning.ppo import product_dtype
from phys2real.runs.info import RunInfo

GOAL, TRIALS = 0.95, 512
STEPS_BETWEEN_CHECKS = 2 * 24 * 1024
MAX_STOCK_ITERATIONS = 600
_MLP = {"class_name": "MLPModel", "hidden_dims": [128, 128], "activation": "relu"}
STOCK = {
    "num_steps_per_env": 24,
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
"""The prototype's settings; the rest are rsl-rl's defaults."""


@contextlib.contextmanager
def _ours(seed: int, device: str) -> Iterator[tuple[OnPolicyRunner, int]]:
    """The first phase of `phys2real train`, with its logs and checkpoints, and its length."""
    phases = plan_phases("planar", device != "cpu", Budget(), SETTINGS)
    info = RunInfo(object=RUN.obj.name, seed=seed, settings=SETTINGS, phases=phases, options={}, versions={})
    with tempfile.TemporaryDirectory() as folder:
        run = pipeline.create_run(Path(folder, "run"), RUN.object_folder, info)
        with open_phase(run, 0, 0, Session(device)) as runner:
            yield runner, phases[0].iterations


@contextlib.contextmanager
def _stock(seed: int, device: str) -> Iterator[tuple[OnPolicyRunner, int]]:
    """On the same environment, as fast as ours, with every core and with nothing to log."""
    opened = open_engine("planar", RUN.object_folder, SETTINGS, 1024, SETTINGS.episode_steps, device, TEACHER_GROUPS)
    with opened as env:
        env.task.seed(seed)
        env.reset()
        torch.manual_seed(seed)
        yield OnPolicyRunner(env, STOCK, device=device), MAX_STOCK_ITERATIONS


def time_to_95(is_ours: bool, seed: int, device: str) -> dict[str, Any]:
    """The clock runs while it trains and stops while it is checked. `seconds` is None if it never gets there."""
    judging = open_engine("planar", RUN.object_folder, SETTINGS, TRIALS, TRIAL_STEPS + 1, device, ("policy", "com"))
    with judging as env, (_ours if is_ours else _stock)(seed, device) as (runner, iterations):
        run_standard_trials(env, runner.alg.get_policy(), seed)  # loads the kernel, for either side
        steps, seconds = runner.env.num_envs * runner.cfg["num_steps_per_env"], 0.0
        stride = max(1, STEPS_BETWEEN_CHECKS // steps)
        for done in range(stride, iterations + 1, stride):
            start = wall_time(device)
            runner.learn(stride, init_at_random_ep_len=done == stride)
            seconds += wall_time(device) - start
            if (successes := run_standard_trials(env, runner.alg.get_policy(), seed)[0]) >= GOAL * TRIALS:
                return {"seed": seed, "seconds": seconds, "steps": done * steps, "successes": successes}
    return {"seed": seed, "seconds": None, "steps": done * steps, "successes": successes}


def share_of_peak(device: str) -> dict[str, float]:
    """Operations a second in the matrix products of an update, and in one large product of the same precision."""
    matrix, calls = torch.randn(2048, 2048, device=device).to(product_dtype(device)), 5
    repeats = timeit.repeat(lambda: matrix @ matrix, number=calls, repeat=7, timer=lambda: wall_time(device))
    peak = 2 * len(matrix) ** 3 * calls / statistics.median(repeats)

    with _ours(0, device) as (runner, _):
        algorithm, update, seconds = runner.alg, runner.alg.update, []

        def timed_update() -> dict[str, float]:
            start, losses = wall_time(device), update()
            seconds.append(wall_time(device) - start)
            return losses

        algorithm.update = timed_update
        runner.learn(9)
        algorithm.second_core = None  # the counter sees only its own thread
        with FlopCounterMode(display=False) as counter:
            update()
    rate = counter.get_total_flops() / statistics.median(seconds)
    return {
        "update_operations": counter.get_total_flops(),
        "update_flops": rate,
        "peak_flops": peak,
        "share": rate / peak,
    }
