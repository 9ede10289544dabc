"""The Franka task in Isaac Lab, at the size that it trains with on a GPU."""

import statistics

from benchmarks.gpu.finding import Figures, require
from benchmarks.speed.franka import count_launches
from benchmarks.speed.trials import RUN, SETTINGS, TRIAL_STEPS, run_standard_trials, shipped_teacher
from phys2real.sim.engines import open_engine
from phys2real.sim.profiling import LaunchCounter

NUM_ENVS = 4096
"""With this many, Newton's narrow phase on CUDA splits into other kernels than those that the tests reach."""
NUM_ENVS_ON_CPU = 64
MIN_SUCCESS = 0.95
MAX_LAUNCHES = 600


def many_environments(device: str) -> Figures:
    """The shipped teacher's standard trial in each environment, and what a step with resets asks of the device."""
    num_envs = NUM_ENVS_ON_CPU if device == "cpu" else NUM_ENVS
    with (
        LaunchCounter() as counter,
        open_engine("isaaclab", RUN.object_folder, SETTINGS, num_envs, TRIAL_STEPS + 1, device) as env,
    ):
        successes, step_seconds = run_standard_trials(env, shipped_teacher(device), seed=100)
        counts = count_launches(env, counter)
    figures = {
        "successes": f"{successes} of {num_envs}",
        "steps_per_second": round(num_envs / statistics.median(step_seconds)),
        "launches_in_a_step_with_resets": {
            "torch": counts.operators,
            "warp": counts.kernels,
            "graphs": counts.graphs,
            "allowed_in_all": MAX_LAUNCHES,
        },
        "waits_of_ours": counts.our_waits,
        "waits_of_libraries": [wait for wait in counts.waits if wait not in counts.our_waits],
        "recordings_given_up": counter.fallen_back,
    }
    require(successes >= MIN_SUCCESS * num_envs, "the shipped teacher fails on the Franka", figures)
    require(not counter.fallen_back and counts.launches <= MAX_LAUNCHES, "a step runs eagerly in part", figures)
    require(not counts.our_waits, "a step waits for the device", figures)
    return figures
