"""A fine-tuned run against the one that it came from, on the same trials, in the twin and in the default world.

Two runs on the same trials, and several training seeds of one set-up.

One run's figures over several objects.

Whether methods or runs that met the same trials differ, over all objects and cases together.

The cases and objects of an evaluation share their starts and physical parameters: trial 7 of one is trial 7 of the
next. Such trials are not independent evidence, so each set of them counts once, with its mean.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from phys2real.control.cases import RANDOM_CASE, choose_cases
from phys2real.control.registry import DEFAULT_METHOD
from phys2real.core.files import Record
from phys2real.core.reports import wilson
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.statistics import Ratio, Result, margin_of_mean, paired_ratio, summarise, times
from phys2real.evaluation.trials import standard_trials, trial_sampler
from phys2real.geometry.offsets import describe
from phys2real.runs.run import Run
from phys2real.task.settings import Focus, Randomisation
from phys2real.task.state import Conditions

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


_WORLD = (
    "pusher",
    "workspace",
    "obstacles",
    "table",
    "goal_margin",
    "starts",
    "goals",
    "near_start_share",
    "trial",
    "tolerances",
    "goal_yaw",
    "randomisation",
    "focus",
)
"""The settings that make the trials. The others belong to a policy."""


@dataclass(frozen=True)
class Comparison:
    pairings: dict[str, Pairing]
    """The new run against the old one, by the name of the world."""
    note: str

    def to_json(self) -> list[dict[str, Any]]:
        return [{"world": world} | pairing.to_json() for world, pairing in self.pairings.items()]


def in_world_of(run: Run, other: Run) -> Run:
    """`run` on the trials of `other`. It keeps its own rate, step and correction."""
    world = {name: getattr(other.settings, name) for name in _WORLD}
    return replace(run.with_settings(**world), pushed=other.obj)


def _worlds(new: Run, episodes: int) -> Iterator[tuple[str, Run, Conditions]]:
    seed = new.info.seed
    focus = new.settings.focus
    cases = choose_cases(new.obj, [RANDOM_CASE])
    sampler = trial_sampler(new, seed + 1)
    in_twin = standard_trials(new, cases, episodes, seed)
    if focus.com:
        in_twin.com = sampler.inside(focus.com, episodes)
    yield "twin", new, in_twin
    if focus.situations:
        # A twin keeps no obstacles, and a start near a logged one may have no route among those of the task.
        trial = new.settings.trial.model_copy(update={"layout": None})
        free = new.with_settings(obstacles=(), table=(), trial=trial)
        yield "twin, logged failures", free, replace(in_twin, **sampler.near(focus.situations, episodes))
    default = new.with_settings(randomisation=Randomisation(), focus=Focus())
    yield "default", default, standard_trials(default, cases, episodes, seed)


def compare(old: Run, new: Run, episodes: int, device: str, show: Callable[[int, int], None]) -> Comparison:
    """Both runs use the default method, with no prior, on the planar engine."""
    worlds = list(_worlds(new, episodes))
    cases = choose_cases(new.obj, [RANDOM_CASE])

    def outcomes(run: Run, trials: Conditions) -> list[Outcome]:
        evaluation = Evaluation(run, "planar", cases, new.settings.trial.seconds, new.info.seed)
        evaluation.measure([DEFAULT_METHOD], trials, device)
        return evaluation.outcomes[RANDOM_CASE, DEFAULT_METHOD]

    pairings: dict[str, Pairing] = {}
    for name, there, trials in worlds:
        show(len(pairings), len(worlds))
        before = outcomes(in_world_of(old, there), trials)
        pairings[name] = Pairing.of(name, DEFAULT_METHOD, before, outcomes(there, trials))
    show(len(worlds), len(worlds))

    correction = new.settings.correction
    note = (
        f"The new run takes {describe(correction)} off every pose, also in the default world, which has no offset. "
        "Once the cell is calibrated anew, go back to the old run, or fit again."
    )
    return Comparison(pairings, note if any(correction) else "")


class OverObjects(Record):
    """One run and method, with the trials of all its objects and cases together."""

    run: str
    engine: str
    objects: int
    result: Result
    worst_object: str
    worst: Result
    """That of the object and the case with the fewest successes."""


def pool_objects(evaluations: Sequence[Evaluation]) -> list[OverObjects]:
    """A row for each method of every run that met more than one object on an engine."""
    groups: dict[tuple[str, str, str], list[Evaluation]] = {}
    for evaluation in evaluations:
        for method in evaluation.methods:
            groups.setdefault((evaluation.label or evaluation.run.name, evaluation.engine, method), []).append(
                evaluation
            )
    return [_over_objects(*key, group) for key, group in groups.items() if len(group) > 1]


def _over_objects(run: str, engine: str, method: str, evaluations: Sequence[Evaluation]) -> OverObjects:
    outcomes = [outcome for each in evaluations for case in each.cases for outcome in each.outcomes[case.name, method]]
    named = [(each.run.obj.name, result) for each in evaluations for result in each.results if result.method == method]
    worst_object, worst = min(named, key=lambda pair: (pair[1].success_rate, pair[1].tight_rate))
    result = summarise("all", method, outcomes)
    return OverObjects(
        run=run, engine=engine, objects=len(evaluations), result=result, worst_object=worst_object, worst=worst
    )


FALSE_ALARMS = 0.05
"""The chance that any of the contenders is said to differ in success, where none does; and likewise in time."""
FEWEST_FOR_TIME = 6
"""Times come in whole control steps, so a handful of pairs can agree exactly by chance. Fewer are not compared."""


class TrialKey(NamedTuple):
    """Trials with the same key are the same but for the method and the run."""

    object: str
    """The object's folder, since two objects may have one name."""
    case: str
    seed: int
    number: int


