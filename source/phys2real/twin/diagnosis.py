"""Which gap between the table and the simulator spoiled some trials."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from phys2real.twin.attempts import Attempt
from phys2real.twin.checks import check
from phys2real.twin.measurement import Gap, Measurement, Rank, first_cause
from phys2real.twin.subject import Subject
from phys2real.twin.survey import MIXED, Survey, survey

_NO_CAUSE = "nothing out of range"


@dataclass(frozen=True)
class Examined:
    attempt: Attempt
    survey: Survey | None
    measurements: list[Measurement]
    """Its own; and where it cannot tell, those of all the attempts together."""

    @property
    def cause(self) -> Measurement | None:
        return first_cause(self.measurements)

    @property
    def group(self) -> str:
        if self.survey is None:
            return f"stopped before pushing: {self.attempt.stop}"
        if cause := self.cause:
            return f"{cause.gap}: {cause.name}"
        ran_out = self.attempt.stop in (None, "settled", "time_limit")
        return _NO_CAUSE if ran_out else f"stopped: {self.attempt.stop}"


@dataclass(frozen=True)
class Diagnosis:
    subject: Subject
    survey: Survey
    measurements: list[Measurement]
    """Of all the attempts together."""
    trials: list[Examined]
    warnings: list[str]

    @property
    def failed(self) -> list[Examined]:
        return [trial for trial in self.trials if trial.attempt.success is False]

    @property
    def cause(self) -> Measurement | None:
        """What most of the failures have as their first cause; if none has one, what all the attempts show."""
        out, examined = {each.name for each in self.measurements if each.is_out}, [t for t in self.failed if t.survey]
        causes = [cause for trial in examined if (cause := trial.cause)]
        counts = Counter(cause.name for cause in causes)
        # Among many trials and measurements, one will stray by chance.
        if not (causes := [each for each in causes if each.name in out or 2 * counts[each.name] >= len(examined)]):
            is_rare = sum(bool(t.cause and t.cause.gap == "task") for t in self.trials) < len(self.trials) / 2
            usual = (each for each in self.measurements if not (is_rare and each.gap == "task"))
            return first_cause(usual) or first_cause(self.measurements)
        gap = Counter(cause.gap for cause in causes).most_common(1)[0][0]
        name = Counter(cause.name for cause in causes if cause.gap == gap).most_common(1)[0][0]
        return next(each for each in (*self.measurements, *causes) if each.name == name and each.is_out)

    @property
    def gap(self) -> Gap | None:
        return cause.gap if (cause := self.cause) else None

    @property
    def earliest(self) -> tuple[Attempt, Measurement] | None:
        """The first thing to go out of range, by the time into its trial."""
        if (cause := self.cause) is None:
            return None
        names = {cause.name} | {each.name for each in self.measurements if each.is_out}
        out = [(t.attempt, each) for t in self.trials for each in t.measurements if each.is_out and each.name in names]
        out = [pair for pair in out if pair[1].rank <= max(cause.rank, Rank.STANDING)]
        pooled = next(trial.attempt for trial in self.trials if trial.survey), cause
        return min(out, key=lambda pair: (pair[1].time, pair[1].name != cause.name), default=pooled)

    @property
    def groups(self) -> dict[str, list[str]]:
        """The failed attempts' names, by first cause, the commonest first."""
        counts = Counter(trial.group for trial in self.failed)
        return {group: [t.attempt.name for t in self.failed if t.group == group] for group, _ in counts.most_common()}

    @property
    def unknown(self) -> list[str]:
        """What the logs cannot tell, and why."""
        names: dict[str, list[str]] = {}
        for each in self.measurements:
            if each.value is None:
                names.setdefault(each.needs, []).append(each.name)
        return [f"Cannot tell {', '.join(listed)}. That needs {needs}." for needs, listed in names.items()]

    @property
    def next_step(self) -> str:
        if cause := self.cause:
            return cause.next_step
        if self.survey.geometry.alignment is None:
            return "Record a longer trial in which the rod pushes the object, with the object in view."
        if any(trial.group == _NO_CAUSE for trial in self.failed):
            return "Give the trials more time; or run `phys2real eval` to see if the run also fails in simulation."
        return "See the stops in the deployment's report." if self.failed else "Nothing needs mending."

    @property
    def tally(self) -> str:
        outcomes = Counter(trial.attempt.success for trial in self.trials)
        words = {True: "succeeded", False: "failed", None: "with no known outcome"}
        parts = ", ".join(f"{outcomes[outcome]} {word}" for outcome, word in words.items() if outcomes[outcome])
        return f"{len(self.trials)} attempt(s): {parts}."

    def headline(self) -> list[tuple[str, str]]:
        cause, earliest = self.cause, self.earliest
        if cause is None or earliest is None:
            scope = "All that these logs can tell" if self.unknown else "Everything"
            return [("Gap", f"none. {scope} is within the trained ranges."), ("Next step", self.next_step)]
        attempt, first = earliest
        others = [each for each in self.measurements if each.is_out and each.name != cause.name]
        where = "" if cause in self.measurements else "in the failures alone, "
        return [
            ("Likeliest gap", f"{cause.gap}: {where}{cause}."),
            *([("Also outside", ", ".join(f"{each.name} ({each.gap})" for each in others) + ".")] if others else []),
            ("Earliest divergence", f"{first.time:.1f} s into {attempt.name}: {first.name}."),
            ("Next step", self.next_step),
        ]

    def to_json(self) -> dict[str, Any]:
        earliest = None
        if found := self.earliest:
            attempt, first = found
            earliest = {"time": first.time, "trial": attempt.name, "gap": first.gap, "what": str(first)}
        return {
            "gap": self.gap,
            "cause": self.cause and str(self.cause),
            "earliest": earliest,
            "next_step": self.next_step,
            "measurements": [each.to_json() for each in self.measurements],
            "unknown": self.unknown,
            "attempts": len(self.trials),
            "failures": self.groups,
            "trials": [
                {
                    "name": trial.attempt.name,
                    "log": str(trial.attempt.log),
                    "success": trial.attempt.success,
                    "stop": trial.attempt.stop,
                    "gap": (cause := trial.cause) and cause.gap,
                    "cause": cause and str(cause),
                    "time": cause and cause.time,
                }
                for trial in self.trials
            ],
            "warnings": self.warnings,
        }


