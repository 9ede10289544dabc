"""Whether methods or runs that met the same trials differ, over all objects and cases together.

The cases and objects of an evaluation share their starts and physical parameters: trial 7 of one is trial 7 of the
next. Such trials are not independent evidence, so each set of them counts once, with its mean.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.outcomes import Outcome
from phys2real.evaluation.pairing import NOTABLE_TIME
from phys2real.evaluation.statistics import Ratio, paired_ratio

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
