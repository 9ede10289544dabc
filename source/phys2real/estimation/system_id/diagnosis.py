"""`diagnose`: which sim-to-real gap most likely made some trials fail.

The attempts are analysed together and one by one. Each failed attempt gets a root cause, by `first_cause`. The
likeliest gap is the commonest of those, among causes that half of the failures, or all the logs together, show. Without
such a cause, it is the root cause of all the logs together.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from phys2real.core.stops import endings_in_words, failures_in_words
from phys2real.core.text import all_of, listed
from phys2real.estimation.system_id.analysis import MIXED_WARNING, Analysis, ObjectMismatch, analyse
from phys2real.estimation.system_id.attempts import ORDINARY_STOPS, Attempt, object_mismatch
from phys2real.estimation.system_id.checks import COLUMNS_OF, compare_with_training
from phys2real.estimation.system_id.measurement import CausalRank, Gap, Measurement, first_cause
from phys2real.estimation.system_id.training_setup import TrainingSetup

_NO_CAUSE = "nothing out of range"
_GAP_WORDS: dict[Gap, str] = {
    "visual": "in the tracking",
    "sensor": "in the sensing",
    "dynamics": "in the dynamics",
    "control": "in the control loop",
    "task": "in the task",
}


@dataclass(frozen=True)
class AttemptDiagnosis:
    """What one attempt shows."""

    attempt: Attempt
    analysis: Analysis | None
    """None if it ended before the pushing began."""
    measurements: list[Measurement]
    """The attempt's own measurements. Those that it does not determine are taken from all the attempts together."""

    @property
    def cause(self) -> Measurement | None:
        return first_cause(self.measurements)

    @property
    def group(self) -> str:
        """The heading under which it is listed if it failed."""
        if self.analysis is None:
            return f"stopped before pushing: {self.attempt.stop}"
        if cause := self.cause:
            return f"{cause.gap}: {cause.name}"
        return _NO_CAUSE if self.attempt.stop in ORDINARY_STOPS else f"stopped: {self.attempt.stop}"

    def to_json(self) -> dict[str, Any]:
        cause = self.cause
        return {
            "name": self.attempt.name,
            "log": str(self.attempt.log),
            "success": self.attempt.success,
            "stop": self.attempt.stop,
            "gap": cause.gap if cause else None,
            "cause": str(cause) if cause else None,
            "time": cause.time if cause else None,
        }


