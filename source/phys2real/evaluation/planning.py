"""From the options of `phys2real eval` to a grid of experiments.

All input is checked here, before torch or a simulator is loaded, so that a mistake is refused quickly.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from phys2real.control.registry import DEFAULT_METHOD, default_method, find_method, methods_of, require_method
from phys2real.control.scenarios import RANDOM_SCENARIO, choose_scenarios
from phys2real.core.errors import InputError
from phys2real.core.options import flag_of
from phys2real.estimation.prior import read_prior
from phys2real.evaluation.grid import Experiment, in_world_of
from phys2real.evaluation.options import DEFAULT_EPISODES, EvaluationOptions
from phys2real.evaluation.scenes import checked_priors
from phys2real.evaluation.suite import suite_grid
from phys2real.objects.model import require_usd
from phys2real.runs.compatibility import require_pushable_in_task, require_room
from phys2real.runs.info import TrialEngine
from phys2real.runs.objects import open_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.task.protocol import LONGEST_TIME_LIMIT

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
MAX_ARRANGEMENTS = 10_000
"""The most trials of several objects for one method. They take several hours."""
_FOR_ONE_OBJECT = ("prior", "scenarios", "sweep", "sweep_prior", "envelope")
"""The options that a task with `[[objects]]` does not take."""


def plan_evaluation(options: EvaluationOptions) -> list[Experiment]:
    """The grid of the standard trial, with an experiment for each object. Raises `InputError` on bad input.

    If the task lists `[[objects]]`, there is one experiment, in which they are arranged together.
    """
    runs = _open_runs(_distinct(options.runs), options)
    if next(iter(runs.values())).protocol.objects:
        return [_plan_arrangement(options, runs)]
    engine, episodes, prior = options.engine or "planar", options.episodes, options.prior
    defaults = DEFAULT_EPISODES[engine]
    by_object = _for_each_object(runs, _distinct(options.object))
    opened = [run for of_object in by_object for run in of_object.values()]
    leading = [next(iter(of_object.values())) for of_object in by_object]
    if len(opened) > 1 and (options.sweep or options.envelope):
        raise InputError("--sweep and --envelope take one run and one object. Evaluate each by itself.")
    if len(by_object) > 1 and prior is not None:
        raise InputError("A prior is for one object. Evaluate each by itself, or leave --prior out.")
    for run in leading:  # the other runs of an object are in this one's task
        require_pushable_in_task(run, push_anyway=options.push_anyway)

    names = _choose_methods(options.methods, opened)
    count, seconds = _count_and_seconds(options, engine, names, opened)
    prior_source = "given"
    if isinstance(prior, Path):
        prior_source = prior.name
        prior = read_prior(prior, leading[0].obj)

    grid = []
    for of_object, run in zip(by_object, leading, strict=True):
        scenarios = choose_scenarios(run.obj, _distinct(options.scenarios), prior, prior_source, options.sweep_prior)
        name = run.obj.name if len(by_object) > 1 else ""
        grid.append(Experiment(of_object, names, count, scenarios, engine, seconds, options.seed, name=name))
    envelope_episodes = episodes or defaults.per_envelope_value
    _require_within_limits(grid, MAX_ENVELOPE_VALUES * envelope_episodes if options.envelope else 0)
    if engine != "planar":
        for run in leading:
            require_usd(run.object_folder)

    if options.sweep or options.envelope:
        from phys2real.evaluation.robustness import envelope_grid, sweep_grid  # loads torch

        if options.sweep:
            grid += sweep_grid(grid[0])
        if options.envelope:
            grid += envelope_grid(grid[0], DEFAULT_METHOD if DEFAULT_METHOD in names else names[0], envelope_episodes)
    return grid


def _plan_arrangement(options: EvaluationOptions, runs: dict[str, ConfiguredRun]) -> Experiment:
    """The experiment of a task's `[[objects]]`, which all the `runs` have."""
    for each in fields(options):
        if each.name in _FOR_ONE_OBJECT and getattr(options, each.name) != each.default:
            remedy = "Give each object its own `prior` there" if each.name == "prior" else "Leave one of the two out"
            raise InputError(f"{flag_of(each)} is for one object, and {options.task} lists [[objects]]. {remedy}.")
    if options.engine == "planar":
        raise InputError("The planar engine cannot arrange [[objects]]. Give --engine mujoco or isaaclab.")
    engine = options.engine or "mujoco"
    objects, *of_other_runs = (open_objects(run, options.object) for run in runs.values())
    every_run = [run for own in (objects, *of_other_runs) for run in own.values()]
    first = every_run[0]

    priors = checked_priors(objects, options.push_anyway)

    names = _choose_methods([default_method(first)] if options.methods is None else options.methods, every_run)
    count, seconds = _count_and_seconds(options, engine, names, every_run)
    if count > MAX_ARRANGEMENTS or seconds > LONGEST_TIME_LIMIT:
        raise InputError(
            f"With [[objects]], give --episodes of at most {MAX_ARRANGEMENTS:,}, and --seconds of at most "
            f"{LONGEST_TIME_LIMIT:g}."
        )
    scenarios = choose_scenarios(first.obj, [RANDOM_SCENARIO])
    labelled = _with_object(runs, first.protocol.objects[0].object)
    return Experiment(labelled, names, count, scenarios, engine, seconds, options.seed, priors=priors)


