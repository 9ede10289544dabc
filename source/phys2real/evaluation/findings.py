"""`Findings`: the evaluations of one grid, grouped in the ways that the summary, the report and the JSON need."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from phys2real.core.files import Record
from phys2real.core.reports import wilson
from phys2real.evaluation.grid import Evaluation, Factor, Study
from phys2real.evaluation.statistics import Pairing, Result, margin_of_mean, summarise
from phys2real.evaluation.suite import SUITE, SUITE_BASELINE, SUITE_VERSION
from phys2real.runs.run import ConfiguredRun

ENVELOPE_SUCCESS = 0.9
"""The success rate at which a value of a factor counts as inside the operating envelope."""


@dataclass(frozen=True)
class EnvelopeCurve:
    """Success against one factor of the operating envelope."""

    factor: Factor
    results: list[Result]
    """One for each of the factor's values."""

    @property
    def working(self) -> range:
        """Indices of the unbroken stretch of values that reach `ENVELOPE_SUCCESS`, around the best trained value."""
        rates = [result.success_rate for result in self.results]
        low, high = self.factor.trained
        best = max(range(len(rates)), key=lambda index: (low <= self.factor.values[index] <= high, rates[index]))
        failing = [index for index, rate in enumerate(rates) if rate < ENVELOPE_SUCCESS]
        first = max((index + 1 for index in failing if index <= best), default=0)
        end = min((index for index in failing if index >= best), default=len(rates))
        return range(first, end)

    @property
    def holds(self) -> tuple[float, float] | None:
        """The smallest and the largest value of that stretch, or None if it is empty."""
        working = self.working
        return (self.factor.values[working[0]], self.factor.values[working[-1]]) if working else None

    def to_json(self) -> dict[str, Any]:
        return {
            "factor": self.factor.name,
            "trained": self.factor.trained,
            "holds": self.holds,
            "values": self.factor.values,
            "results": [result.model_dump() for result in self.results],
        }


class SweepPoint(NamedTuple):
    """One setting of the sweep."""

    factor: Factor
    evaluation: Evaluation

    @property
    def value(self) -> float:
        """The factor's value, in SI units."""
        return self.factor.values[0]

    def to_json(self) -> dict[str, Any]:
        results = [result.model_dump() for result in self.evaluation.results]
        return {"factor": self.factor.name, "value": self.value, "results": results}


class RunPairing(NamedTuple):
    """A run compared with the first run of its experiment, on one scenario and method."""

    run: str
    against: str
    object: str
    pairing: Pairing

    def to_json(self) -> dict[str, Any]:
        row = {"scenario": self.pairing.new.scenario, "method": self.pairing.new.method}
        return {"run": self.run, "against": self.against, "object": self.object} | row | self.pairing.to_json()


class SuiteRow(NamedTuple):
    """One method on one task of the suite."""

    task: str
    method: str
    result: Result | None
    """None if the run cannot push the task's objects with this method."""
    baseline: str | None = None
    pairing: Pairing | None = None
    """The comparison with the `baseline` method, on the same trials."""

    def to_json(self) -> dict[str, Any]:
        against = None
        if (pairing := self.pairing) is not None:
            against = {"method": self.baseline, "gained": pairing.gained, "lost": pairing.lost, "time": pairing.time}
        result = None if self.result is None else self.result.model_dump()
        return {"task": self.task, "method": self.method, "result": result, "against": against}


class PooledSeeds(Record):
    """One scenario and method, pooled over runs that differ only in their training seed. Intervals are 95%."""

    runs: tuple[str, ...]
    seeds: tuple[int, ...]
    object: str
    scenario: str
    method: str
    episodes: int
    """Trials of all the runs together."""
    successes: int
    success_rate: float
    success_interval: tuple[float, float]
    """Student's t interval over the runs' rates. The runs share their trials, so it is at least as wide as Wilson's
    interval for the trials of one run."""
    success_range: tuple[float, float]
    """The success rates of the worst and the best run."""
    time: float
    time_interval: tuple[float, float]
    """Student's t interval over the runs' mean times [s]."""


