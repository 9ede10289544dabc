"""The parts of `scripts/check_gpu`. Each takes the device, returns its figures, and raises `PartFailed` at a fault.

As a program, this module runs one of them: `parts.py FUNCTION RESULT_FILE ARGUMENTS_IN_JSON`. The planar parts must
work without Isaac Lab and USD.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import device_agreement as agreement
import torch

from benchmarks.gpu import CHECKOUT, Figures
from benchmarks.speed import (
    RUN,
    SETTINGS,
    TRIAL_STEPS,
    open_first_phase,
    open_planar,
    run_standard_trials,
    shipped_teacher,
)
from phys2real.core.processes import start_warp_quietly
from phys2real.learning.phases import PhaseRunner
from phys2real.learning.plan import default_num_envs
from phys2real.learning.training_options import TrainingOptions
from phys2real.objects.shapes import GeneratedShapes
from phys2real.sim.cuda_graphs import STARTING_CALLS
from phys2real.sim.devices import choose_device, is_out_of_memory
from phys2real.sim.engines import open_engine
from phys2real.sim.environment import SUCCESS_TAG, PushVecEnv
from phys2real.sim.profiling import LaunchCounter, LaunchCounts, wall_time
from phys2real.task.settings import GENERAL_TASK
from phys2real.task.training import TrainingBudget

MIN_SUCCESS = 0.95
"""The success rate that a trained policy must reach on the T-block."""


class PartFailed(Exception):
    """The part ran to its end, and its figures show a fault."""

    def __init__(self, fault: str, figures: Figures) -> None:
        super().__init__(fault)
        self.figures = figures


def _require(is_met: bool, fault: str, figures: Figures) -> None:
    if not is_met:
        raise PartFailed(fault, figures)


def parity(device: str) -> Figures:
    """Compare each shipped run's steps, resets, actions and estimates with the CPU's."""
    found = {name: agreement.parity(name, device) for name in ("tblock", "hammer", "any")}
    figures = {name: each._asdict() for name, each in found.items()}
    for name, each in found.items():
        _require(each.moved_share > agreement.MIN_MOVED_SHARE, f"{name} pushed too few objects to compare", figures)
        _require(each.gap < agreement.MAX_PARITY_GAP, f"{device} differs from the CPU on {name}", figures)
    return figures


def graphs(device: str) -> Figures:
    """Compare training with CUDA graphs and without. Nothing may fall back or synchronise, and the weights agree."""
    found = {
        f"{name} {learner}": agreement.compare_with_eager(name, learner, 256, device)
        for name, learner in agreement.TRAINING_CASES
    }
    figures = {
        case: {
            "eager": asdict(each.eager.counts),
            "graphed": asdict(each.graphed.counts),
            "speed_up": each.eager.seconds / each.graphed.seconds,
            "weight_gap": each.weight_gap,
            "fallbacks": each.fallbacks,
        }
        for case, each in found.items()
    }
    for case, each in found.items():
        _require(not each.fallbacks, f"part of {case} runs eagerly", figures)
        _require(not each.graphed.counts.waits, f"{case} synchronises with the device", figures)
        _require(each.weight_gap < agreement.MAX_WEIGHT_GAP, f"{case} learns other weights with graphs", figures)
    return figures


def _first_phase(num_envs: int, device: str, on_shapes: bool = False) -> contextlib.AbstractContextManager[PhaseRunner]:
    """The teacher's first phase, on the T-block or on generated shapes."""
    objects, folders = ([], []) if on_shapes else ([RUN.obj], [RUN.object_folder])
    info = TrainingOptions(engine="planar", num_envs=num_envs).plan(objects, None, None, on_cuda=True, versions={})
    return open_first_phase(info, folders, device)


def _step_seconds(num_envs: int, device: str) -> float:
    """The time of the planar step alone, under the shipped teacher's pushes."""
    steps = 30
    teacher = shipped_teacher(device)
    seconds = []
    with open_planar(num_envs, device) as env, torch.inference_mode():
        obs = env.get_observations()
        for _ in range(STARTING_CALLS + steps):
            actions = teacher(obs)
            began = wall_time(device)
            obs, *_ = env.step(actions)
            seconds.append(wall_time(device) - began)
    return sum(seconds[-steps:]) / steps


def _iteration_seconds(num_envs: int, device: str) -> float:
    """The time of a whole iteration of the teacher's first phase, with its log and checkpoint."""
    iterations = 4
    with _first_phase(num_envs, device) as runner:
        runner.learn(STARTING_CALLS, init_at_random_ep_len=True)
        began = wall_time(device)
        runner.learn(iterations)
        return (wall_time(device) - began) / iterations


def _while_it_fits(seconds_of: Callable[[int, str], float], device: str, longest: float) -> dict[int, float]:
    """The time at growing batch sizes, until memory runs out or one takes more than `longest` [s]."""
    seconds = {}
    for size in (2**10, 2**12, 2**14, 2**16, 2**18, 2**20):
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
    """Measure the steps a second, alone and in training, at growing batch sizes, and suggest a `num_envs`.

    That is the largest batch whose iteration takes at most 1.5 times as long as the quickest. The later parts use it.
    """
    steps = _while_it_fits(_step_seconds, device, longest=0.02)
    iterations = _while_it_fits(_iteration_seconds, device, longest=0.25)
    return {
        "steps_per_second": {size: round(size / seconds) for size, seconds in steps.items()},
        "training_steps_per_second": {
            size: round(SETTINGS.preset.hyperparameters.rollout_steps * size / seconds)
            for size, seconds in iterations.items()
        },
        "num_envs": max(size for size, seconds in iterations.items() if seconds <= 1.5 * min(iterations.values())),
    }


