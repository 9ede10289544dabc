"""A fine-tuned run against the one that it came from, on the same trials, in the twin and in the default world."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from scipy import stats

from phys2real.evaluation.protocol import standard_trials, trial_sampler
from phys2real.evaluation.statistics import Result, arrival_times, paired_ratio, summarise
from phys2real.evaluation.trials import Trace, run_trials
from phys2real.geometry.offsets import describe
from phys2real.geometry.poses import within
from phys2real.methods.batch import DEFAULT_METHOD
from phys2real.methods.cases import RANDOM_CASE, SECONDS, choose_cases
from phys2real.runs.run import Run
from phys2real.task.conditions import Conditions
from phys2real.task.settings import SUCCESS_TOLERANCE, Focus, Randomisation, TaskSettings

_NOTABLE_TIME = 0.05


@dataclass(frozen=True)
class Pairing:
    world: str
    old: Result
    new: Result
    gained: int
    lost: int
    time: tuple[float, float, float] | None
    """The new run's over the old one's, and that ratio's 95% interval."""

    @property
    def verdict(self) -> str:
        if self.gained + self.lost and stats.binomtest(self.gained, self.gained + self.lost).pvalue < 0.05:
            return "better" if self.gained > self.lost else "REGRESSION"
        _, least, most = self.time or (1.0, 1.0, 1.0)
        return "slower" if least > 1 + _NOTABLE_TIME else "faster" if most < 1 - _NOTABLE_TIME else "no clear change"

    def row(self) -> tuple[str, ...]:
        rates = (
            "{}/{} ({:.0f}-{:.0f}%)".format(each.successes, each.episodes, *(100 * p for p in each.success_interval))
            for each in (self.old, self.new)
        )
        time = f"{100 * (self.time[0] - 1):+z.0f} ± {100 * (self.time[2] - self.time[0]):.0f}%" if self.time else "-"
        return self.world, *rates, str(self.gained), str(self.lost), time, self.verdict


@dataclass(frozen=True)
class Comparison:
    pairings: list[Pairing]
    note: str
    columns = ("World", "Old run", "New run", "Gained", "Lost", "Time", "Verdict")
    legend = (
        f"Simulated on the planar engine, with {DEFAULT_METHOD} and no prior, on the same trials, with 95% "
        "intervals. Gained and lost: trials that only the new run, or only the old one, finished. Time: the new run's "
        "against the old one's. A verdict needs p < 0.05 on those two counts, or else 5% in time."
    )

    def table(self) -> list[tuple[str, ...]]:
        return [pairing.row() for pairing in self.pairings]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            vars(each) | {"old": each.old.model_dump(), "new": each.new.model_dump(), "verdict": each.verdict}
            for each in self.pairings
        ]


def _worlds(new: Run, episodes: int) -> Iterator[tuple[str, TaskSettings, Conditions]]:
    seed, focus, cases = new.info.seed, new.settings.focus, choose_cases(new.obj, [RANDOM_CASE])
    sampler, in_twin = trial_sampler(new, seed + 1), standard_trials(new, cases, episodes, seed)
    if focus.com:
        in_twin.com = sampler.inside(focus.com, episodes)
    yield "twin", new.settings, in_twin
    if focus.situations:
        failed = in_twin.rows(everyone := torch.arange(episodes))
        sampler.begin_near(focus.situations, failed, everyone)
        yield "twin, logged failures", new.settings, failed
    default = new.with_settings(randomisation=Randomisation(), focus=Focus())
    yield "default", default.settings, standard_trials(default, cases, episodes, seed)


def compare(old: Run, new: Run, episodes: int, device: str, show: Callable[[int, int], None]) -> Comparison:
    worlds, cases = list(_worlds(new, episodes)), choose_cases(new.obj, [RANDOM_CASE])
    pairings: list[Pairing] = []

    def trace_of(run: Run, world: TaskSettings, trials: Conditions) -> Trace:
        steps, there = round(SECONDS * run.settings.rate), run.with_settings(randomisation=world.randomisation)
        options: dict[str, Any] = {"episodes": episodes, "steps": steps, "seed": new.info.seed, "device": device}
        [(_, _, trace)] = run_trials(there, cases, [DEFAULT_METHOD], engine="planar", trials=trials, **options)
        return trace

    for name, world, trials in worlds:
        show(len(pairings), len(worlds))
        both = [(trace_of(run, world, trials), run.settings.period) for run in (old, new)]
        before, after = (within(trace.pose[:, -1], trace.goal, SUCCESS_TOLERANCE) for trace, _ in both)
        old_times, new_times = (arrival_times(*each).numpy() for each in both)
        was, now = (summarise(name, DEFAULT_METHOD, *each) for each in both)
        time = paired_ratio(new_times, old_times) if episodes > 1 and old_times.any() else None
        pairings.append(Pairing(name, was, now, int((after & ~before).sum()), int((before & ~after).sum()), time))
    show(len(worlds), len(worlds))

    correction = new.settings.correction
    note = (
        f"The new run takes {describe(correction)} off every pose, also in the default world, which has no offset. "
        "Once the cell is calibrated anew, go back to the old run, or fit again."
    )
    return Comparison(pairings, note if any(correction) else "")
