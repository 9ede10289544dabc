"""The cost of the planar environment's whole step, and of gym-pusht's."""

import resource
import statistics
import subprocess
from pathlib import Path

import torch

from benchmarks.speed.trials import RUN, SETTINGS, TEACHER_GROUPS, busy_time, shipped_teacher
from phys2real.engines.opening import open_engine

ACTION_NOISE = 0.2
ROUNDS = 5


def step_cost(num_envs: int, device: str, gym_pusht_python: Path | None = None) -> dict[str, float]:
    """Action, physics, reward, resets and the teacher's observations, under the pushes of a trained policy.

    With `gym_pusht_python`, the two take turns, so that a busy machine slows both alike.
    """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher, steps = shipped_teacher(device), SETTINGS.episode_steps
    opened = open_engine("planar", RUN.object_folder, SETTINGS, num_envs, steps, device, TEACHER_GROUPS)
    with opened as env, torch.inference_mode():
        env.episode_length_buf = torch.randint_like(env.episode_length_buf, steps)
        obs, rounds, theirs = env.get_observations(), [], []
        for _ in range(1 + ROUNDS):  # the first spreads the episodes over their ages
            seconds = 0.0
            for _ in range(steps):
                actions = torch.cat([teacher(part) for part in obs.split(4096)])  # in parts, to spare the memory
                actions, start = actions + ACTION_NOISE * torch.randn_like(actions), busy_time(device)
                obs = env.step(actions)[0]
                seconds += busy_time(device) - start
            rounds.append(num_envs * steps / seconds)
            if gym_pusht_python:
                script = Path(__file__).with_name("pusht.py")
                theirs.append(float(subprocess.check_output([gym_pusht_python, script]).split()[-1]))

    rate = statistics.median(rounds[1:])
    memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cost = {
        "num_envs": num_envs,
        "steps_per_second": rate,
        "simulated_seconds_per_second": rate * SETTINGS.period,
        "peak_memory": memory if device == "cpu" else torch.cuda.max_memory_allocated(),
    }
    return cost | ({"gym_pusht_simulated_seconds_per_second": statistics.median(theirs[1:])} if theirs else {})