def _count_and_seconds(
    options: EvaluationOptions, engine: TrialEngine, methods: Sequence[str], runs: Sequence[ConfiguredRun]
) -> tuple[int, float]:
    """The number of trials for each scenario and method, and the time limit for each goal [s]."""
    count = DEFAULT_EPISODES[engine].per_scenario if options.episodes is None else options.episodes
    if count < 1 or not methods:
        raise InputError("There is nothing to run. Give --episodes of at least 1 and at least one of --methods.")
    seconds = runs[0].protocol.trial.seconds if options.seconds is None else options.seconds
    longest_period = max(run.settings.period for run in runs)
    if not longest_period <= seconds < math.inf:
        raise InputError(f"--seconds must be at least one control period, {longest_period:g}.")
    return count, seconds


def plan_suite(options: EvaluationOptions, folder: Path) -> list[Experiment]:
    """The grid of the suite, for one run. Raises `InputError` on bad input.

    By default it has every built-in method that the run supports, except `probe`. The suite's own objects are written
    into `folder`, which must exist until the results have been written.
    """
    runs, methods, episodes = _distinct(options.runs), options.methods, options.episodes
    engine = options.engine or "planar"
    default = DEFAULT_EPISODES[engine].per_suite_task
    if default is None:
        raise InputError(f"The suite does not run with --engine {engine}. Give planar or mujoco.")
    if len(runs) != 1:
        raise InputError("--suite takes one run. Score each by itself: the same --seed gives them the same trials.")
    episodes = default if episodes is None else episodes
    if not 1 <= episodes <= MAX_SUITE_EPISODES:
        raise InputError(f"--episodes must be from 1 to {MAX_SUITE_EPISODES:,} for the suite, not {episodes:,}.")

    run = ConfiguredRun.open(runs[0])
    names = _choose_methods(methods, [run])
    if methods is None:
        names += [name for name in ("mpc", "diffusion") if find_method(name).suits(run)]
    grid = suite_grid(run, names, episodes, options.seed, folder, engine)
    if not any(experiment.evaluations() for experiment in grid):
        raise InputError(f"{run.name} can push none of the suite's objects with those methods. Give a run like `any`.")
    return grid


def _distinct(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _open_runs(names: list[str], options: EvaluationOptions) -> dict[str, ConfiguredRun]:
    if not 1 <= len(names) <= MAX_RUNS:
        raise InputError(f"Give 1 to {MAX_RUNS} runs, not {len(names)}.")
    runs = {
        name: ConfiguredRun.open(name).with_task(options.task).with_pace(options.speed, options.rate) for name in names
    }
    for run in runs.values():
        run.trained.read_curves()  # the report needs them, so any damage is found before the trials
    return runs


def _for_each_object(runs: dict[str, ConfiguredRun], objects: list[str]) -> list[dict[str, ConfiguredRun]]:
    """For each object, all the runs in the first one's task, by their labels."""
    if len(objects) > MAX_OBJECTS:
        raise InputError(f"Give at most {MAX_OBJECTS} objects, not {len(objects)}.")
    specialists = {name: run for name, run in runs.items() if not run.info.takes_any_object}
    leader = next(iter((specialists or runs).values()))
    for name, run in specialists.items():
        if run.obj.stored_outline != leader.obj.stored_outline:
            raise InputError(
                f"{name} is for another object than {leader.name}, so they cannot share trials. Evaluate them apart."
            )
    given: Sequence[str | Path | None] = objects or leader.trained.trained_folders or [None]
    return [_with_object(runs, each) for each in given]


def _with_object(runs: dict[str, ConfiguredRun], obj: str | Path | None) -> dict[str, ConfiguredRun]:
    placed = {name: run.with_object(obj) for name, run in runs.items()}
    first = next(iter(placed.values()))
    if first.settings.preset.takes_many_objects:
        require_room(first)
    if len(runs) == 1:
        return {first.name: first}
    return {name: in_world_of(run, first) for name, run in placed.items()}


def _choose_methods(given: Sequence[str] | None, runs: Sequence[ConfiguredRun]) -> list[str]:
    if given is None:
        return [name for name in methods_of(runs[0]) if all(name in methods_of(run) for run in runs)]
    for name, run in itertools.product(_distinct(given), runs):
        require_method(name, run)
    return _distinct(given)


def _require_within_limits(grid: Sequence[Experiment], envelope_trials: int) -> None:
    """Refuse a grid that would exhaust the memory or run for many hours."""
    evaluations = [evaluation for experiment in grid for evaluation in experiment.evaluations()]
    methods = grid[0].methods
    trials = max(len(experiment.scenarios) * experiment.episodes for experiment in grid)
    at_once = max(trials, envelope_trials)
    if at_once * max(each.total_steps(name) for each in evaluations for name in methods) > MAX_TRIAL_STEPS:
        raise InputError(f"That is more than {MAX_TRIAL_STEPS:,} steps a method. Lower --episodes or --seconds.")
    for name in methods:
        if find_method(name).accumulates and at_once > MAX_POSTERIOR_TRIALS:
            raise InputError(f"The {name} runs at most {MAX_POSTERIOR_TRIALS:,} trials at once. Lower --episodes.")
    if len(evaluations) > 1 and len(evaluations) * len(methods) * trials > MAX_TRIALS:
        raise InputError(f"That is more than {MAX_TRIALS:,} trials in all. Lower --episodes, or give fewer to try.")
