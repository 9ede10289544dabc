"""The grid of experiments: conditions, runs and methods, measured on shared trials.

A grid is a list of `Experiment`s. Each one is a condition (an object, a task and an engine) with the runs and methods
that are compared under it. `run_grid` gives an `Evaluation` for every experiment and run. The standard trial, the
sweep, the operating envelope, the suite and the comparison with a parent run are all grids.

Importing this module does not load torch, so a grid can be built and checked quickly.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from phys2real.control.registry import find_method
from phys2real.control.scenarios import RANDOM_SCENARIO, Scenario, choose_scenarios
from phys2real.core.belief import Belief
from phys2real.core.episode import Episode
from phys2real.core.terminal import Progress
from phys2real.core.text import counted, listed
from phys2real.estimation.system_id.measurement import Unit, scale_of, shown
from phys2real.runs.info import TrialEngine
from phys2real.runs.objects import open_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.task.surroundings import Layout

if TYPE_CHECKING:
    from phys2real.evaluation.outcomes import Outcome
    from phys2real.evaluation.scenes import TableScene
    from phys2real.evaluation.statistics import Result
    from phys2real.evaluation.trials import Batch, Spectator
    from phys2real.task.state import Conditions

ENGINE_TITLES = {"planar": "on the planar engine", "mujoco": "in MuJoCo", "isaaclab": "on the Franka in Isaac Lab"}
"""For each engine, the words that say where a trial was simulated."""
EXAMPLE_TRIAL = 3
"""Index of the trial that reports and videos show. It starts at 135°, so the object must turn as well as travel."""
FAILURES_KEPT = 6
"""Number of failed episodes that are kept for each scenario, method and cause of failure."""
MOST_NAMED_OBJECTS = 4

type Study = Literal["standard", "sweep", "envelope", "suite", "comparison"]
type ScenarioAndMethod = tuple[str, str]
type Spectate = Callable[["Evaluation"], AbstractContextManager["Spectator | None"]]
"""Given an evaluation that is about to run, a context manager around its trials, which may yield a spectator."""


@dataclass(frozen=True)
class Factor:
    """A quantity that an experiment holds at fixed values, instead of drawing it as in training."""

    name: str
    unit: Unit | Literal["Hz"]
    """The unit in which reports show it. `values` and `trained` are in SI units."""
    values: Sequence[float]
    """In a sweep, the one value that all scenarios have. In an envelope, the value of each scenario."""
    trained: tuple[float, float] = (-math.inf, math.inf)
    """The range that the run was trained with."""

    @property
    def scale(self) -> float:
        """The factor that converts a value from SI units to `unit`."""
        return 1.0 if self.unit == "Hz" else scale_of(self.unit)

    def describe(self, *values: float) -> str:
        """One value, or the two ends of a range, as text in `unit`. The values are given in SI units."""
        if self.unit == "Hz":
            return " to ".join(f"{value:g}" for value in values) + " Hz"
        return shown(self.unit, *values, between=" to ")


@dataclass(frozen=True)
class Experiment:
    """One condition of a grid, with the runs and methods that are compared under it.

    Every run and method gets the same starts, physical parameters and sensor noise, so they can be compared in pairs.
    If the task lists `[[objects]]`, each trial arranges them all. There is then one scenario, with random centres of
    mass, and the runs' own object is the first in the list.

    Args:
        runs: The runs by their labels, all with the same object and task. The first one is the baseline.
        methods: The names of the methods to try with each run. The suite skips those that a run lacks.
        episodes: Trials for each scenario, run and method.
        scenarios: The true centres of mass, each with its prior. By default, the object's own scenarios.
        engine: The simulator.
        seconds: Time limit for each goal [s]. By default, the task's.
        seed: Decides the starts, the physical parameters and the noise.
        conditions: The trials to run instead of the standard ones, with `episodes` rows for each scenario in turn.
        study: The part of a report that the experiment belongs to.
        name: What progress bars call the experiment.
        factor: The quantity that a sweep or an envelope holds fixed here.
        priors: For `[[objects]]`: the prior of each one that has its own, by its name.
    """

    runs: Mapping[str, ConfiguredRun]
    methods: Sequence[str]
    episodes: int
    scenarios: Sequence[Scenario] = ()
    engine: TrialEngine = "planar"
    seconds: float = 0.0
    seed: int = 0
    conditions: "Conditions | None" = None
    study: Study = "standard"
    name: str = ""
    factor: Factor | None = None
    priors: Mapping[str, Belief] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scenarios", self.scenarios or choose_scenarios(self.first_run.obj))
        object.__setattr__(self, "seconds", self.seconds or self.first_run.protocol.trial.seconds)

    @property
    def first_run(self) -> ConfiguredRun:
        return next(iter(self.runs.values()))

    @property
    def is_reported_in_full(self) -> bool:
        """Whether its trials are listed in trials.csv and kept for replay. Other studies report only statistics."""
        return self.study in ("standard", "suite")

    def evaluations(self) -> list["Evaluation"]:
        """An evaluation for each run that has a method to try, with no outcomes yet."""
        evaluations = []
        for label, run in self.runs.items():
            methods = [name for name in self.methods if self.study != "suite" or find_method(name).suits(run)]
            if methods:
                evaluations.append(Evaluation(self, label, run, methods))
        return evaluations

    def require_routes(self) -> None:
        """Draw the trials, and raise `InputError` if a start or a goal has no safe route. Nothing is simulated."""
        for evaluation in self.evaluations():
            evaluation.draw()


type Grid = Sequence[Experiment]


class DrawnTrials(NamedTuple):
    """The trials that all methods of an evaluation share."""

    conditions: "Conditions"
    """The start, goal and physical parameters of every trial, with `episodes` rows for each scenario in turn."""
    layouts: Sequence[Layout]
    """The obstacles in each trial of a scenario. They are the same for every scenario."""


@dataclass(eq=False)
class Evaluation:
    """The results of one run in one experiment. `run_grid` fills in `outcomes` and `episodes`."""

    experiment: Experiment
    label: str
    """The run's key in `experiment.runs`."""
    run: ConfiguredRun
    methods: Sequence[str]
    outcomes: dict[ScenarioAndMethod, list["Outcome"]] = field(default_factory=dict)
    episodes: dict[ScenarioAndMethod, dict[int, Episode]] = field(default_factory=dict)
    """The few episodes that are kept, by trial index: the example, the first success if the example failed, and the
    first `FAILURES_KEPT` failures of each cause."""

    @cached_property
    def objects(self) -> Mapping[str, ConfiguredRun]:
        """The run with each of the task's `[[objects]]`, by its name. It is empty for trials of one object."""
        return open_objects(self.run)

    @property
    def subject(self) -> str:
        """What is pushed, in words: the object's name, the names of a few, or their number."""
        names = list(self.objects) or [self.run.obj.name]
        return listed(names) if len(names) <= MOST_NAMED_OBJECTS else counted(len(names), "object")

    def draw(self) -> None:
        """Draw the trials now, and raise `InputError` if one has no safe route or no plan."""
        _ = self.scenes if self.objects else self.trials

    @cached_property
    def scenes(self) -> Sequence["TableScene"]:
        """The trials of the task's `[[objects]]`, drawn on first use. Raises `InputError` if one has no plan."""
        from phys2real.evaluation.scenes import listed_scenes

        return listed_scenes(self.objects, self.experiment.priors, self.experiment.episodes, self.experiment.seed)

    def layout(self, index: int) -> Layout:
        """The obstacles in the trial with this index."""
        return self.run.surroundings.obstacles if self.objects else self.trials.layouts[index]

    @cached_property
    def trials(self) -> DrawnTrials:
        """The trials of one object, drawn on first use. Raises `InputError` if a start or a goal has no safe route."""
        from phys2real.evaluation.layouts import among_obstacles, com_area_of
        from phys2real.evaluation.trials import standard_trials

        experiment, run = self.experiment, self.run
        conditions = experiment.conditions
        if conditions is None:
            conditions = standard_trials(
                experiment.first_run, experiment.scenarios, experiment.episodes, experiment.seed
            )
        has_edges = bool(run.surroundings.table)
        com_area = com_area_of(run, conditions, experiment.scenarios, self.methods) if has_edges else None
        return DrawnTrials(*among_obstacles(run, conditions, len(experiment.scenarios), experiment.seed, com_area))

    @cached_property
    def results(self) -> list["Result"]:
        """The statistics of each scenario and method, in that order. Read this only once all trials have run."""
        from phys2real.evaluation.statistics import summarise

        baselines = [name for name in self.methods if find_method(name).is_reference]
        return [
            summarise(
                scenario.name,
                method,
                self.outcomes[scenario.name, method],
                {name: self.outcomes[scenario.name, name] for name in baselines if name != method},
            )
            for scenario in self.experiment.scenarios
            for method in self.methods
        ]

    @property
    def steps(self) -> int:
        """The number of control steps that each goal lasts for."""
        return max(1, math.floor(self.experiment.seconds * self.run.settings.rate + 1e-9))

    def total_steps(self, method: str) -> int:
        """The number of control steps in a whole trial of the method, with its probing and all goals."""
        probing = find_method(method).probing_steps(self.run)
        if self.objects:
            return (probing + self.steps) * len(self.run.protocol.object_goals)
        return probing + self.steps * len(self.run.task.trial_goals)

    @property
    def example(self) -> int:
        """Index of the trial that reports show. It is fixed in advance, so it is never picked for looking good."""
        return min(EXAMPLE_TRIAL, self.experiment.episodes - 1)

    @property
    def shown_label(self) -> str:
        """The run's label where the experiment has several runs to tell apart, and otherwise an empty string."""
        return self.label if len(self.experiment.runs) > 1 else ""

    @property
    def title(self) -> str:
        title = f"{self.subject}, simulated {ENGINE_TITLES[self.experiment.engine]}"
        return f"Run {self.label}: {title}" if self.shown_label else title

    @property
    def priors(self) -> dict[str, tuple[Belief, str]]:
        """Each scenario's prior and its source, by the scenario's name; or with `[[objects]]`, each object's."""
        if not self.objects:
            return {each.name: (each.prior, each.prior_source) for each in self.experiment.scenarios}
        priors = {}
        for each, run in zip(self.run.protocol.objects, self.objects.values(), strict=True):
            given = self.experiment.priors.get(each.name)
            (scenario,) = choose_scenarios(run.obj, [RANDOM_SCENARIO], given, Path(each.prior or "given").name)
            priors[each.name] = scenario.prior, scenario.prior_source
        return priors

    def outcomes_of(self, method: str) -> list["Outcome"]:
        """The method's outcomes in all scenarios together."""
        return [
            outcome
            for scenario in self.experiment.scenarios
            for outcome in self.outcomes.get((scenario.name, method), ())
        ]

    def to_json(self) -> dict[str, Any]:
        """The settings and the results, as results.json holds them."""
        objects = [
            each.model_dump(exclude={"object", "prior"}, exclude_none=True) for each in self.run.protocol.objects
        ]
        return {
            "object": self.subject,
            **({"objects": objects} if objects else {}),
            "engine": self.experiment.engine,
            "simulated": True,
            "seconds": self.experiment.seconds,
            **self.run.settings.pace._asdict(),
            "seed": self.experiment.seed,
            "tolerances": self.run.settings.tolerances.model_dump(),
            "priors": {
                name: {"mean": prior.mean, "sigma": prior.sigma, "source": source}
                for name, (prior, source) in self.priors.items()
            },
            "results": [result.model_dump() for result in self.results],
        }


