"""A whole evaluation: its settings, every trial's outcome, and the few episodes that a report draws."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from phys2real.control.cases import Case
from phys2real.control.registry import find_method
from phys2real.core.episode import Episode
from phys2real.evaluation.layouts import among_obstacles, com_area_of
from phys2real.evaluation.outcomes import Outcome, judge
from phys2real.evaluation.statistics import Result, paired_ratio, summarise, times
from phys2real.evaluation.trials import Batch, Spectator, run_trials, standard_trials
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.task.state import Conditions
from phys2real.task.surroundings import Layout

ENGINE_TITLES = {"planar": "the planar engine", "isaaclab": "the Franka in Isaac Lab"}
EXAMPLE_TRIAL = 3
"""The index of the trial that reports show. It starts at 135°, so it has to turn as well as travel."""
FAILURES_KEPT = 6
"""How many failed episodes are kept for each case, method and cause."""

type Key = tuple[str, str]
"""A case's name and a method's."""


@dataclass
class Evaluation:
    """One run on one engine. `measure` fills in the fields after `label`."""

    run: Run
    engine: Engine
    cases: Sequence[Case]
    seconds: float
    seed: int
    label: str = ""
    """What tells the run apart, where several are evaluated."""
    conditions: Conditions | None = None
    """Every trial's conditions: as many rows for each case in turn."""
    layouts: Sequence[Layout] = ()
    """The obstacles in each trial of a case. Every case has the same."""
    outcomes: dict[Key, list[Outcome]] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    examples: dict[Key, Episode] = field(default_factory=dict)
    """One trial of each case and method. It is fixed in advance, not picked for looking good."""
    failures: dict[Key, dict[int, Episode]] = field(default_factory=dict)
    """The first few failed trials of each cause, by their index."""
    successes: dict[Key, dict[int, Episode]] = field(default_factory=dict)
    """The first trial that succeeded, by its index, if the example is a failure."""

    @property
    def steps(self) -> int:
        """The control steps that each goal lasts for."""
        return max(1, math.floor(self.seconds * self.run.settings.rate + 1e-9))

    def total_steps(self, method: str) -> int:
        """The control steps of a whole trial."""
        return find_method(method).probing_steps(self.run) + self.steps * len(self.run.settings.trial_goals)

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(method for _, method in self.outcomes))

    @property
    def title(self) -> str:
        title = f"{self.run.obj.name}, simulated on {ENGINE_TITLES[self.engine]}"
        return f"Run {self.label}: {title}" if self.label else title

    def measure(
        self,
        methods: Sequence[str],
        trials: int | Conditions,
        device: str,
        on_step: Callable[[str], None] = lambda method: None,
        on_batch: Callable[[Batch], None] = lambda batch: None,
        spectator: Spectator | None = None,
    ) -> None:
        """Run this many standard trials of each case and method, or these very ones."""
        if isinstance(trials, int):
            trials = standard_trials(self.run, self.cases, trials, self.seed)
        com_area = com_area_of(self.run, trials, self.cases, methods) if self.run.settings.table else None
        self.conditions, self.layouts = among_obstacles(self.run, trials, len(self.cases), self.seed, com_area)
        options: dict[str, Any] = {"engine": self.engine, "steps": self.steps, "seed": self.seed, "device": device}
        options["layouts"] = [*self.layouts] * len(self.cases)
        for batch in run_trials(
            self.run, self.cases, methods, self.conditions, on_step=on_step, spectator=spectator, **options
        ):
            self._keep(batch)
            on_batch(batch)
        references = [name for name in methods if find_method(name).is_reference]
        self.results = [self._result(case.name, method, references) for case in self.cases for method in methods]

    def _keep(self, batch: Batch) -> None:
        """Episodes are copied, so that the batch's memory can be freed."""
        key = batch.case.name, batch.method
        seconds = self.steps * self.run.settings.period
        probing = find_method(batch.method).probing_seconds(self.run)
        outcomes = [judge(episode, self.run, seconds, batch.is_scored, probing) for episode in batch.episodes]
        self.outcomes[key] = outcomes
        example = min(EXAMPLE_TRIAL, len(outcomes) - 1)
        self.examples[key] = copy.deepcopy(batch.episodes[example])
        succeeded = [] if outcomes[example].success else [index for index, each in enumerate(outcomes) if each.success]
        self.successes[key] = {index: copy.deepcopy(batch.episodes[index]) for index in succeeded[:1]}
        self.failures[key] = {}
        for cause in dict.fromkeys(outcome.cause for outcome in outcomes if outcome.cause):
            failed = [index for index, outcome in enumerate(outcomes) if outcome.cause == cause]
            self.failures[key] |= {index: copy.deepcopy(batch.episodes[index]) for index in failed[:FAILURES_KEPT]}

    def _result(self, case: str, method: str, references: Sequence[str]) -> Result:
        own = self.outcomes[case, method]
        others = [name for name in references if name != method]
        ratios = {name: paired_ratio(times(own), times(self.outcomes[case, name])) for name in others}
        time_against = {name: ratio for name, ratio in ratios.items() if ratio}
        return summarise(case, method, own).model_copy(update={"time_against": time_against})

    def to_json(self) -> dict[str, Any]:
        return {
            "object": self.run.obj.name,
            "engine": self.engine,
            "simulated": True,
            "seconds": self.seconds,
            "seed": self.seed,
            "tolerances": self.run.settings.tolerances.model_dump(),
            "priors": {
                case.name: {"mean": case.prior.mean, "sigma": case.prior.sigma, "source": case.prior_source}
                for case in self.cases
            },
            "results": [result.model_dump() for result in self.results],
        }


def to_json_together(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """The first one's settings, with the results of them all, each under its run and its object."""
    results = [
        {"run": evaluation.label or evaluation.run.name, "object": evaluation.run.obj.name} | result.model_dump()
        for evaluation in evaluations
        for result in evaluation.results
    ]
    return evaluations[0].to_json() | {"results": results}