class PooledObjects(Record):
    """One run and method, pooled over all objects and scenarios."""

    run: str
    engine: str
    objects: int
    result: Result
    worst_object: str
    worst: Result
    """The result of the object and scenario with the lowest success rate."""


@dataclass(frozen=True)
class Findings:
    """All that one `eval` or `train` measured. A part is empty if the grid had no experiment for it."""

    measured: Sequence[Evaluation]
    """The evaluations that `run_grid` returned."""

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        """The evaluations of the standard trial or the suite: one for each object, run and engine."""
        return [each for each in self.measured if each.experiment.is_reported_in_full]

    @property
    def results(self) -> list[Result]:
        """The statistics of each object, run, scenario and method, in that order."""
        return [result for evaluation in self.evaluations for result in evaluation.results]

    @cached_property
    def sweep(self) -> list[SweepPoint]:
        return [SweepPoint(factor, evaluation) for factor, evaluation in self._with_factor("sweep")]

    @cached_property
    def envelope(self) -> list[EnvelopeCurve]:
        """A curve for each factor, measured on the first scenario of the first evaluation."""
        renamed = {"scenario": self.evaluations[0].experiment.scenarios[0].name}
        return [
            EnvelopeCurve(factor, [result.model_copy(update=renamed) for result in evaluation.results])
            for factor, evaluation in self._with_factor("envelope")
        ]

    @cached_property
    def pairings(self) -> list[RunPairing]:
        """Each later run compared with the first, for every object, scenario and method."""
        return _pair_runs(self.evaluations)

    @cached_property
    def comparison(self) -> dict[str, Pairing]:
        """A fine-tuned run compared with its parent, by the name of the world."""
        return {each.pairing.new.scenario: each.pairing for each in _pair_runs(self._of("comparison"))}

    @cached_property
    def pooled(self) -> list[PooledSeeds]:
        """A row for each scenario and method of every training set-up that has runs with different seeds."""
        rows = []
        for group in _grouped(self._of("standard"), lambda each: _training_setup(each.run)):
            by_seed = _grouped(group, lambda each: each.run.info.seed)
            runs = [same_seed[0] for same_seed in by_seed]  # a second run of one seed is no new evidence
            if len(runs) > 1:
                rows += [_pool_seeds(runs, results) for results in zip(*(each.results for each in runs), strict=True)]
        return rows

    @cached_property
    def over_objects(self) -> list[PooledObjects]:
        """A row for each method of every run that pushed more than one object on an engine."""
        return [
            _pool_objects(group, method)
            for group in _grouped(self._of("standard"), lambda each: (each.label, each.experiment.engine))
            if len(group) > 1
            for method in group[0].methods
        ]

    @cached_property
    def suite(self) -> list[SuiteRow]:
        """A row for every task of the suite and every method, with the trials of the task's objects together."""
        evaluations = self._of("suite")
        if not evaluations:
            return []
        methods = evaluations[0].experiment.methods
        baseline = SUITE_BASELINE if SUITE_BASELINE in methods else methods[0]
        rows = []
        for task in SUITE:
            outcomes = {
                method: [outcome for each in evaluations for outcome in each.outcomes.get((task.name, method), [])]
                for method in methods
            }
            for method, own in outcomes.items():
                row = SuiteRow(task.name, method, summarise(task.name, method, own) if own else None)
                if own and method != baseline and len(own) == len(outcomes[baseline]):
                    pairing = Pairing.of(task.name, method, outcomes[baseline], own)
                    row = row._replace(baseline=baseline, pairing=pairing)
                rows.append(row)
        return rows

    def to_json(self) -> dict[str, Any]:
        """What `eval --json` prints, apart from the summary and the report's path."""
        if self.suite:
            first = self.evaluations[0]
            return {
                "suite_version": SUITE_VERSION,
                "run": first.label,
                "engine": first.experiment.engine,
                "seed": first.experiment.seed,
                "simulated": True,
                "suite": [row.to_json() for row in self.suite],
            }
        return to_json_together(self.evaluations) | self.studies_to_json()

    def studies_to_json(self) -> dict[str, Any]:
        """The parts other than the evaluations themselves, as far as they were measured."""
        parts = {
            "sweep": [point.to_json() for point in self.sweep],
            "envelope": [curve.to_json() for curve in self.envelope],
            "comparison": [{"world": world} | pairing.to_json() for world, pairing in self.comparison.items()],
            "pairings": [pairing.to_json() for pairing in self.pairings],
            "pooled": [pooled.model_dump() for pooled in self.pooled],
            "over_objects": [each.model_dump() for each in self.over_objects],
        }
        return {name: rows for name, rows in parts.items() if rows}

    def _of(self, study: Study) -> list[Evaluation]:
        return [each for each in self.measured if each.experiment.study == study]

    def _with_factor(self, study: Study) -> list[tuple[Factor, Evaluation]]:
        return [(each.experiment.factor, each) for each in self._of(study) if each.experiment.factor]