def in_world_of(run: ConfiguredRun, other: ConfiguredRun) -> ConfiguredRun:
    """`run` with the object, the task and the trial of `other`. It keeps its own rate, step size and correction."""
    world = other.settings
    run = run.with_settings(
        pusher=world.pusher,
        workspace=world.workspace,
        goal_margin=world.goal_margin,
        starts=world.starts,
        goals=world.goals,
        near_start_share=world.near_start_share,
        tolerances=world.tolerances,
        goal_yaw=world.goal_yaw,
        randomisation=world.randomisation,
    )
    run = run.with_focus(world.twin.focus).with_protocol(trial=other.protocol.trial)
    return replace(run.with_surroundings(**dict(other.surroundings)), pushed=other.obj)


def run_grid(
    grid: Grid,
    device: str = "cpu",
    on_batch: Callable[[Evaluation, "Batch"], None] = lambda evaluation, batch: None,
    spectate: Spectate = lambda evaluation: nullcontext(),
) -> list[Evaluation]:
    """Run every experiment, with progress on standard error, and return an evaluation for each experiment and run.

    Args:
        grid: The experiments.
        device: The torch device that the simulation runs on.
        on_batch: Called with all episodes of each scenario and method, before most of them are dropped.
        spectate: Lets a viewer watch each evaluation step by step.
    """
    evaluations = [evaluation for experiment in grid for evaluation in experiment.evaluations()]
    for evaluation in evaluations:
        # A goal with no route is refused now, before any trial has run. Random layouts are drawn only when they are
        # needed, because the controller reuses their routes from a cache of limited size.
        if not evaluation.run.protocol.trial.layout:
            evaluation.draw()
    for evaluation in evaluations:
        with spectate(evaluation) as spectator:
            _measure(evaluation, device, on_batch, spectator)
    return evaluations


