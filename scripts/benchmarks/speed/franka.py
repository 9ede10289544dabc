"""The cost, success and accuracy of the Franka task in Isaac Lab, with our settings or with plain ones."""

import statistics
from typing import Any

import torch
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg

from benchmarks.speed.trials import RUN, SETTINGS, TRIAL_STEPS, run_standard_trials, shipped_teacher
from phys2real.engines.interface import PushVecEnv
from phys2real.intervals import wilson
from phys2real.task.action import target_to_action
from phys2real_tasks.launch import franka_cfg, open_franka

MUJOCO_DEGREES = {-0.007: -33.0, 0.01: -20.0, 0.03: 20.0, 0.04: 31.0, 0.061: 28.0}
"""The reference push's final yaw in plain MuJoCo, for each y of the CoM."""


def reference_error(env: PushVecEnv) -> float:
    """Mean gap to MuJoCo [degrees] over the environments, which differ in the CoM and in the rod's latency."""
    env.task.script = script = env.task.conditions.rows(torch.arange(env.num_envs))
    cases = torch.tensor([*MUJOCO_DEGREES.items()], device=env.device)
    com_y, degrees = cases[torch.arange(env.num_envs) % len(cases)].T
    script.start[:], script.rod_start[:] = cases.new_tensor([0.5, 0.0, 0.0]), cases.new_tensor([0.46, 0.02])
    script.com[:, 0], script.com[:, 1] = 0.0, com_y
    script.table_friction[:] = script.rod_friction[:] = 0.5
    env.reset()
    for step in range(1, 9):
        target = script.rod_start + cases.new_tensor([min(0.05 * SETTINGS.period * step, 0.125), 0.0])
        env.step(target_to_action(target, env.state))
    return (env.state.truth.pose[:, 2].rad2deg() - degrees).abs().mean().item()


def measure(is_ours: bool, trials: int, seed: int, device: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    cfg = franka_cfg(RUN.object_folder, SETTINGS, trials, TRIAL_STEPS + 1, device)
    if not is_ours:
        solver = MJWarpSolverCfg(njmax=100, nconmax=24, integrator="implicitfast", use_mujoco_contacts=False)
        cfg.sim.dt, cfg.sim.physics = 0.01, NewtonCfg(solver_cfg=solver)
    with open_franka(cfg) as env:
        successes, costs = run_standard_trials(env, shipped_teacher(device), seed)
        return {
            "simulated_seconds_per_second": trials * SETTINGS.period / statistics.median(costs),
            "successes": successes,
            "trials": trials,
            "success_interval": wilson(successes, trials),
            "reference_error_degrees": reference_error(env),
        }
