"""The cost of the planar environment's whole step, and of gym-pusht's."""

import resource
import statistics
import subprocess
from pathlib import Path

import torch

from benchmarks.speed.trials import RUN, SETTINGS, TEACHER_GROUPS, Policy, busy_time, shipped_teacher
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import PushVecEnv

ACTION_NOISE = 0.2
ROUNDS = 5
POLICY_BATCH = 4096
"""The policy acts on this many environments at a time, so that it adds little to the peak memory."""


def _steps_per_second(env: PushVecEnv, policy: Policy, device: str) -> float:
    """Step through the length of one episode. Only the environment's share of the time counts."""
    obs = env.get_observations()
    seconds = 0.0
    for _ in range(SETTINGS.episode_steps):
        actions = torch.cat([policy(batch) for batch in obs.split(POLICY_BATCH)])
        actions += ACTION_NOISE * torch.randn_like(actions)
        began = busy_time(device)
        obs, *_ = env.step(actions)
        seconds += busy_time(device) - began
    return env.num_envs * SETTINGS.episode_steps / seconds


def _gym_pusht_speed(python: Path) -> float:
    """gym-pusht's simulated seconds per CPU-second."""
    printed = subprocess.check_output([python, Path(__file__).with_name("pusht.py")])
    return float(printed.split()[-1])


def _peak_bytes(device: str) -> int:
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return torch.cuda.max_memory_allocated()


def step_cost(num_envs: int, device: str, gym_pusht_python: Path | None = None) -> dict[str, float]:
    """Time the action, physics, reward, resets and the teacher's observations, under a trained policy's pushes.

    With `gym_pusht_python`, the two take turns, so that a busy machine slows both alike.
    """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher = shipped_teacher(device)
    rates = []
    gym_pusht_speeds = []
    opened = open_engine(
        "planar", RUN.object_folder, SETTINGS, num_envs, SETTINGS.episode_steps, device, TEACHER_GROUPS
    )
    with opened as env, torch.inference_mode():
        env.episode_length_buf = torch.randint_like(env.episode_length_buf, SETTINGS.episode_steps)
        for _ in range(1 + ROUNDS):
            rates.append(_steps_per_second(env, teacher, device))
            if gym_pusht_python:
                gym_pusht_speeds.append(_gym_pusht_speed(gym_pusht_python))

    # The first round only spreads the episodes over their ages.
    rate = statistics.median(rates[1:])
    cost = {
        "num_envs": num_envs,
        "steps_per_second": rate,
        "simulated_seconds_per_second": rate * SETTINGS.period,
        "peak_memory": _peak_bytes(device),
    }
    if gym_pusht_python:
        cost["gym_pusht_simulated_seconds_per_second"] = statistics.median(gym_pusht_speeds[1:])
    return cost