def evaluate_run(run: ConfiguredRun, methods: Sequence[str], episodes: int, **options: Any) -> Evaluation:
    """Run a grid of one experiment and one run, on the CPU.

    Args:
        run: The run, with its object and task.
        methods: The names of the methods to try.
        episodes: Trials for each scenario and method.
        options: Further fields of `Experiment`.
    """
    (evaluation,) = run_grid([Experiment({run.name: run}, methods, episodes, **options)])
    return evaluation


def _measure(
    evaluation: Evaluation, device: str, on_batch: Callable[[Evaluation, "Batch"], None], spectator: "Spectator | None"
) -> None:
    experiment = evaluation.experiment
    name = ", ".join(filter(None, (experiment.name, evaluation.shown_label))) or "trials"
    judged_batches = _arranging if evaluation.objects else _pushing_one
    with Progress() as progress:
        for batch, outcomes in judged_batches(evaluation, device, spectator, progress, f"{name} ({experiment.engine})"):
            _add_batch(evaluation, batch, outcomes)
            on_batch(evaluation, batch)


def _pushing_one(
    evaluation: Evaluation, device: str, spectator: "Spectator | None", progress: Progress, name: str
) -> Iterator[tuple["Batch", list["Outcome"]]]:
    from phys2real.evaluation.outcomes import judge
    from phys2real.evaluation.trials import run_trials

    experiment, run = evaluation.experiment, evaluation.run
    bar = f"{name}, control step"
    total = sum(map(evaluation.total_steps, evaluation.methods))
    steps_done = itertools.count(1)
    progress.show(bar, 0, total)
    conditions, layouts = evaluation.trials
    seconds = evaluation.steps * run.settings.period
    for batch in run_trials(
        run,
        experiment.scenarios,
        evaluation.methods,
        conditions,
        engine=experiment.engine,
        steps=evaluation.steps,
        seed=experiment.seed,
        device=device,
        on_step=lambda method: progress.show(bar, next(steps_done), total, method),
        spectator=spectator,
        layouts=[*layouts] * len(experiment.scenarios),
    ):
        probing = find_method(batch.method).probing_seconds(run)
        yield batch, [judge(episode, run, seconds, batch.is_scored, probing) for episode in batch.episodes]