def train(device: str, num_envs: int | None = None) -> Figures:
    """Run `phys2real train tblock` on the planar engine, with every phase and a short final evaluation."""
    options = ["--engine", "planar", "--no-verify", "--episodes", "64", "--device", device.partition(":")[0], "--json"]
    if num_envs is not None:
        num_envs = min(num_envs, 2**16)  # the students' buffer takes 60 kB for each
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
    _require(rate >= MIN_SUCCESS, f"the trained run succeeds in {rate:.0%} of its trials", figures)
    return figures


@torch.no_grad()
def _successes_on_shapes(env: PushVecEnv, runner: PhaseRunner) -> int:
    env.task.seed(1)
    obs, _ = env.reset()
    for _ in range(env.max_episode_length - 1):
        obs, _, _, extras = env.step(runner.alg.get_policy()(obs))
    return int(extras["goal_metrics"][SUCCESS_TAG].sum())


def any_shape(device: str, num_envs: int | None = None) -> Figures:
    """Time the teacher of `any` until it succeeds on 99% of unseen shapes, for up to 30 s. It must reach 50%."""
    max_envs = 2**14  # the CPU makes a workspace for each, before training starts
    num_envs = min(num_envs or max_envs, max_envs)
    num_trials = 1024
    settings = GENERAL_TASK.model_copy(update={"variety": None})
    steps = round(RUN.protocol.trial.seconds * settings.rate) + 1
    opened = open_engine("planar", GeneratedShapes(1), settings, num_trials, steps, device, ("policy", "com"))
    seconds = 0.0
    curve: list[tuple[float, int]] = []
    with opened as trials, _first_phase(num_envs, device, on_shapes=True) as runner:
        while True:
            began = wall_time(device)
            runner.learn(10, init_at_random_ep_len=not curve)
            seconds += wall_time(device) - began
            successes = _successes_on_shapes(trials, runner)
            curve.append((round(seconds, 1), successes))
            has_reached_99 = successes >= 0.99 * num_trials
            if has_reached_99 or seconds > 30.0:
                break
    figures = {"num_envs": num_envs, "trials": num_trials, "seconds_and_successes": curve}
    _require(successes > num_trials / 2, "the teacher of `any` does not learn", figures)
    return figures | {"seconds_to_99": seconds if has_reached_99 else None}


def isaac_lab(device: str) -> Figures:
    """Run the shipped teacher's standard trial on the Franka, and count the launches of a step that has a reset.

    A GPU gets 4,096 environments. With that many, Newton's narrow phase uses other kernels than the tests reach.
    """
    num_envs = 64 if device == "cpu" else 4096
    max_launches = 600
    with (
        LaunchCounter() as counter,
        open_engine("isaaclab", RUN.object_folder, SETTINGS, num_envs, TRIAL_STEPS + 1, device) as env,
    ):
        successes, step_seconds = run_standard_trials(env, shipped_teacher(device), seed=100)
        counts = _count_step_with_reset(env, counter)
    figures = {
        "successes": f"{successes} of {num_envs}",
        "steps_per_second": round(num_envs / statistics.median(step_seconds)),
        "launches_in_a_step_with_resets": {
            "torch": counts.operators,
            "warp": counts.kernels,
            "graphs": counts.graphs,
            "allowed_in_all": max_launches,
        },
        "our_synchronisations": counts.our_waits,
        "synchronisations_in_libraries": [wait for wait in counts.waits if wait not in counts.our_waits],
        "fallbacks": counter.fallen_back,
    }
    _require(successes >= MIN_SUCCESS * num_envs, "the shipped teacher fails on the Franka", figures)
    _require(not counter.fallen_back and counts.launches <= max_launches, "part of a step runs eagerly", figures)
    _require(not counts.our_waits, "a step synchronises with the device", figures)
    return figures


def _count_step_with_reset(env: PushVecEnv, counter: LaunchCounter) -> LaunchCounts:
    env.task.script = None
    actions = torch.zeros(env.num_envs, env.num_actions, device=env.device)
    for _ in range(STARTING_CALLS):  # until the reset's graphs have been captured too
        env.episode_length_buf[0] = env.max_episode_length
        env.step(actions)
    env.episode_length_buf[0] = env.max_episode_length
    with counter.count() as counts:
        env.step(actions)
    return counts


def cuda_tests(device: str) -> Figures:
    """Run the tests that are skipped without a GPU. Among them is the default plan, which ends in Isaac Lab."""
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "--tb=short", "--no-header"]
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout)
    figures = {"summary": done.stdout.strip().rpartition("\n")[2]}
    _require(done.returncode == 0, "some tests fail", figures)
    return figures


def benchmark(device: str) -> Figures:
    """Measure the speed of training against its baselines."""
    command = [sys.executable, "scripts/benchmark.py", "--device", device.partition(":")[0], "--json"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT))


def main() -> None:
    """Run the part that the command line names, and write its figures and any fault to the result file."""
    function, result_file, arguments = sys.argv[1:]
    options = json.loads(arguments)
    options["device"] = choose_device(options["device"])
    start_warp_quietly()
    warnings.simplefilter("ignore")
    try:
        result = {"figures": globals()[function](**options)}
    except PartFailed as failure:
        result = {"figures": failure.figures, "fault": str(failure)}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
