"""Score the method `mpc` on the standard trial, and time its step."""

import time

import numpy as np
import tyro

from benchmarks.machine import on_one_core
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real import Controller
from phys2real.core.processes import start_warp_quietly
from phys2real.evaluation.grid import Evaluation, evaluate_run
from phys2real.evaluation.statistics import summarise
from phys2real.runs.run import ConfiguredRun


def _step_times(evaluation: Evaluation) -> list[float]:
    """The time [s] that `Controller.step` takes at each pose of the evaluation's example episodes."""
    times = []
    for scenario in evaluation.experiment.scenarios:
        episode = evaluation.episodes[scenario.name, "mpc"][evaluation.example]
        controller = Controller(evaluation.run, scenario.prior, "mpc")
        controller.reset(evaluation.run.task.trial_goal)
        for pose, rod in zip(episode.pose, episode.rod, strict=True):
            began = time.perf_counter()
            controller.step(pose, rod)
            times.append(time.perf_counter() - began)
    return times


def measure(episodes: int = 100, seed: int = 0) -> Rows:
    """Measure success over the paper's three scenarios on the planar engine, and the time of a step on one core.

    Args:
        episodes: The number of trials of each scenario.
        seed: Decides the trials.
    """
    start_warp_quietly()
    evaluations = [
        evaluate_run(ConfiguredRun.open(name), ["mpc"], episodes, seed=seed) for name in ("tblock", "hammer")
    ]
    result = summarise("all", "mpc", [outcome for each in evaluations for outcome in each.outcomes_of("mpc")])
    with on_one_core():
        times = [seconds for evaluation in evaluations for seconds in _step_times(evaluation)]
    median, slow = (f"{1000 * seconds:.0f} ms" for seconds in np.percentile(times, (50, 99)))
    return [
        ["Success", "Tight", "Mean time", "Median step", "99th percentile of a step"],
        [rate(result.successes, result.episodes), str(result.tight_successes), f"{result.time:.1f} s", median, slow],
    ]


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(measure, args=arguments, prog=program)))
    return 0