def _arranging(
    evaluation: Evaluation, device: str, spectator: "Spectator | None", progress: Progress, name: str
) -> Iterator[tuple["Batch", list["Outcome"]]]:
    from phys2real.evaluation.arranging import run_scenes
    from phys2real.evaluation.trials import Batch

    experiment = evaluation.experiment

    def show(number: int, done: int, total: int) -> None:
        methods = evaluation.methods
        progress.show(f"{name}, goal", number * total + done, len(methods) * total, methods[number])

    for number, method in enumerate(evaluation.methods):
        trials = run_scenes(
            evaluation.scenes,
            method,
            engine=experiment.engine,
            seconds=experiment.seconds,
            device=device,
            on_progress=partial(show, number),
            spectator=spectator,
        )
        batch = Batch(experiment.scenarios[0], method, [each.episode for each in trials], find_method(method).is_scored)
        yield batch, [each.outcome for each in trials]


def _add_batch(evaluation: Evaluation, batch: "Batch", outcomes: list["Outcome"]) -> None:
    """Keep the batch's outcomes, and a few of its episodes. Those are copied, so that its arrays can be freed."""
    successes_kept = 0 if outcomes[evaluation.example].success else 1
    seen: Counter[str | None] = Counter()
    kept = {}
    for index, outcome in enumerate(outcomes):
        seen[outcome.cause] += 1
        if index == evaluation.example or seen[outcome.cause] <= (successes_kept if outcome.success else FAILURES_KEPT):
            kept[index] = copy.deepcopy(batch.episodes[index])
    evaluation.outcomes[batch.scenario.name, batch.method] = outcomes
    evaluation.episodes[batch.scenario.name, batch.method] = kept
