"""How fast the planar engine steps and trains, and at which batch size."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.gpu.finding import Figures, require
from benchmarks.speed.trials import RUN, SETTINGS, TEACHER_GROUPS, shipped_teacher, wall_time
from phys2real.learning import pipeline
from phys2real.learning.phases import PhaseRunner, TrainingSession, open_phase
from phys2real.learning.plan import default_num_envs
from phys2real.learning.recipe import Recipe
from phys2real.objects.shapes import GeneratedShapes
from phys2real.sim.cuda_graphs import STARTING_CALLS
from phys2real.sim.devices import is_out_of_memory
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import SUCCESS_TAG, PushVecEnv
from phys2real.task.settings import GENERAL_TASK
from phys2real.task.training import PAPER_HYPERPARAMETERS, TrainingBudget

SIZES = (2**10, 2**12, 2**14, 2**16, 2**18, 2**20)
LONGEST_STEP = 0.02
LONGEST_ITERATION = 0.25
"""No larger batch is tried once a step or an iteration takes this long [s]."""
NEARLY_FREE = 1.5
"""The batch that is picked is the largest whose iteration takes at most this many times as long as the quickest."""
MOST_TRAINED_ENVS = 2**16
"""The students keep 60 kB for each."""
MIN_SUCCESS = 0.95
GENERAL_SUCCESS = 0.99
GENERAL_TRIALS = 1024
GENERAL_SECONDS = 30.0
"""`any` trains until it has that success in so many trials of unseen shapes, or for this long."""
MOST_GENERAL_ENVS = 2**14
"""The CPU makes a workspace for each, before training starts."""


@contextlib.contextmanager
def _first_phase(num_envs: int, device: str, is_general: bool = False) -> Iterator[PhaseRunner]:
    objects, folders = ([], []) if is_general else ([RUN.obj], [RUN.object_folder])
    info = Recipe(engine="planar", num_envs=num_envs).plan(objects, None, None, on_cuda=True, versions={})
    with tempfile.TemporaryDirectory() as folder:
        run = pipeline.create_run(Path(folder, "run"), folders, info)
        with open_phase(run, 0, 0, TrainingSession(device)) as runner:
            yield runner


def _step_seconds(num_envs: int, device: str) -> float:
    """The planar step alone, under the shipped teacher's pushes."""
    steps = 30
    teacher = shipped_teacher(device)
    seconds = []
    opened = open_engine(
        "planar", RUN.object_folder, SETTINGS, num_envs, SETTINGS.episode_steps, device, TEACHER_GROUPS
    )
    with opened as env, torch.inference_mode():
        obs = env.get_observations()
        for _ in range(STARTING_CALLS + steps):
            actions = teacher(obs)
            began = wall_time(device)
            obs, *_ = env.step(actions)
            seconds.append(wall_time(device) - began)
    return sum(seconds[-steps:]) / steps


def _iteration_seconds(num_envs: int, device: str) -> float:
    """A whole iteration of the teacher's first phase, with its log and checkpoint."""
    iterations = 4
    with _first_phase(num_envs, device) as runner:
        runner.learn(STARTING_CALLS, init_at_random_ep_len=True)
        began = wall_time(device)
        runner.learn(iterations)
        return (wall_time(device) - began) / iterations


def _while_it_fits(seconds_of: Callable[[int, str], float], device: str, longest: float) -> dict[int, float]:
    """The time at each of `SIZES`, until memory runs out or the next size would take too long."""
    seconds = {}
    for size in SIZES:
        try:
            seconds[size] = seconds_of(size, device)
        except RuntimeError as error:
            if not (seconds and is_out_of_memory(error)):
                raise
            break
        if seconds[size] > longest:
            break
    return seconds


def batch_sizes(device: str) -> Figures:
    """Steps a second, alone and in training, at growing sizes; and the size that the later parts train with."""
    steps = _while_it_fits(_step_seconds, device, LONGEST_STEP)
    iterations = _while_it_fits(_iteration_seconds, device, LONGEST_ITERATION)
    return {
        "steps_per_second": {size: round(size / seconds) for size, seconds in steps.items()},
        "training_steps_per_second": {
            size: round(PAPER_HYPERPARAMETERS.rollout_steps * size / seconds) for size, seconds in iterations.items()
        },
        "num_envs": max(
            size for size, seconds in iterations.items() if seconds <= NEARLY_FREE * min(iterations.values())
        ),
    }


def train(device: str, num_envs: int | None = None) -> Figures:
    """`phys2real train tblock` on the planar engine, with every phase and short closing trials."""
    options = ["--engine", "planar", "--no-verify", "--episodes", "64", "--device", device.partition(":")[0], "--json"]
    if num_envs is not None:
        num_envs = min(num_envs, MOST_TRAINED_ENVS)
        usual_samples = TrainingBudget().student_iterations * default_num_envs("planar", "students", on_cuda=True)
        iterations = min(TrainingBudget().student_iterations, max(4, usual_samples // num_envs))
        options += ["--num-envs", str(num_envs), "--student-iterations", str(iterations)]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", "phys2real", "train", "tblock", *options], cwd=folder)
        seconds = time.perf_counter() - began
    results = json.loads(printed)["results"]
    successes = {
        f"{each['scenario']} {each['method']}": f"{each['successes']} of {each['episodes']}" for each in results
    }
    figures = {"options": " ".join(options), "seconds": seconds, "successes": successes}
    rate = sum(each["successes"] for each in results) / sum(each["episodes"] for each in results)
    require(rate >= MIN_SUCCESS, f"the trained run succeeds in {rate:.0%} of its trials", figures)
    return figures


@torch.no_grad()
def _general_successes(env: PushVecEnv, runner: PhaseRunner) -> int:
    env.task.seed(1)
    obs, _ = env.reset()
    for _ in range(env.max_episode_length - 1):
        obs, _, _, extras = env.step(runner.alg.get_policy()(obs))
    return int(extras["standing"][SUCCESS_TAG].sum())


def any_shape(device: str, num_envs: int | None = None) -> Figures:
    """Time in training until the teacher of `any` succeeds on 99% of shapes that it has not seen, with random goals."""
    num_envs = min(num_envs or MOST_GENERAL_ENVS, MOST_GENERAL_ENVS)
    settings = GENERAL_TASK.model_copy(update={"variety": None})
    steps = round(RUN.protocol.trial.seconds * settings.rate) + 1
    opened = open_engine("planar", GeneratedShapes(1), settings, GENERAL_TRIALS, steps, device, ("policy", "com"))
    seconds = 0.0
    curve: list[tuple[float, int]] = []
    with opened as trials, _first_phase(num_envs, device, is_general=True) as runner:
        while True:
            began = wall_time(device)
            runner.learn(10, init_at_random_ep_len=not curve)
            seconds += wall_time(device) - began
            successes = _general_successes(trials, runner)
            curve.append((round(seconds, 1), successes))
            is_there = successes >= GENERAL_SUCCESS * GENERAL_TRIALS
            if is_there or seconds > GENERAL_SECONDS:
                break
    figures = {"num_envs": num_envs, "trials": GENERAL_TRIALS, "seconds_and_successes": curve}
    require(successes > GENERAL_TRIALS / 2, "the teacher of `any` does not learn", figures)
    return figures | {"seconds_to_99": seconds if is_there else None}
