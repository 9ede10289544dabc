"""A run's operating envelope: one factor at a time, inside and outside the range that it was trained with."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.factors import Factor, factors
from phys2real.evaluation.protocol import standard_trials
from phys2real.evaluation.statistics import Result

HOLDS = 0.9
"""The share of successes that counts as working."""


@dataclass(frozen=True)
class Curve:
    factor: Factor
    results: list[Result]
    """One for each of the factor's values."""

    @property
    def working(self) -> range:
        """The indices of the unbroken stretch of working values around the best trained one."""
        rates = [result.success_rate for result in self.results]
        low, high = self.factor.trained
        best = max(range(len(rates)), key=lambda index: (low <= self.factor.values[index] <= high, rates[index]))
        failing = [index for index, rate in enumerate(rates) if rate < HOLDS]
        first = max((index + 1 for index in failing if index <= best), default=0)
        end = min((index for index in failing if index >= best), default=len(rates))
        return range(first, end)

    @property
    def holds(self) -> tuple[float, float] | None:
        """The least and the greatest of those values."""
        working = self.working
        return (self.factor.values[working[0]], self.factor.values[working[-1]]) if working else None


@dataclass(frozen=True)
class Envelope:
    method: str
    case: str
    curves: list[Curve]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "factor": curve.factor.name,
                "trained": curve.factor.trained,
                "holds": curve.holds,
                "values": curve.factor.values,
                "results": [result.model_dump() for result in curve.results],
            }
            for curve in self.curves
        ]


def measure_envelope(
    base: Evaluation, method: str, episodes: int, device: str, show: Callable[[int, int], None]
) -> Envelope:
    """The envelope on the first case of `base`. What is not varied is drawn as in training, alike for every value."""
    case = base.cases[0]
    all_factors = factors(base.run, base.engine, base.seed)
    steps_done = itertools.count(1)
    curves = []
    for factor in all_factors:
        cases = [replace(case, name=str(value)) for value in factor.values]
        trials = standard_trials(base.run, cases, episodes, base.seed)
        for index, value in enumerate(factor.values):
            factor.apply(trials.rows(slice(index * episodes, (index + 1) * episodes)), value)
        varied = Evaluation(base.run, base.engine, cases, base.seconds, base.seed)
        varied.measure([method], trials, device, lambda _: show(next(steps_done), len(all_factors) * base.steps))
        curves.append(Curve(factor, [result.model_copy(update={"scenario": case.name}) for result in varied.results]))
    return Envelope(method, case.name, curves)
