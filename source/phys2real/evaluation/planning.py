"""From the options of `phys2real eval` to a grid of experiments.

All input is checked here, before torch or a simulator is loaded, so that a mistake is refused quickly.
"""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from phys2real.control.cases import choose_cases
from phys2real.control.registry import DEFAULT_METHOD, find_method, methods_of, require_method
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.estimation.prior import read_prior
from phys2real.evaluation.grid import Experiment, in_world_of
from phys2real.evaluation.suite import suite_grid
from phys2real.objects.model import require_usd
from phys2real.runs.compatibility import require_pushable_in_task, require_room
from phys2real.runs.run import Run
from phys2real.sim.world import TrialEngine

MAX_RUNS = 50
MAX_OBJECTS = 500
MAX_TRIAL_STEPS = 20_000_000
"""The most trials times control steps for one method. Their episodes take about 2 GB."""
MAX_POSTERIOR_TRIALS = 40_000
"""The most trials for a method that keeps a posterior. The filter takes about an hour for that many."""
MAX_TRIALS = 1_000_000
"""The most trials of several runs or objects together. Each is a row in memory and in trials.csv."""
MAX_SUITE_EPISODES = 10_000
MAX_ENVELOPE_VALUES = 8
"""No factor of the operating envelope has more values than this."""

type Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""One name or path, or several."""


class DefaultEpisodes(NamedTuple):
    """An engine's default numbers of trials."""

    per_case: int
    per_envelope_value: int
    per_suite_task: int | None
    """None if the suite does not run on the engine."""


DEFAULT_EPISODES = {
    "planar": DefaultEpisodes(1000, 64, 100),
    "mujoco": DefaultEpisodes(32, 8, 20),
    "isaaclab": DefaultEpisodes(128, 8, None),
}


def plan_evaluation(
    runs: Names,
    *,
    objects: Names = (),
    task: str | Path | None = None,
    methods: Names | None = None,
    episodes: int | None = None,
    prior: Belief | str | Path | None = None,
    scenarios: Names = (),
    seconds: float | None = None,
    sweep_prior: Sequence[float] = (),
    sweep: bool = False,
    envelope: bool = False,
    push_anyway: bool = False,
    engine: TrialEngine = "planar",
    seed: int = 0,
) -> list[Experiment]:
    """The grid of the standard trial, with an experiment for each object. Raises `InputError` on bad input.

    Args:
        runs: Run folders, or names of shipped runs. All are tried in the first one's task.
        objects: Object folders or built-in names, for runs that take any object. By default, the object of another of
            the runs, or else those that the first run was trained on.
        task: A task file that changes the runs' task.
        methods: Names of methods. By default, the built-in ones that every run has the networks for.
        episodes: Trials for each case and method. By default, as in `DEFAULT_EPISODES`.
        prior: A prior on the centre of mass, or its file, to use instead of each case's own.
        scenarios: Names of the cases. By default, the object's own scenarios.
        seconds: Time limit for each goal [s]. By default, the task's.
        sweep_prior: Repeat each case with the prior's y at each of these values [m].
        sweep: Add the experiments of `robustness.sweep_grid`.
        envelope: Add the experiments of `robustness.envelope_grid`.
        push_anyway: Only warn of an object that the pusher would miss, hit with the wrist, wedge on or tip over.
        engine: The simulator.
        seed: Decides the starts, the physical parameters and the noise.
    """
    defaults = _default_episodes(engine)
    by_object = _open_runs(_as_list(runs), _as_list(objects), task)
    opened = [run for of_object in by_object for run in of_object.values()]
    leading = [next(iter(of_object.values())) for of_object in by_object]
    if len(opened) > 1 and (sweep or envelope):
        raise InputError("--sweep and --envelope take one run and one object. Evaluate each by itself.")
    if len(by_object) > 1 and prior is not None:
        raise InputError("A prior is for one object. Evaluate each by itself, or leave --prior out.")
    for run in leading:  # the other runs of an object are in this one's task
        require_pushable_in_task(run, push_anyway=push_anyway)

    names = _choose_methods(methods, opened)
    count = defaults.per_case if episodes is None else episodes
    if count < 1 or not names:
        raise InputError("There is nothing to run. Give --episodes of at least 1 and at least one of --methods.")
    seconds = leading[0].settings.trial.seconds if seconds is None else seconds
    longest_period = max(run.settings.period for run in opened)
    if not longest_period <= seconds < math.inf:
        raise InputError(f"--seconds must be at least one control period, {longest_period:g}.")
    prior_source = "given"
    if isinstance(prior, str | Path):
        prior_source = Path(prior).name
        prior = read_prior(Path(prior), leading[0].obj)

    grid = []
    for of_object, run in zip(by_object, leading, strict=True):
        cases = choose_cases(run.obj, _as_list(scenarios), prior, prior_source, sweep_prior)
        name = run.obj.name if len(by_object) > 1 else ""
        grid.append(Experiment(of_object, names, count, cases, engine, seconds, seed, name=name))
    envelope_episodes = episodes or defaults.per_envelope_value
    _require_within_limits(grid, MAX_ENVELOPE_VALUES * envelope_episodes if envelope else 0)
    if engine != "planar":
        for run in leading:
            require_usd(run.object_folder)

    if sweep or envelope:
        from phys2real.evaluation.robustness import envelope_grid, sweep_grid  # loads torch

        if sweep:
            grid += sweep_grid(grid[0])
        if envelope:
            grid += envelope_grid(grid[0], DEFAULT_METHOD if DEFAULT_METHOD in names else names[0], envelope_episodes)
    return grid


