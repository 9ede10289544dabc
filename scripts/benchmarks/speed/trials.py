"""What the measurements share: a clock, the shipped teacher, and the standard trial."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from phys2real.control.cases import choose_cases
from phys2real.evaluation.trials import standard_trials
from phys2real.geometry.poses import within
from phys2real.learning.checkpoint import read_actor
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.environment import PushVecEnv

type Policy = Callable[[TensorDict], Tensor]

RUN = ConfiguredRun.open("tblock")
SETTINGS = RUN.settings
TEACHER_GROUPS = ("policy", "com", "true_com", "privileged")
"""The observation groups that the teacher's actor and critic read."""
TRIAL_STEPS = round(SETTINGS.trial.seconds * SETTINGS.rate)


def wall_time(device: str) -> float:
    """The clock [s], read once the device has finished its work."""
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def busy_time(device: str) -> float:
    """The CPU time of this process [s], or the wall time if the work is on a GPU."""
    return time.process_time() if device == "cpu" else wall_time(device)


def shipped_teacher(device: str) -> Policy:
    actor = read_actor(RUN, "teacher").to(device)
    return lambda obs: actor(torch.cat([obs["policy"], obs["com"]], dim=1))


class TrialResults(NamedTuple):
    successes: int
    step_seconds: list[float]
    """The `busy_time` that each step of the environment took."""


@torch.no_grad()
def run_standard_trials(env: PushVecEnv, policy: Policy, seed: int) -> TrialResults:
    """Run one standard trial in each environment. Half of them have the weight on top."""
    cases = choose_cases(RUN.obj)
    device = str(env.device)
    env.task.script = standard_trials(RUN, cases, env.num_envs // len(cases), seed).to(device)
    env.task.seed(seed)
    obs, _ = env.reset()
    has_ended = torch.zeros(env.num_envs, dtype=torch.bool, device=device)
    step_seconds = []
    for _ in range(TRIAL_STEPS):
        action = policy(obs)
        began = busy_time(device)
        obs, _, dones, _ = env.step(action)
        step_seconds.append(busy_time(device) - began)
        has_ended |= dones.bool()
    is_at_goal = within(env.state.truth.pose, env.state.goal, SETTINGS.tolerances.success)
    return TrialResults(int((is_at_goal & ~has_ended).sum()), step_seconds)