def to_json_together(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """The first evaluation's settings, with the results of all of them, each marked with its run and object."""
    results = [
        {"run": evaluation.label, "object": evaluation.subject} | result.model_dump()
        for evaluation in evaluations
        for result in evaluation.results
    ]
    return evaluations[0].to_json() | {"results": results}


def _grouped(evaluations: Iterable[Evaluation], key: Callable[[Evaluation], Hashable]) -> list[list[Evaluation]]:
    """The evaluations in groups of equal `key`, in the order of their first members."""
    groups: dict[Hashable, list[Evaluation]] = {}
    for evaluation in evaluations:
        groups.setdefault(key(evaluation), []).append(evaluation)
    return list(groups.values())


def _pair_runs(evaluations: Sequence[Evaluation]) -> list[RunPairing]:
    pairings = []
    for first, *others in _grouped(evaluations, lambda each: id(each.experiment)):
        for other in others:
            for result in other.results:
                key = result.scenario, result.method
                pairing = Pairing.of(*key, first.outcomes[key], other.outcomes[key])
                pairings.append(RunPairing(other.label, first.label, first.subject, pairing))
    return pairings


def _training_setup(run: ConfiguredRun) -> str:
    """A text that is equal for two runs if their training differed only in the seed, and they push the same object."""
    task = run.info.task.model_dump_json()
    phases = [phase.model_dump_json(exclude={"rsl_rl"}) for phase in run.info.phases]
    algorithms = [phase.rsl_rl.get("algorithm") for phase in run.info.phases]
    return repr((task, phases, algorithms, run.info.object, run.obj))


def _pool_seeds(evaluations: Sequence[Evaluation], results: Sequence[Result]) -> PooledSeeds:
    rates = np.array([result.success_rate for result in results])
    mean_times = np.array([result.time for result in results])
    trials = results[0].episodes
    low, high = wilson(round(rates.mean() * trials), trials)
    rate_margin = margin_of_mean(rates)
    time_margin = margin_of_mean(mean_times)
    return PooledSeeds(
        runs=tuple(evaluation.label for evaluation in evaluations),
        seeds=tuple(evaluation.run.info.seed for evaluation in evaluations),
        object=evaluations[0].subject,
        scenario=results[0].scenario,
        method=results[0].method,
        episodes=trials * len(results),
        successes=sum(result.successes for result in results),
        success_rate=rates.mean(),
        success_interval=(max(min(rates.mean() - rate_margin, low), 0), min(max(rates.mean() + rate_margin, high), 1)),
        success_range=(rates.min(), rates.max()),
        time=mean_times.mean(),
        time_interval=(max(mean_times.mean() - time_margin, 0), mean_times.mean() + time_margin),
    )


def _pool_objects(evaluations: Sequence[Evaluation], method: str) -> PooledObjects:
    named = [(each.run.obj.name, result) for each in evaluations for result in each.results if result.method == method]
    worst_object, worst = min(named, key=lambda pair: (pair[1].success_rate, pair[1].tight_rate))
    return PooledObjects(
        run=evaluations[0].label,
        engine=evaluations[0].experiment.engine,
        objects=len(evaluations),
        result=summarise("all", method, [outcome for each in evaluations for outcome in each.outcomes_of(method)]),
        worst_object=worst_object,
        worst=worst,
    )
