"""Score the method `mpc` on the standard trial and time its step, or try other values of its `MpcTuning`."""

import time

import numpy as np
import tyro

from benchmarks.machine import describe_cpu, on_one_core
from phys2real import Controller, register_method
from phys2real.control.mpc import MpcMethod, MpcTuning
from phys2real.core.processes import start_warp_quietly
from phys2real.evaluation.grid import Evaluation, evaluate_run
from phys2real.evaluation.statistics import summarise
from phys2real.runs.run import Run

OBJECTS = ("tblock", "hammer")


def score(title: str, method: str, episodes: int, seed: int) -> list[Evaluation]:
    """Print one line for the paper's three cases together."""
    evaluations = [evaluate_run(Run.open(name), [method], episodes, seed=seed) for name in OBJECTS]
    result = summarise("all", method, [one for each in evaluations for own in each.outcomes.values() for one in own])
    cases = ", ".join(f"{one.scenario} {one.successes}" for each in evaluations for one in each.results)
    print(
        "{}: {} of {} ({:.1%} to {:.1%}; {}), {} tight, {:.1f} s".format(
            *(title, result.successes, result.episodes, *result.success_interval),
            *(cases, result.tight_successes, result.time),
        ),
        flush=True,
    )
    return evaluations


def step_times(evaluation: Evaluation) -> list[float]:
    """The seconds that `Controller` takes for each pose of the evaluation's examples."""
    times = []
    for case in evaluation.experiment.cases:
        episode = evaluation.episodes[case.name, "mpc"][evaluation.example]
        controller = Controller(evaluation.run, case.prior, "mpc")
        controller.reset(evaluation.run.settings.trial_goal)
        for pose, rod in zip(episode.pose, episode.rod, strict=True):
            began = time.perf_counter()
            controller.step(pose, rod)
            times.append(time.perf_counter() - began)
    return times


def main(episodes: int = 100, seed: int = 0, vary: tuple[str, ...] = ()) -> None:
    """Print the successes over the paper's cases. Everything is simulated.

    Args:
        episodes: Trials of each case.
        seed: Decides the trials.
        vary: Changes to the tuning to try as well, each by itself, such as lever=1.0 or lever=1.0,draws=2.
    """
    start_warp_quietly()
    evaluations = score("mpc", "mpc", episodes, seed)
    for number, change in enumerate(vary):
        given = dict(part.split("=") for part in change.split(","))
        tuning = MpcTuning(**{name: type(getattr(MpcTuning(), name))(value) for name, value in given.items()})
        register_method(f"varied-{number}", MpcMethod(tuning=tuning))
        score(change, f"varied-{number}", episodes, seed)
    with on_one_core():
        times = [each for evaluation in evaluations for each in step_times(evaluation)]
    median, slow = 1000 * np.percentile(times, (50, 99))
    share = slow / (1000 * evaluations[0].run.settings.period)
    print(f"{describe_cpu()}\nA step: median {median:.1f} ms; 99th percentile {slow:.1f} ms, {share:.0%} of a period")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
