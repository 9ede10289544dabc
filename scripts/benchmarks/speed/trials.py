"""What the measurements share: a clock, the shipped teacher, and the standard trial."""

import time
from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from phys2real.engines.interface import PushVecEnv
from phys2real.evaluation.protocol import standard_trials
from phys2real.geometry.poses import within
from phys2real.learning.graphs import read_actor
from phys2real.methods.cases import choose_cases
from phys2real.runs.run import Run

type Policy = Callable[[TensorDict], Tensor]

RUN = Run.open("tblock")
SETTINGS = RUN.settings
TEACHER_GROUPS = ("policy", "com", "true_com", "privileged")
TRIAL_STEPS = round(SETTINGS.trial.seconds * SETTINGS.rate)


def wall_time(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def busy_time(device: str) -> float:
    """CPU-seconds; with a GPU, seconds on the wall."""
    return time.process_time() if device == "cpu" else wall_time(device)


def shipped_teacher(device: str) -> Policy:
    actor = read_actor(RUN, "teacher").to(device)
    return lambda obs: actor(torch.cat([obs["policy"], obs["com"]], dim=1))


@torch.no_grad()
def run_standard_trials(env: PushVecEnv, policy: Policy, seed: int) -> tuple[int, list[float]]:
    """The successes, with the weight on top in half the environments, and the `busy_time` of each step."""
    cases, device = choose_cases(RUN.obj), str(env.device)
    env.task.script = standard_trials(RUN, cases, env.num_envs // len(cases), seed).to(device)
    env.task.seed(seed)
    obs, ended, costs = env.reset()[0], torch.zeros(env.num_envs, device=device), []
    for _ in range(TRIAL_STEPS):
        action, start = policy(obs), busy_time(device)
        obs, _, dones, _ = env.step(action)
        costs.append(busy_time(device) - start)
        ended += dones
    is_at_goal = within(env.state.truth.pose, env.state.goal, SETTINGS.tolerances.success)
    return int((is_at_goal & (ended == 0)).sum()), costs
