"""The speed measurements behind `benchmarks.training`, which runs each in a process of its own.

There are three, each with a baseline: the time to train a teacher, the cost of the planar engine's step, and the cost
of a step in Isaac Lab. All use the T-block. `scripts/check_gpu` shares the helpers at the top.
"""

import contextlib
import copy
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict
from torch import Tensor

from phys2real.control.scenarios import choose_scenarios
from phys2real.evaluation.trials import standard_trials
from phys2real.geometry.arrays import columns
from phys2real.geometry.poses import within
from phys2real.learning import pipeline
from phys2real.learning.checkpoint import read_actor
from phys2real.learning.phases import PhaseRunner, TrainingSession, open_phase
from phys2real.learning.training_options import TrainingOptions
from phys2real.runs.info import RunInfo
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import PushVecEnv
from phys2real.sim.profiling import wall_time
from phys2real.task.action import target_to_action

type Policy = Callable[[TensorDict], Tensor]

RUN = ConfiguredRun.open("tblock")
SETTINGS = RUN.settings
TRIAL_STEPS = round(RUN.protocol.trial.seconds * SETTINGS.rate)


def busy_time(device: str) -> float:
    """The CPU time of this process [s], or the wall time if the work is on a GPU."""
    return time.process_time() if device == "cpu" else wall_time(device)


def shipped_teacher(device: str) -> Policy:
    """The shipped T-block teacher, as a function of an observation."""
    actor = read_actor(RUN.trained, "teacher").to(device)
    return lambda obs: actor(torch.cat([obs["policy"], obs["com"]], dim=1))


def open_planar(num_envs: int, device: str) -> contextlib.AbstractContextManager[PushVecEnv]:
    """The planar training environment, with the observation groups that the teacher's actor and critic read."""
    groups = "policy", "com", "true_com", "privileged"
    return open_engine("planar", RUN.object_folder, SETTINGS, num_envs, SETTINGS.episode_steps, device, groups)


@contextlib.contextmanager
def open_first_phase(info: RunInfo, object_folders: list[Path], device: str) -> Iterator[PhaseRunner]:
    """Yield the runner of `phys2real train`'s first phase, which logs and saves into a temporary folder.

    Args:
        info: The plan of the run.
        object_folders: The objects to train on; none for generated shapes.
        device: Where to train.
    """
    with tempfile.TemporaryDirectory() as folder:
        run = pipeline.create_run(Path(folder, "run"), object_folders, info)
        with open_phase(run, 0, 0, TrainingSession(device)) as runner:
            yield runner


class TimedTrials(NamedTuple):
    """The outcome and the cost of a batch of trials."""

    successes: int
    step_seconds: list[float]
    """The `busy_time` that each step of the environment took."""