def diagnose(
    attempts: Sequence[Attempt], subject: Subject, warnings: list[str], show: Callable[[int, int], None]
) -> Diagnosis:
    whole = survey([attempt.episode for attempt in attempts if attempt.episode], subject)
    pooled, own = check(whole, attempts, subject), {}
    for index, attempt in enumerate(attempts):
        if attempt.episode is not None:
            alone = len(whole.geometry.tracks) == 1
            found = whole if alone else survey([attempt.episode], subject, whole.geometry.alignment)
            own[index] = found, check(found, [attempt], subject)
        show(index + 1, len(attempts))

    # The object may be loaded differently in each trial, so the middle trial speaks for the dynamics where it can;
    # and for the rest, if the trials disagree.
    for place, each in enumerate(pooled):
        known = [found[place] for _, found in own.values() if found[place].value is not None]
        may_differ = each.gap == "dynamics" or (whole.geometry.is_mixed and each.rank == Rank.STANDING)
        if may_differ and len(known) > len(own) / 2:
            pooled[place] = sorted(known, key=lambda one: one.excess)[math.ceil(len(known) / 2) - 1]

    trials = [Examined(attempt, None, []) for attempt in attempts]
    for index, (found, measurements) in own.items():
        both = zip(measurements, pooled, strict=True)
        filled = [shared if mine.value is None and mine.rank != Rank.EVENT else mine for mine, shared in both]
        trials[index] = Examined(attempts[index], found, filled)
    return Diagnosis(subject, whole, pooled, trials, warnings + [MIXED] * whole.geometry.is_mixed)
