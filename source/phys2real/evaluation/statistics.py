"""Statistics of trial outcomes: a method's success rate, time and estimation error, and paired tests between two."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy import stats

from phys2real.core.files import Record
from phys2real.core.reports import wilson
from phys2real.evaluation.outcomes import ComError, Outcome
from phys2real.geometry.arrays import Array

Z_90 = stats.norm.ppf(0.95)
"""Half-width of a 90% interval of a Gaussian, in standard deviations."""
SIGNIFICANCE = 0.05
"""The significance level of the paired tests."""
NOTABLE_TIME = 0.05
"""The smallest relative change in time that is reported as faster or slower."""
FEWEST_FOR_TIME = 6
"""The fewest pairs whose times are compared. Times are whole control steps, so a few pairs can agree by chance."""

type Ratio = tuple[float, float, float]
"""A ratio, and the lower and upper end of its confidence interval."""


class Result(Record):
    """The statistics of one method on one scenario, in metres, radians and seconds. Intervals are 95%."""

    scenario: str
    method: str
    episodes: int
    successes: int
    """Trials that ended within the task's success tolerance, which is 3 cm and 20° by default."""
    success_rate: float
    success_interval: tuple[float, float]
    """Wilson's score interval, as for the other rates."""
    failures: dict[str, int]
    """The number of failed trials for each cause."""
    tight_successes: int
    """Trials that ended within the tight tolerance, which is 1 cm and 5° by default."""
    tight_rate: float
    tight_interval: tuple[float, float]
    fine_successes: int
    """Trials that ended within the fine tolerance, which is 3 mm and 2° by default."""
    fine_rate: float
    fine_interval: tuple[float, float]
    position_error: float
    """Mean distance from the goal at the end of a trial."""
    yaw_error: float
    """Mean yaw error at the end of a trial."""
    time: float
    """Mean time until the object was first within the success tolerance. A trial that never was counts in full."""
    time_interval: tuple[float, float] | None
    com_episodes: int = 0
    """Trials that reached contact number `outcomes.CONTACTS`, at which `com_error` and `com_coverage` are measured."""
    com_error: float | None = None
    """RMS distance between the estimated and the true centre of mass. None if the method estimates nothing."""
    com_coverage: tuple[float, float] | None = None
    """Coverage of the 90% interval along x and y: the share of trials in which it held the true centre of mass."""
    final_com_error: tuple[float, float] | None = None
    """RMS error of the estimate along x and y, at the end of the trial."""
    final_com_coverage: tuple[float, float] | None = None
    """Coverage of the 90% interval along x and y, at the end of the trial."""
    contradictions: int | None = None
    """Trials in which the pushes contradicted the prior. None if the method does not test its prior."""
    time_against: dict[str, Ratio] = Field(default_factory=dict)
    """Time relative to each baseline: the ratio of `time` to the baseline's on the same trials."""
    culprits: dict[str, dict[str, int]] | None = None
    """With several objects: for each cause, the number of failed trials that concern each object, by its name."""
    moves: float | None = None
    """With several objects: the mean number of times that the pusher began to push one of them."""
    bumps: int | None = None
    """With several objects: the trials in which one was moved by accident. That alone is no failure."""


def margin_of_mean(values: ArrayLike, confidence: float = 0.95) -> float:
    """Half-width of Student's t interval for the mean of two or more values."""
    return float(stats.t.ppf((1 + confidence) / 2, np.size(values) - 1) * stats.sem(values))


def paired_ratio(values: Array, baseline: Array, confidence: float = 0.95) -> Ratio | None:
    """The ratio of two means, with its interval by the delta method. None for one pair, or a baseline of zeros.

    Args:
        values: One measurement for each trial (n,).
        baseline: The baseline's measurements on the same trials (n,).
        confidence: The confidence level of the interval.
    """
    if len(values) < 2 or not baseline.any():
        return None
    ratio = float(values.mean() / baseline.mean())
    margin = margin_of_mean(values - ratio * baseline, confidence) / float(baseline.mean())
    return ratio, ratio - margin, ratio + margin


