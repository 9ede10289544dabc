"""From the outcomes of trials to the figures of a table."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy import stats

from phys2real.core.files import Record
from phys2real.core.reports import wilson
from phys2real.evaluation.outcomes import ComError, Outcome
from phys2real.geometry.arrays import Array

Z_90 = stats.norm.ppf(0.95)
"""A 90% interval reaches this many sigmas to either side."""

type Ratio = tuple[float, float, float]
"""A ratio, and the two ends of its 95% interval."""


class Result(Record):
    """One method on one case, in metres, radians and seconds. Intervals are 95%."""

    scenario: str
    method: str
    episodes: int
    successes: int
    success_rate: float
    success_interval: tuple[float, float]
    failures: dict[str, int]
    """How many trials failed by each cause."""
    tight_successes: int
    tight_rate: float
    tight_interval: tuple[float, float]
    fine_successes: int
    fine_rate: float
    fine_interval: tuple[float, float]
    position_error: float
    yaw_error: float
    """With `position_error`, the mean error at the end of a trial."""
    time: float
    """The mean of `Outcome.time`."""
    time_interval: tuple[float, float] | None
    com_episodes: int = 0
    """The trials that made enough contacts. The next two are measured on them, for methods that estimate."""
    com_error: float | None = None
    """The root mean square distance from the true centre of mass."""
    com_coverage: tuple[float, float] | None = None
    """How often the 90% interval held the truth, along x and along y."""
    final_com_error: tuple[float, float] | None = None
    """The root mean square error along x and along y, at the end of every trial."""
    final_com_coverage: tuple[float, float] | None = None
    contradictions: int | None = None
    """The trials that ended with the prior contradicted, if the method can tell."""
    time_against: dict[str, Ratio] = Field(default_factory=dict)
    """`time` over that of each reference method on the same trials."""


def times(outcomes: Sequence[Outcome]) -> Array:
    return np.array([outcome.time for outcome in outcomes])


def margin_of_mean(values: ArrayLike, confidence: float = 0.95) -> float:
    """Half the width of Student's interval for the mean of two or more values."""
    return float(stats.t.ppf((1 + confidence) / 2, np.size(values) - 1) * stats.sem(values))


def paired_ratio(values: Array, baseline: Array, confidence: float = 0.95) -> Ratio | None:
    """The ratio of the means, with its interval by the delta method. None for one pair, or a baseline of zeros."""
    if len(values) < 2 or not baseline.any():
        return None
    ratio = float(values.mean() / baseline.mean())
    margin = margin_of_mean(values - ratio * baseline, confidence) / float(baseline.mean())
    return ratio, ratio - margin, ratio + margin


def summarise(scenario: str, method: str, outcomes: Sequence[Outcome]) -> Result:
    episodes = len(outcomes)
    successes = sum(outcome.success for outcome in outcomes)
    tight = sum(outcome.tight for outcome in outcomes)
    fine = sum(outcome.fine for outcome in outcomes)
    time = float(times(outcomes).mean())
    margin = margin_of_mean(times(outcomes)) if episodes > 1 else None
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
        **_estimation(outcomes),
    )


def _estimation(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Those of `Result`'s fields on the centre of mass that these outcomes can fill."""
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
    """Along x and y: the root mean square error, and the share of the 90% intervals that hold the truth."""
    error = np.array([each.error for each in estimates], float)
    sigma = np.array([each.sigma for each in estimates], float)
    return np.sqrt(np.mean(error**2, axis=0)).tolist(), np.mean(np.abs(error) <= Z_90 * sigma, axis=0).tolist()