@torch.no_grad()
def run_standard_trials(env: PushVecEnv, policy: Policy, seed: int) -> TimedTrials:
    """Run one standard trial in each environment, through the training interface. Half have the weight on top.

    Args:
        env: An even number of environments, whose episodes are longer than `TRIAL_STEPS`.
        policy: The teacher.
        seed: Decides the trials.
    """
    scenarios = choose_scenarios(RUN.obj)
    device = str(env.device)
    env.task.script = standard_trials(RUN, scenarios, env.num_envs // len(scenarios), seed).to(device)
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
    return TimedTrials(int((is_at_goal & ~has_ended).sum()), step_seconds)


STOCK_ENVS = 1024
MAX_STOCK_ITERATIONS = 600
_MLP = {"class_name": "MLPModel", "hidden_dims": [128, 128], "activation": "relu"}
STOCK_PPO: dict[str, Any] = {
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
"""The config of the baseline, rsl-rl's own PPO. What is not listed has rsl-rl's default."""


@contextlib.contextmanager
def _our_learner(seed: int, device: str) -> Iterator[tuple[OnPolicyRunner, int]]:
    """Yield our runner, with its logs and checkpoints, and the number of iterations that it may take."""
    info = TrainingOptions(engine="planar", seed=seed).plan([RUN.obj], None, None, device != "cpu", {})
    with open_first_phase(info, [RUN.object_folder], device) as runner:
        yield runner, info.phases[0].iterations


@contextlib.contextmanager
def _stock_learner(seed: int, device: str) -> Iterator[tuple[OnPolicyRunner, int]]:
    """Yield rsl-rl's own runner on our environment, with no logs, and the number of iterations that it may take."""
    with open_planar(STOCK_ENVS, device) as env:
        env.task.seed(seed)
        env.reset()
        torch.manual_seed(seed)
        yield OnPolicyRunner(env, copy.deepcopy(STOCK_PPO), device=device), MAX_STOCK_ITERATIONS


def time_to_95(
    is_ours: bool, seed: int, device: str, trials: int = 512, steps_between_checks: int = 49_152
) -> dict[str, Any]:
    """Train a teacher until it succeeds in 95% of the standard trials. The clock is stopped while those run.

    Args:
        is_ours: Whether to train with our learner, or with rsl-rl's own PPO.
        seed: The seed of the training and of the trials.
        device: Where to train.
        trials: The number of trials in each check.
        steps_between_checks: The number of environment steps between two checks.

    Returns:
        The wall time in `seconds`, which is None if the teacher never gets there; and the environment `steps`.
    """
    opened = open_engine("planar", RUN.object_folder, SETTINGS, trials, TRIAL_STEPS + 1, device, ("policy", "com"))
    learner = _our_learner if is_ours else _stock_learner
    with opened as trial_env, learner(seed, device) as (runner, iterations):
        run_standard_trials(trial_env, runner.alg.get_policy(), seed)  # loads the kernel, for either side
        steps_per_iteration = runner.env.num_envs * runner.cfg["num_steps_per_env"]
        check_every = max(1, steps_between_checks // steps_per_iteration)
        seconds = 0.0
        for done in range(check_every, iterations + 1, check_every):
            began = wall_time(device)
            runner.learn(check_every, init_at_random_ep_len=done == check_every)
            seconds += wall_time(device) - began
            successes = run_standard_trials(trial_env, runner.alg.get_policy(), seed).successes
            is_good_enough = successes >= 0.95 * trials
            if is_good_enough:
                break
    return {
        "seed": seed,
        "seconds": seconds if is_good_enough else None,
        "steps": done * steps_per_iteration,
        "successes": successes,
    }


def planar_speed(gym_pusht_python: Path, num_envs: int, rounds: int = 5) -> dict[str, float]:
    """Time the planar engine and gym-pusht on one CPU core. They take turns, so that a busy machine slows both alike.

    Our step is the action, the physics, the reward, the resets and the teacher's observations, under the shipped
    teacher's pushes with noise. gym-pusht gets state observations and random actions. Our step simulates 0.4 s, and
    theirs 0.1 s.

    Args:
        gym_pusht_python: The Python of an environment in which gym-pusht is installed.
        num_envs: The number of planar environments. A step has a fixed cost of about 1.5 ms, so few are slower.
        rounds: Each figure is the median of this many rounds.
    """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher = shipped_teacher("cpu")
    rates = []
    gym_pusht_speeds = []
    with open_planar(num_envs, "cpu") as env, torch.inference_mode():
        env.episode_length_buf = torch.randint_like(env.episode_length_buf, SETTINGS.episode_steps)
        _planar_steps_per_second(env, teacher)  # spreads the episodes over their ages
        for _ in range(rounds):
            rates.append(_planar_steps_per_second(env, teacher))
            printed = subprocess.check_output([gym_pusht_python, "-P", Path(__file__).with_name("gym_pusht_speed.py")])
            gym_pusht_speeds.append(float(printed.split()[-1]))
    return {
        "num_envs": num_envs,
        "steps_per_second": statistics.median(rates),
        "simulated_seconds_per_second": statistics.median(rates) * SETTINGS.period,
        "gym_pusht_simulated_seconds_per_second": statistics.median(gym_pusht_speeds),
    }


def _planar_steps_per_second(env: PushVecEnv, policy: Policy, action_noise: float = 0.2) -> float:
    """Step for the length of one episode. Only the environment's share of the CPU time counts."""
    obs = env.get_observations()
    seconds = 0.0
    for _ in range(SETTINGS.episode_steps):
        actions = torch.cat([policy(batch) for batch in obs.split(4096)])  # in batches that fit the cache
        actions += action_noise * torch.randn_like(actions)
        began = time.process_time()
        obs, *_ = env.step(actions)
        seconds += time.process_time() - began
    return env.num_envs * SETTINGS.episode_steps / seconds


def isaac_lab_speed(is_ours: bool, trials: int, seed: int, device: str) -> dict[str, Any]:
    """Time the median step of the shipped teacher's standard trials in Isaac Lab, and then run the reference push.

    The baseline is the same task, with our terms and inverse kinematics, but with Isaac Lab's own stepping of MuJoCo
    Warp at 100 Hz, and Newton's default tolerance and contacts. Our contact stiffness was chosen on the reference push,
    so success in the trials is the independent check of accuracy.

    Args:
        is_ours: Whether to use our physics settings, or the baseline's.
        trials: The number of environments, each with one trial.
        seed: Decides the trials.
        device: Where to simulate.
    """
    from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg

    from phys2real_tasks.launch import franka_cfg, open_franka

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
            "reference_error_degrees": _reference_push_error(env),
        }


MUJOCO_DEGREES = {-0.007: -33.0, 0.01: -20.0, 0.03: 20.0, 0.04: 31.0, 0.061: 28.0}
"""The final yaw of the reference push in plain MuJoCo, for each y of the centre of mass [m]."""


def _reference_push_error(env: PushVecEnv) -> float:
    """Push the T-block's stem sideways for 12.5 cm at 5 cm/s, and return the mean yaw error from MuJoCo [degrees]."""
    indices = torch.arange(env.num_envs)
    cases = torch.tensor([*MUJOCO_DEGREES.items()], device=env.device)
    com_y, expected_degrees = cases[indices % len(cases)].T

    script = env.task.conditions.rows(indices)
    script.start[:] = cases.new_tensor([0.5, 0.0, 0.0])
    script.rod_start[:] = cases.new_tensor([0.46, 0.02])
    script.com[:] = columns(torch.zeros_like(com_y), com_y)
    script.table_friction[:] = 0.5
    script.rod_friction[:] = 0.5
    env.task.script = script
    env.reset()

    for step in range(1, 9):
        travel = min(0.05 * SETTINGS.period * step, 0.125)
        target = script.rod_start + cases.new_tensor([travel, 0.0])
        env.step(target_to_action(target, env.state))
    _, _, yaw = env.state.truth.pose.unbind(dim=1)
    return (yaw.rad2deg() - expected_degrees).abs().mean().item()