def summarise(
    scenario: str, method: str, outcomes: Sequence[Outcome], baselines: Mapping[str, Sequence[Outcome]] | None = None
) -> Result:
    """The statistics of a set of trials.

    Args:
        scenario: The scenario's name.
        method: The name of the method.
        outcomes: The outcome of each trial.
        baselines: Other methods' outcomes on the same trials, by name, for the time relative to each.
    """
    episodes = len(outcomes)
    successes = sum(outcome.success for outcome in outcomes)
    tight = sum(outcome.tight for outcome in outcomes)
    fine = sum(outcome.fine for outcome in outcomes)
    times = _times(outcomes)
    time = float(times.mean())
    margin = margin_of_mean(times) if episodes > 1 else None
    ratios = {name: paired_ratio(times, _times(others)) for name, others in (baselines or {}).items()}
    return Result(
        scenario=scenario,
        method=method,
        episodes=episodes,
        successes=successes,
        success_rate=successes / episodes,
        success_interval=wilson(successes, episodes),
        failures=dict(Counter(outcome.cause for outcome in outcomes if outcome.cause).most_common()),
        tight_successes=tight,
        tight_rate=tight / episodes,
        tight_interval=wilson(tight, episodes),
        fine_successes=fine,
        fine_rate=fine / episodes,
        fine_interval=wilson(fine, episodes),
        position_error=np.mean([outcome.position_error for outcome in outcomes]),
        yaw_error=np.mean([outcome.yaw_error for outcome in outcomes]),
        time=time,
        time_interval=None if margin is None else (max(time - margin, 0.0), time + margin),
        time_against={name: ratio for name, ratio in ratios.items() if ratio},
        **_estimation_fields(outcomes),
        **_arrangement_fields(outcomes),
    )


def _arrangement_fields(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The fields of `Result` that only trials of several objects have."""
    if not (moves := [outcome.moves for outcome in outcomes if outcome.moves is not None]):
        return {}
    culprits: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        if outcome.cause and outcome.culprit:
            culprits[outcome.cause][outcome.culprit] += 1
    return {
        "culprits": {cause: dict(names.most_common()) for cause, names in culprits.items()},
        "moves": np.mean(moves),
        "bumps": sum(bool(outcome.bumped) for outcome in outcomes),
    }


def _times(outcomes: Sequence[Outcome]) -> Array:
    return np.array([outcome.time for outcome in outcomes])


def _estimation_fields(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The fields of `Result` about the centre of mass, as far as the outcomes hold estimates."""
    fields: dict[str, Any] = {}
    early = [outcome.com_at_contacts for outcome in outcomes if outcome.com_at_contacts]
    if early:
        errors, fields["com_coverage"] = _error_and_coverage(early)
        fields |= {"com_episodes": len(early), "com_error": math.hypot(*errors)}
    final = [outcome.final_com for outcome in outcomes if outcome.final_com]
    if final:
        fields["final_com_error"], fields["final_com_coverage"] = _error_and_coverage(final)
    verdicts = [outcome.prior_is_contradicted for outcome in outcomes if outcome.prior_is_contradicted is not None]
    if verdicts:
        fields["contradictions"] = sum(verdicts)
    return fields


def _error_and_coverage(estimates: Sequence[ComError]) -> tuple[list[float], list[float]]:
    """The RMS error [m] and the coverage of the 90% interval, each along x and y."""
    error = np.array([each.error for each in estimates], float)
    sigma = np.array([each.sigma for each in estimates], float)
    return np.sqrt(np.mean(error**2, axis=0)).tolist(), np.mean(np.abs(error) <= Z_90 * sigma, axis=0).tolist()


@dataclass(frozen=True)
class Pairing:
    """A paired comparison on one scenario: a new run or method against an old one, on the same trials."""

    old: Result
    new: Result
    gained: int
    """Trials in which only the new one succeeded."""
    lost: int
    """Trials in which only the old one succeeded."""
    time: Ratio | None
    """The new one's time relative to the old one's."""

    @classmethod
    def of(cls, scenario: str, method: str, old: Sequence[Outcome], new: Sequence[Outcome]) -> "Pairing":
        """Compare two lists of outcomes.

        Args:
            scenario: The scenario's name, for both results.
            method: The name of the method, for both results.
            old: The baseline's outcomes.
            new: The outcomes to compare with them, trial by trial.
        """
        pairs = list(zip(old, new, strict=True))
        return cls(
            old=summarise(scenario, method, old),
            new=summarise(scenario, method, new),
            gained=sum(after.success and not before.success for before, after in pairs),
            lost=sum(before.success and not after.success for before, after in pairs),
            time=paired_ratio(_times(new), _times(old)),
        )

    @property
    def verdict(self) -> str:
        """The comparison in a word. McNemar's exact test on success decides first, and the time only after it."""
        if sign_test(self.gained, self.lost, SIGNIFICANCE):
            return "better" if self.gained > self.lost else "REGRESSION"
        _, least, most = self.time or (1.0, 1.0, 1.0)
        if least > 1 + NOTABLE_TIME:
            return "slower"
        return "faster" if most < 1 - NOTABLE_TIME else "no clear change"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"old": self.old.model_dump(), "new": self.new.model_dump(), "verdict": self.verdict}


