"""The cost, success and accuracy of the Franka task in Isaac Lab, with our settings or with plain ones."""

import statistics
from typing import Any

import torch
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg

from benchmarks.speed.trials import RUN, SETTINGS, TRIAL_STEPS, run_standard_trials, shipped_teacher
from phys2real.core.reports import wilson
from phys2real.geometry.arrays import columns
from phys2real.sim.cuda_graphs import STARTING_CALLS
from phys2real.sim.environment import PushVecEnv
from phys2real.sim.profiling import LaunchCounter, LaunchCounts
from phys2real.task.action import target_to_action
from phys2real_tasks.launch import franka_cfg, open_franka

MUJOCO_DEGREES = {-0.007: -33.0, 0.01: -20.0, 0.03: 20.0, 0.04: 31.0, 0.061: 28.0}
"""The reference push's final yaw in plain MuJoCo, for each y of the centre of mass (CoM) [m]."""
PUSH_SPEED = 0.05
PUSH_LENGTH = 0.125
PUSH_STEPS = 8
"""The reference push goes along +x at that speed [m/s], that far [m], and is judged after this many control steps."""


def reference_error(env: PushVecEnv) -> float:
    """The mean difference from MuJoCo [degrees] over the environments, which differ in the CoM and in latency."""
    tables = torch.arange(env.num_envs)
    cases = torch.tensor([*MUJOCO_DEGREES.items()], device=env.device)
    com_y, expected_degrees = cases[tables % len(cases)].T

    script = env.task.conditions.rows(tables)
    script.start[:] = cases.new_tensor([0.5, 0.0, 0.0])
    script.rod_start[:] = cases.new_tensor([0.46, 0.02])
    script.com[:] = columns(torch.zeros_like(com_y), com_y)
    script.table_friction[:] = 0.5
    script.rod_friction[:] = 0.5
    env.task.script = script
    env.reset()

    for step in range(1, PUSH_STEPS + 1):
        travel = min(PUSH_SPEED * SETTINGS.period * step, PUSH_LENGTH)
        target = script.rod_start + cases.new_tensor([travel, 0.0])
        env.step(target_to_action(target, env.state))
    _, _, yaw = env.state.truth.pose.unbind(dim=1)
    return (yaw.rad2deg() - expected_degrees).abs().mean().item()


def count_launches(env: PushVecEnv, counter: LaunchCounter) -> LaunchCounts:
    """What a control step in which an episode ends asks of the device, once every recording has been made."""
    env.task.script = None
    actions = torch.zeros(env.num_envs, env.num_actions, device=env.device)
    for _ in range(STARTING_CALLS):
        env.episode_length_buf[0] = env.max_episode_length
        env.step(actions)
    env.episode_length_buf[0] = env.max_episode_length
    with counter.count() as counts:
        env.step(actions)
    return counts


def measure(is_ours: bool, trials: int, seed: int, device: str) -> dict[str, Any]:
    """Run the shipped teacher's standard trials, one in each environment, and then the reference push."""
    torch.set_num_threads(1)
    cfg = franka_cfg(RUN.object_folder, SETTINGS, trials, TRIAL_STEPS + 1, device)
    if not is_ours:
        solver = MJWarpSolverCfg(njmax=100, nconmax=24, integrator="implicitfast", use_mujoco_contacts=False)
        cfg.sim.dt = 0.01
        cfg.sim.physics = NewtonCfg(solver_cfg=solver)
    with open_franka(cfg) as env:
        successes, step_seconds = run_standard_trials(env, shipped_teacher(device), seed)
        return {
            "simulated_seconds_per_second": trials * SETTINGS.period / statistics.median(step_seconds),
            "successes": successes,
            "trials": trials,
            "success_interval": wilson(successes, trials),
            "reference_error_degrees": reference_error(env),
        }