type Trials = dict[TrialKey, Outcome]


def trials_of(evaluations: Iterable[Evaluation], method: str) -> Trials:
    """Every trial of the method in these evaluations, which are of one run on one engine."""
    return {
        TrialKey(str(evaluation.run.object_folder), case.name, evaluation.seed, number): outcome
        for evaluation in evaluations
        for case in evaluation.cases
        for number, outcome in enumerate(evaluation.outcomes.get((case.name, method), ()))
    }


@dataclass(frozen=True)
class Difference:
    """A contender against a baseline, on the trials that both met."""

    success: int
    """1 if it clearly succeeds more often than the baseline, -1 if clearly less often, and otherwise 0."""
    success_bound: float
    """The largest difference in the success rate, either way, that these trials leave open."""
    time: Ratio | None
    """Its mean time over the baseline's, with the interval. None if there are too few trials."""

    @property
    def time_change(self) -> float:
        """By what share it is slower, or if negative faster. It is 0 unless clear, and `NOTABLE_TIME` or more."""
        ratio, least, most = self.time or (1.0, 1.0, 1.0)
        return ratio - 1 if not least <= 1 <= most and abs(ratio - 1) >= NOTABLE_TIME else 0.0

    @property
    def time_bound(self) -> float:
        """The largest change in time, as a share and either way, that these trials leave open."""
        return np.inf if self.time is None else max(1 - self.time[1], self.time[2] - 1)


def differences(baseline: Trials, contenders: Mapping[str, Trials]) -> dict[str, Difference]:
    """Compare each contender with the baseline, with Bonferroni's correction for their number.

    Success goes by the exact sign test, which for one object and case is McNemar's. Time goes by the paired ratio.
    A contender that shares no trial with the baseline is left out.
    """
    paired = {name: trials for name, trials in contenders.items() if trials.keys() & baseline.keys()}
    return {name: _difference(baseline, trials, FALSE_ALARMS / len(paired)) for name, trials in paired.items()}


def _difference(baseline: Trials, contender: Trials, level: float) -> Difference:
    by_start = defaultdict(list)
    for key, own in contender.items():
        if other := baseline.get(key):
            by_start[key.seed, key.number].append((own.success - other.success, own.time, other.time))
    gains, own_times, baseline_times = np.transpose([np.mean(pairs, axis=0) for pairs in by_start.values()])
    starts = len(gains)
    gained = int(np.sum(gains > 0))
    lost = int(np.sum(gains < 0))
    is_clear = gained + lost > 0 and stats.binomtest(gained, gained + lost).pvalue < level
    # With several cases, a contender can win more starts narrowly and still lose more trials.
    is_clear = is_clear and (gained - lost) * gains.sum() > 0

    def share_interval(amount: float) -> tuple[float, float]:
        low, high = stats.binomtest(int(np.ceil(amount)), starts).proportion_ci(1 - level, method="wilson")
        return low, high

    least_gain, most_gain = share_interval(gains.clip(min=0).sum())
    least_loss, most_loss = share_interval(-gains.clip(max=0).sum())
    return Difference(
        success=int(np.sign(gained - lost)) if is_clear else 0,
        success_bound=float(max(most_gain - least_loss, most_loss - least_gain)),
        time=paired_ratio(own_times, baseline_times, 1 - level) if starts >= FEWEST_FOR_TIME else None,
    )