def sign_test(gained: int, lost: int, level: float) -> bool:
    """Whether the two counts differ significantly, by the exact two-sided sign test.

    Args:
        gained: The paired trials in which only the new side succeeded.
        lost: Those in which only the old side succeeded.
        level: The significance level.
    """
    return gained + lost > 0 and bool(stats.binomtest(gained, gained + lost).pvalue < level)


class TrialKey(NamedTuple):
    """Identifies a trial. Trials with the same key differ only in the method or the run."""

    object: str
    """The object's folder, since two objects may have the same name."""
    scenario: str
    seed: int
    number: int


type KeyedOutcomes = dict[TrialKey, Outcome]


@dataclass(frozen=True)
class Difference:
    """A paired comparison of a method or run with the baseline, over all objects and scenarios together."""

    success: int
    """1 if it succeeds significantly more often than the baseline, -1 if less often, and otherwise 0."""
    success_bound: float
    """The largest difference in success rate, in either direction, that the trials do not rule out."""
    time: Ratio | None
    """Its time relative to the baseline. None if there are too few trials."""

    @property
    def time_change(self) -> float:
        """The relative change in time, positive if slower. It is 0 unless significant and at least `NOTABLE_TIME`."""
        ratio, least, most = self.time or (1.0, 1.0, 1.0)
        return ratio - 1 if not least <= 1 <= most and abs(ratio - 1) >= NOTABLE_TIME else 0.0

    @property
    def time_bound(self) -> float:
        """The largest relative change in time, in either direction, that the trials do not rule out."""
        return np.inf if self.time is None else max(1 - self.time[1], self.time[2] - 1)


def differences(baseline: KeyedOutcomes, contenders: Mapping[str, KeyedOutcomes]) -> dict[str, Difference]:
    """Compare each contender with the baseline, with Bonferroni's correction for the number of contenders.

    Success is tested by the exact sign test, which for one object and scenario is McNemar's test, and time by the
    paired ratio of the means. A contender that shares no trial with the baseline is left out.

    The scenarios and objects of an evaluation share their starts and physical parameters: trial 7 of one scenario is
    trial 7 of the next. Such trials are not independent, so each set of them counts once, with its mean.
    """
    paired = {name: trials for name, trials in contenders.items() if trials.keys() & baseline.keys()}
    return {name: _difference(baseline, trials, SIGNIFICANCE / len(paired)) for name, trials in paired.items()}


def _difference(baseline: KeyedOutcomes, contender: KeyedOutcomes, level: float) -> Difference:
    by_start = defaultdict(list)
    for key, own in contender.items():
        if other := baseline.get(key):
            by_start[key.seed, key.number].append((own.success - other.success, own.time, other.time))
    gains, own_times, baseline_times = np.transpose([np.mean(pairs, axis=0) for pairs in by_start.values()])
    starts = len(gains)
    gained = int(np.sum(gains > 0))
    lost = int(np.sum(gains < 0))
    # With several scenarios, a contender can narrowly win more starts and still lose more trials.
    # That is no clear result.
    is_significant = sign_test(gained, lost, level) and (gained - lost) * gains.sum() > 0

    def share_interval(amount: float) -> tuple[float, float]:
        low, high = stats.binomtest(int(np.ceil(amount)), starts).proportion_ci(1 - level, method="wilson")
        return low, high

    least_gain, most_gain = share_interval(gains.clip(min=0).sum())
    least_loss, most_loss = share_interval(-gains.clip(max=0).sum())
    return Difference(
        success=int(np.sign(gained - lost)) if is_significant else 0,
        success_bound=float(max(most_gain - least_loss, most_loss - least_gain)),
        time=paired_ratio(own_times, baseline_times, 1 - level) if starts >= FEWEST_FOR_TIME else None,
    )