@dataclass(frozen=True)
class Diagnosis:
    """What some attempts show, together and one by one."""

    setup: TrainingSetup
    analysis: Analysis
    measurements: list[Measurement]
    """The measurements of all the attempts together."""
    trials: list[AttemptDiagnosis]
    warnings: list[str]

    @property
    def mismatch(self) -> ObjectMismatch | None:
        """The logs that may be of another object, if there are any."""
        return object_mismatch([trial.attempt for trial in self.trials], self.setup)

    @property
    def further_warnings(self) -> list[str]:
        """The warnings that `summary` does not give."""
        mismatch = self.mismatch
        return mismatch.not_in_summary(self.warnings) if mismatch else self.warnings

    @property
    def failed(self) -> list[AttemptDiagnosis]:
        return [trial for trial in self.trials if trial.attempt.success is False]

    @property
    def _names_out_of_range(self) -> set[str]:
        return {each.name for each in self.measurements if each.is_out}

    def _pooled_cause(self) -> Measurement | None:
        """The first cause in all the attempts together. A start or goal that few of them share comes last."""
        with_task_gap = sum(trial.cause is not None and trial.cause.gap == "task" for trial in self.trials)
        if 2 * with_task_gap >= len(self.trials):
            return first_cause(self.measurements)
        return first_cause(each for each in self.measurements if each.gap != "task") or first_cause(self.measurements)

    @property
    def cause(self) -> Measurement | None:
        """The commonest root cause of the failures, or else the root cause in all the attempts together."""
        analysed = [trial for trial in self.failed if trial.analysis]
        causes = [trial.cause for trial in analysed if trial.cause]
        counts = Counter(cause.name for cause in causes)
        # Among many trials and measurements, one will stray by chance.
        believed = self._names_out_of_range | {name for name, count in counts.items() if 2 * count >= len(analysed)}
        causes = [cause for cause in causes if cause.name in believed]
        if not causes:
            return self._pooled_cause()
        gap = Counter(cause.gap for cause in causes).most_common(1)[0][0]
        name = Counter(cause.name for cause in causes if cause.gap == gap).most_common(1)[0][0]
        return next(each for each in (*self.measurements, *causes) if each.name == name and each.is_out)

    @property
    def gap(self) -> Gap | None:
        cause = self.cause
        return cause.gap if cause else None

    @property
    def earliest(self) -> tuple[Attempt, Measurement] | None:
        """The earliest divergence: the attempt and the measurement that went out of range soonest into a trial."""
        cause = self.cause
        if cause is None:
            return None
        names = {cause.name} | self._names_out_of_range
        last_rank = max(cause.rank, CausalRank.STANDING)
        candidates = [
            (trial.attempt, each)
            for trial in self.trials
            for each in trial.measurements
            if each.is_out and each.name in names and each.rank <= last_rank
        ]
        if not candidates:
            return next(trial.attempt for trial in self.trials if trial.analysis), cause

        def order(candidate: tuple[Attempt, Measurement]) -> tuple[float, bool]:
            _, measurement = candidate
            return measurement.time, measurement.name != cause.name

        return min(candidates, key=order)

    @property
    def groups(self) -> dict[str, list[str]]:
        """The failed attempts' names, by first cause, the commonest first."""
        counts = Counter(trial.group for trial in self.failed)
        return {group: [t.attempt.name for t in self.failed if t.group == group] for group, _ in counts.most_common()}

    @property
    def unknown(self) -> list[str]:
        """Sentences that say which quantities the logs do not determine, and what each needs."""
        names: dict[str, list[str]] = {}
        for each in self.measurements:
            if each.value is None:
                names.setdefault(each.needs, []).append(each.name)
        return [f"Not measured: {', '.join(alike)}. That needs {needs}." for needs, alike in names.items()]

    @property
    def measured(self) -> list[Measurement]:
        """The measurements that have a value."""
        return [each for each in self.measurements if each.value is not None]

    @property
    def outside(self) -> list[Measurement]:
        """The measurements that are out of range, with the likeliest cause first."""
        cause = self.cause
        if cause is None:
            return []
        return [cause, *(each for each in self.measurements if each.is_out and each.name != cause.name)]

    @property
    def lacking(self) -> str:
        """One line that counts the quantities with no value, and says what they need. It is empty if there are none."""
        needs = [each.needs for each in self.measurements if each.value is None]
        if not needs:
            return ""
        lacks = "; ".join(dict.fromkeys(needs))
        they = "It" if len(needs) == 1 else "They"
        return f"Not measured: {len(needs)} of {len(self.measurements)} quantities. {they} would need {lacks}."

    @property
    def next_step(self) -> str:
        remedy = self._remedy()
        if mismatch := self.mismatch:
            return f"{mismatch.next_step} If all that is right: {remedy}" if self.cause else mismatch.next_step
        return remedy

    def _remedy(self) -> str:
        """What to do, if the logs are of the right object."""
        if cause := self.cause:
            return cause.next_step
        stopped = [trial.attempt for trial in self.failed if trial.attempt.stop not in ORDINARY_STOPS]
        details = Counter(attempt.detail for attempt in stopped if attempt.detail)
        if 2 * details.total() > len(self.failed):
            return f"Look into the stop. {details.most_common(1)[0][0]}"
        if unusable := dict.fromkeys(kind for trial in self.trials for kind in trial.attempt.unusable):
            columns = ", and ".join(COLUMNS_OF[kind] for kind in unusable)
            return f"Fix the columns {columns} as the warnings say, and diagnose again."
        if self.analysis.tracker.alignment is None:
            return "Record a longer trial in which the pusher moves the object, with the object in view."
        if any(trial.group == _NO_CAUSE for trial in self.failed):
            return "Give the trials more time. If they are from an arm, see whether `phys2real eval` fails as well."
        if self.failed:
            return "See the stops in the deployment's report."
        return "See the warnings. Nothing else needs fixing." if self.warnings else "Nothing needs fixing."

    @property
    def summary(self) -> str:
        """Sentences on any doubt about the object, on the outcomes and the stops, and on the likeliest gap."""
        cause = self.cause
        if cause is None:
            scope = "Everything that was measured" if self.unknown else "Everything"
            verdict = f"No sim-to-real gap was found. {scope} is within the trained ranges, or their tolerance."
        else:
            where = "" if cause in self.measurements else "in the failures alone, "
            verdict = f"The likeliest sim-to-real gap is {_GAP_WORDS[cause.gap]}: {where}{cause}."
        mismatch = self.mismatch
        if mismatch is None:
            return f"{self._tally()} {verdict}"
        return f"{mismatch.summary} {self._tally()} If the object is right, {verdict[0].lower()}{verdict[1:]}"

    def _tally(self) -> str:
        pushed = self.setup.obj.name
        if len(self.trials) == 1:
            return f"The one attempt to push {pushed} {self.trials[0].attempt.outcome}."
        outcomes = Counter(trial.attempt.success for trial in self.trials)
        stops = [trial.attempt.stop for trial in self.failed]
        attempts = f"{len(self.trials):,} attempts to push {pushed}"
        every = f"{all_of(len(self.trials), 'attempt')} to push {pushed}"
        if outcomes.keys() == {None}:
            return f"It is not known whether the {attempts} reached a goal."
        if outcomes.keys() == {True}:
            return f"{every} succeeded."
        if outcomes.keys() == {False}:
            endings, are_alike = endings_in_words(stops)
            return f"{every} {endings}." if are_alike else f"{every} failed: {endings}."
        words = {True: "succeeded", False: "failed", None: "had no known outcome"}
        parts = listed([f"{outcomes[outcome]:,} {word}" for outcome, word in words.items() if outcomes[outcome]])
        return f"Of {attempts}, {parts}. {failures_in_words(stops)}".rstrip()

    def leads(self) -> list[tuple[str, str]]:
        """The earliest divergence and the next step, each as a label and a sentence."""
        lines = []
        if earliest := self.earliest:
            attempt, first = earliest
            lines.append(("Earliest divergence", f"{first.time:.1f} s into {attempt.name}: {first.name}."))
        return [*lines, ("Next step", self.next_step)]

    def to_json(self) -> dict[str, Any]:
        earliest = None
        if found := self.earliest:
            attempt, first = found
            earliest = {"time": first.time, "trial": attempt.name, "gap": first.gap, "what": str(first)}
        return {
            "summary": self.summary,
            "object": self.setup.obj.name,
            "gap": self.gap,
            "cause": str(self.cause) if self.cause else None,
            "earliest": earliest,
            "next_step": self.next_step,
            "measurements": [each.to_json() for each in self.measurements],
            "unknown": self.unknown,
            "attempts": len(self.trials),
            "failures": self.groups,
            "trials": [trial.to_json() for trial in self.trials],
            "warnings": self.warnings,
        }