def plan_suite(
    runs: Names,
    folder: Path,
    *,
    methods: Names | None = None,
    episodes: int | None = None,
    engine: TrialEngine = "planar",
    seed: int = 0,
) -> list[Experiment]:
    """The grid of the suite. Raises `InputError` on bad input.

    Args:
        runs: One run folder, or the name of a shipped run.
        folder: Where the suite's own objects are written. It must exist until the results have been written.
        methods: Names of methods. By default, all built-in ones that the run has, except `probe`.
        episodes: Trials for each task and method. By default, as in `DEFAULT_EPISODES`.
        engine: The simulator: the planar engine or MuJoCo.
        seed: Decides the trials.
    """
    default = _default_episodes(engine).per_suite_task
    if default is None:
        raise InputError(f"The suite does not run with --engine {engine}. Give planar or mujoco.")
    if len(_as_list(runs)) != 1:
        raise InputError("--suite takes one run. Score each by itself: the same --seed gives them the same trials.")
    episodes = default if episodes is None else episodes
    if not 1 <= episodes <= MAX_SUITE_EPISODES:
        raise InputError(f"--episodes must be from 1 to {MAX_SUITE_EPISODES:,} for the suite, not {episodes:,}.")

    run = Run.open(_as_list(runs)[0])
    names = _choose_methods(methods, [run])
    if methods is None:
        names += [name for name in ("mpc", "diffusion") if find_method(name).suits(run)]
    grid = suite_grid(run, names, episodes, seed, folder, engine)
    if not any(experiment.evaluations() for experiment in grid):
        raise InputError(f"{run.name} can push none of the suite's objects with those methods. Give a run like `any`.")
    return grid


def _default_episodes(engine: TrialEngine) -> DefaultEpisodes:
    if engine not in DEFAULT_EPISODES:
        raise InputError(f"Unknown engine {engine!r}. Choose one of: {', '.join(DEFAULT_EPISODES)}.")
    return DEFAULT_EPISODES[engine]


def _as_list(values: Any) -> list[str]:
    """One name or path, or several, as a list without repeats."""
    several = [values] if isinstance(values, str | os.PathLike) else values
    return list(dict.fromkeys(os.fspath(value) for value in several))


def _open_runs(names: list[str], objects: list[str], task: str | Path | None) -> list[dict[str, Run]]:
    """For each object, all the runs in the first one's task, by their labels."""
    if not 1 <= len(names) <= MAX_RUNS:
        raise InputError(f"Give 1 to {MAX_RUNS} runs, not {len(names)}.")
    if len(objects) > MAX_OBJECTS:
        raise InputError(f"Give at most {MAX_OBJECTS} objects, not {len(objects)}.")
    runs = {name: Run.open(name).with_task(task) for name in names}
    for run in runs.values():
        run.read_curves()  # the report needs them, so any damage is found before the trials

    specialists = {name: run for name, run in runs.items() if not run.info.takes_any_object}
    leader = next(iter((specialists or runs).values()))
    for name, run in specialists.items():
        if run.obj.outline != leader.obj.outline:
            raise InputError(
                f"{name} is for another object than {leader.name}, so they cannot share trials. Evaluate them apart."
            )
    given: Sequence[str | Path | None] = objects or leader.trained_folders or [None]
    return [_with_object(runs, each) for each in given]


def _with_object(runs: dict[str, Run], obj: str | Path | None) -> dict[str, Run]:
    placed = {name: run.with_object(obj) for name, run in runs.items()}
    first = next(iter(placed.values()))
    if first.settings.frame == "contact":
        require_room(first)
    if len(runs) == 1:
        return {first.name: first}
    return {name: in_world_of(run, first) for name, run in placed.items()}


def _choose_methods(given: Names | None, runs: Sequence[Run]) -> list[str]:
    if given is None:
        return [name for name in methods_of(runs[0]) if all(name in methods_of(run) for run in runs)]
    for name, run in itertools.product(_as_list(given), runs):
        require_method(name, run)
    return _as_list(given)


def _require_within_limits(grid: Sequence[Experiment], envelope_trials: int) -> None:
    """Refuse a grid that would exhaust the memory or run for many hours."""
    evaluations = [evaluation for experiment in grid for evaluation in experiment.evaluations()]
    methods = grid[0].methods
    trials = max(len(experiment.cases) * experiment.episodes for experiment in grid)
    at_once = max(trials, envelope_trials)
    if at_once * max(each.total_steps(name) for each in evaluations for name in methods) > MAX_TRIAL_STEPS:
        raise InputError(f"That is more than {MAX_TRIAL_STEPS:,} steps a method. Lower --episodes or --seconds.")
    for name in methods:
        if find_method(name).accumulates and at_once > MAX_POSTERIOR_TRIALS:
            raise InputError(f"The {name} runs at most {MAX_POSTERIOR_TRIALS:,} trials at once. Lower --episodes.")
    if len(evaluations) > 1 and len(evaluations) * len(methods) * trials > MAX_TRIALS:
        raise InputError(f"That is more than {MAX_TRIALS:,} trials in all. Lower --episodes, or give fewer to try.")
