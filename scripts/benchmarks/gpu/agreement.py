"""That a device gives the CPU's results, and that recordings give those of eager code."""

import contextlib
import io
import os
from collections.abc import Iterator
from unittest.mock import patch

import torch
from rsl_rl.runners import OnPolicyRunner
from torch import Tensor

from benchmarks.gpu.finding import Figures, require
from benchmarks.speed.trials import wall_time
from phys2real.learning.checkpoint import ensemble_from, read_actor, read_checkpoint
from phys2real.learning.plan import learner_settings
from phys2real.objects.shapes import generate_shapes
from phys2real.runs.info import Learner
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.cuda_graphs import EAGER_VARIABLE, STARTING_CALLS
from phys2real.sim.environment import PlanarEnv, PushTask
from phys2real.sim.profiling import LaunchCounter
from phys2real.sim.tracing import tensors_in
from phys2real.task.settings import TaskSettings
from phys2real.task.state import Conditions

TABLES = 256
MAX_PARITY_GAP = 0.01
"""The most by which nine in ten tables may differ in any value. In closed loop, rounding tips a few over a corner."""
MIN_MOVED_SHARE = 0.3
MAX_WEIGHT_GAP = 0.02
"""The most by which weights trained from recordings may differ from eager ones, as a share of how far those moved."""
EPISODE_STEPS = 9
"""So short that every table is reset many times."""
CASES: tuple[tuple[str, Learner], ...] = (
    ("tblock", "teacher"),
    ("tblock", "students"),
    ("any", "teacher"),
    ("any", "students"),
)


def _task(run: ConfiguredRun, settings: TaskSettings, tables: int, device: str) -> PushTask:
    objects = generate_shapes(32, seed=0) if run.info.takes_any_object else run.obj
    return PushTask(objects, settings, tables, device)


@torch.no_grad()
def _closed_loop(run: ConfiguredRun, settings: TaskSettings, script: Conditions, device: str) -> list[Tensor]:
    """Observations, rewards and the students' estimate, each (n, k), after a few of the teacher's steps and a reset."""
    env = PlanarEnv(_task(run, settings, TABLES, device), EPISODE_STEPS)
    env.task.script = script.to(device)
    actor = read_actor(run, "teacher").to(device)
    students = ensemble_from(read_checkpoint(run.trained.final_checkpoint("students"))["ensemble_state_dict"]).to(
        device
    )
    obs, _ = env.reset()
    env.episode_length_buf[::2] = 4
    for _ in range(EPISODE_STEPS - 1):
        obs, reward, _, _ = env.step(actor(torch.cat([obs["policy"], obs["com"]], dim=1)))
    moved = float((env.state.truth.pose != env.task.conditions.start).any(dim=1).float().mean())
    require(moved > MIN_MOVED_SHARE, "too few objects were pushed to compare anything", {"moved_share": moved})
    estimate, _ = students.estimate(obs["transition"][:, None])
    return [values.cpu() for values in tensors_in([obs.to_dict(), reward[:, None], estimate])]


def parity(device: str) -> Figures:
    """Each shipped run's steps, resets, actions and estimates, against the CPU's. The tracker has no noise."""
    gaps = {}
    for name in ("tblock", "hammer", "any"):
        run = ConfiguredRun.open(name)
        exact = run.settings.randomisation.model_copy(update={"position_noise": (0, 0), "yaw_noise": (0, 0)})
        settings = run.settings.model_copy(update={"randomisation": exact})
        script = _task(run, settings, TABLES, "cpu").conditions
        expected, found = (_closed_loop(run, settings, script, where) for where in ("cpu", device))
        gaps[name] = float((torch.cat(expected, 1) - torch.cat(found, 1)).abs().amax(dim=1).quantile(0.9))
    figures = {"gap_at_90th_percentile": gaps}
    require(all(gap < MAX_PARITY_GAP for gap in gaps.values()), f"{device} differs from the CPU", figures)
    return figures


@contextlib.contextmanager
def short_training(name: str, learner: Learner, tables: int, device: str, is_eager: bool) -> Iterator[OnPolicyRunner]:
    """Yield rsl-rl's own runner with our learner, on the task of a shipped run. It starts the same every time."""
    run = ConfiguredRun.open(name)
    cfg = learner_settings(learner, run.settings, 10, network=run.trained.final_phase("teacher").network)
    cfg |= {"save_interval": 1, "check_for_nan": False, "num_steps_per_env": 8}
    cfg["algorithm"]["num_mini_batches"] = min(4, cfg["algorithm"]["num_mini_batches"])
    with patch.dict(os.environ, {EAGER_VARIABLE: "1" if is_eager else ""}), contextlib.redirect_stdout(io.StringIO()):
        torch.manual_seed(0)
        runner = OnPolicyRunner(PlanarEnv(_task(run, run.settings, tables, device), EPISODE_STEPS), cfg, device=device)
        if learner == "students":
            runner.alg.load(read_checkpoint(run.trained.final_checkpoint("teacher")), None, strict=True)
        else:
            runner.alg.second_core = None  # a count sees only its own thread
        yield runner


@contextlib.contextmanager
def _refusing_waits(device: str) -> Iterator[None]:
    """On a GPU, torch itself raises at any wait within the block, also at one that `LaunchCounter` does not know of."""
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


def compare_with_eager(name: str, learner: Learner, tables: int, device: str) -> Figures:
    """Train with recordings and without, until each has been replayed, and then time and count one more iteration."""
    figures: Figures = {}
    weights = {}
    for side in ("eager", "recorded"):
        with LaunchCounter() as counter, short_training(name, learner, tables, device, side == "eager") as runner:
            first = _weights(runner)
            runner.learn(STARTING_CALLS + 1, init_at_random_ep_len=True)
            weights[side] = _weights(runner)
            began = wall_time(device)
            with _refusing_waits(device) if side == "recorded" else contextlib.nullcontext():
                runner.learn(1)
            seconds = wall_time(device) - began
            with counter.count() as counts:
                runner.learn(1)
        figures[side] = {
            "seconds": seconds,
            "launches": counts.launches,
            "graphs": counts.graphs,
            "waits": counts.waits,
        }
        figures["fallen_back"] = counter.fallen_back
    gap = (weights["recorded"] - weights["eager"]).norm() / (weights["eager"] - first).norm()
    return figures | {
        "weight_gap": float(gap),
        "speed_up": figures["eager"]["seconds"] / figures["recorded"]["seconds"],
    }


def graphs(device: str) -> Figures:
    """Training from recordings against eager training: nothing falls back or waits, and the weights agree."""
    figures = {f"{name} {learner}": compare_with_eager(name, learner, TABLES, device) for name, learner in CASES}
    for case, found in figures.items():
        require(not found["fallen_back"], f"{case} runs eagerly in part", figures)
        require(not found["recorded"]["waits"], f"{case} waits for the device", figures)
        require(found["weight_gap"] < MAX_WEIGHT_GAP, f"{case} learns other weights from recordings", figures)
    return figures