def _pooled(whole: Analysis, together: list[Measurement], trials: list[AttemptDiagnosis]) -> list[Measurement]:
    """The measurements that represent all the trials: the joint ones in `together`, or else the median trial's.

    The object may be loaded differently in each trial, so the dynamics come from the median trial where most trials
    measure them. If the trials seem to be from several set-ups, so do the latencies and the calibration.
    """
    by_trial = [trial.measurements for trial in trials if trial.analysis]
    pooled = []
    for joint, *separate in zip(together, *by_trial, strict=True):
        known = sorted((each for each in separate if each.value is not None), key=lambda each: each.excess)
        may_differ = joint.gap == "dynamics" or (whole.tracker.is_mixed and joint.rank == CausalRank.STANDING)
        pooled.append(known[(len(known) - 1) // 2] if may_differ and 2 * len(known) > len(separate) else joint)
    return pooled


def _filled_in(trial: AttemptDiagnosis, pooled: list[Measurement]) -> AttemptDiagnosis:
    """The trial, with pooled measurements in place of those that it lacks. Events are never shared."""
    if trial.analysis is None:
        return trial
    pairs = zip(trial.measurements, pooled, strict=True)
    filled = [shared if own.value is None and own.rank != CausalRank.EVENT else own for own, shared in pairs]
    return replace(trial, measurements=filled)


def diagnose(
    attempts: Sequence[Attempt], setup: TrainingSetup, warnings: list[str], show: Callable[[int, int], None]
) -> Diagnosis:
    """Analyse the attempts together and one by one.

    Args:
        attempts: The attempts. At least one must have an episode.
        setup: The run that they are compared with.
        warnings: The warnings from reading the logs, which the result passes on.
        show: Called with the number of attempts that are done, and their total.
    """
    episodes = [attempt.episode for attempt in attempts if attempt.episode]
    whole = analyse(episodes, setup)
    trials = []
    for attempt in attempts:
        if attempt.episode is None:
            trials.append(AttemptDiagnosis(attempt, None, []))
        else:
            own = whole if len(episodes) == 1 else analyse([attempt.episode], setup, whole.tracker.alignment)
            trials.append(AttemptDiagnosis(attempt, own, compare_with_training(own, [attempt], setup)))
        show(len(trials), len(attempts))

    pooled = _pooled(whole, compare_with_training(whole, attempts, setup), trials)
    if whole.tracker.is_mixed:
        warnings = [*warnings, MIXED_WARNING]
    if not all(attempt.success for attempt in attempts) and setup.hazard:
        warnings = [*warnings, f"{setup.hazard.cause} That can look like a fault of the tracker or of its calibration."]
    return Diagnosis(setup, whole, pooled, [_filled_in(trial, pooled) for trial in trials], warnings)
