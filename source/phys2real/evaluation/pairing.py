"""Two runs on the same trials, and several training seeds of one set-up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from phys2real.core.files import Record
from phys2real.core.intervals import wilson
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.statistics import Ratio, Result, margin_of_mean, paired_ratio, summarise, times
from phys2real.runs.run import Run

NOTABLE_TIME = 0.05
"""A run is called faster or slower only if the whole interval is this share of the time away from no change."""


@dataclass(frozen=True)
class Pairing:
    """A new run against an old one, on the same trials."""

    old: Result
    new: Result
    gained: int
    """The trials in which only the new run succeeded."""
    lost: int
    time: Ratio | None
    """The new run's time over the old one's."""

    @classmethod
    def of(cls, case: str, method: str, old: Sequence[Outcome], new: Sequence[Outcome]) -> "Pairing":
        pairs = list(zip(old, new, strict=True))
        return cls(
            old=summarise(case, method, old),
            new=summarise(case, method, new),
            gained=sum(after.success and not before.success for before, after in pairs),
            lost=sum(before.success and not after.success for before, after in pairs),
            time=paired_ratio(times(new), times(old)),
        )

    @property
    def verdict(self) -> str:
        """Success goes by McNemar's exact test. Where that shows nothing, time decides."""
        changed = self.gained + self.lost
        if changed and stats.binomtest(self.gained, changed).pvalue < 0.05:
            return "better" if self.gained > self.lost else "REGRESSION"
        _, least, most = self.time or (1.0, 1.0, 1.0)
        if least > 1 + NOTABLE_TIME:
            return "slower"
        return "faster" if most < 1 - NOTABLE_TIME else "no clear change"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"old": self.old.model_dump(), "new": self.new.model_dump(), "verdict": self.verdict}


class RunPairing(NamedTuple):
    """A run against the first of those that were evaluated together."""

    run: str
    against: str
    object: str
    pairing: Pairing

    def to_json(self) -> dict[str, Any]:
        names = {"run": self.run, "against": self.against, "object": self.object}
        return (
            names | {"scenario": self.pairing.new.scenario, "method": self.pairing.new.method} | self.pairing.to_json()
        )


class Pooled(Record):
    """One case and method, over runs that differ only in their training seed. Intervals are 95%."""

    runs: tuple[str, ...]
    seeds: tuple[int, ...]
    object: str
    scenario: str
    method: str
    episodes: int
    successes: int
    """With `episodes`, the total over the runs."""
    success_rate: float
    success_interval: tuple[float, float]
    """Student's interval over the runs' rates, widened to Wilson's for one run's count, as they share their trials."""
    success_range: tuple[float, float]
    """The worst run's rate and the best one's."""
    time: float
    time_interval: tuple[float, float]
    """Student's interval over the runs' mean times."""


def pair_runs(evaluations: Sequence[Evaluation]) -> list[RunPairing]:
    """Each later run against the first, for every case and method."""
    first, *others = evaluations
    pairings = []
    for other in others:
        for result in other.results:
            key = result.scenario, result.method
            pairing = Pairing.of(*key, first.outcomes[key], other.outcomes[key])
            pairings.append(RunPairing(other.label, first.label, first.run.obj.name, pairing))
    return pairings


def pool_seeds(evaluations: Sequence[Evaluation]) -> list[Pooled]:
    """A row for each case and method of every set-up that was trained with more than one seed."""
    groups: dict[str, dict[int, Evaluation]] = {}
    for evaluation in evaluations:
        seeds = groups.setdefault(_set_up(evaluation.run), {})
        seeds.setdefault(evaluation.run.info.seed, evaluation)  # a second run of one seed is no new evidence
    return [
        _pooled(seeds, results)
        for seeds in groups.values()
        if len(seeds) > 1
        for results in zip(*(evaluation.results for evaluation in seeds.values()), strict=True)
    ]


def _set_up(run: Run) -> str:
    """All that decided a run's training, but for its seed and its parent's name."""
    settings = run.info.settings.model_dump_json()
    phases = [phase.model_dump_json(exclude={"rsl_rl"}) for phase in run.info.phases]
    algorithms = [phase.rsl_rl.get("algorithm") for phase in run.info.phases]
    return repr((settings, phases, algorithms, run.info.object, run.obj))


def _pooled(seeds: dict[int, Evaluation], results: Sequence[Result]) -> Pooled:
    rates = np.array([result.success_rate for result in results])
    mean_times = np.array([result.time for result in results])
    trials = results[0].episodes
    low, high = wilson(round(rates.mean() * trials), trials)
    rate_margin = margin_of_mean(rates)
    time_margin = margin_of_mean(mean_times)
    return Pooled(
        runs=tuple(evaluation.label for evaluation in seeds.values()),
        seeds=tuple(seeds),
        object=next(iter(seeds.values())).run.obj.name,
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
