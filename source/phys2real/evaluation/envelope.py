"""A run's operating envelope: one factor at a time, inside and outside the range that it was trained with."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import shapely
import torch

from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.protocol import ROD_FARTHEST, standard_trials, trial_sampler
from phys2real.evaluation.statistics import Result, summarise
from phys2real.evaluation.trials import run_trials
from phys2real.geometry.poses import length, polar
from phys2real.methods.batch import Method
from phys2real.runs.run import Engine, Run
from phys2real.task.conditions import Conditions
from phys2real.twin.measurement import Unit, shown

HOLDS = 0.9
"""The share of successes that counts as working."""
MOST_VALUES = 8
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclass(frozen=True)
class Factor:
    name: str
    unit: Unit
    trained: tuple[float, float]
    values: Sequence[float]
    apply: Callable[[Conditions, float], object]
    """Gives all these trials that value, in place."""


@dataclass(frozen=True)
class Curve:
    factor: Factor
    results: list[Result]
    """One for each of the factor's values."""

    def _working(self) -> range:
        """The unbroken stretch of working values around the best trained one."""
        rates, (low, high) = [result.success_rate for result in self.results], self.factor.trained
        best = max(range(len(rates)), key=lambda index: (low <= self.factor.values[index] <= high, rates[index]))
        failing = [index for index, rate in enumerate(rates) if rate < HOLDS]
        first = max((index + 1 for index in failing if index <= best), default=0)
        return range(first, min((index for index in failing if index >= best), default=len(rates)))

    @property
    def holds(self) -> tuple[float, float] | None:
        working = self._working()
        return (self.factor.values[working[0]], self.factor.values[working[-1]]) if working else None

    def row(self) -> tuple[str, ...]:
        unit, values, working = self.factor.unit, self.factor.values, self._working()
        edges = [index for index in sorted({working.start - 1, working.stop}) if 0 <= index < len(values)]
        falls = (f"{shown(unit, values[i])} ({self.results[i].successes}/{self.results[i].episodes})" for i in edges)
        return (
            self.factor.name,
            shown(unit, *self.factor.trained, between=" to "),
            shown(unit, *self.holds, between=" to ") if self.holds else "nowhere",
            ", ".join(falls) or "not reached",
        )


@dataclass(frozen=True)
class Envelope:
    method: Method
    case: str
    curves: list[Curve]
    columns = ("Factor", "Trained with", f"At least {HOLDS:.0%} succeeded", "Falls off at")

    @property
    def title(self) -> str:
        episodes = self.curves[0].results[0].episodes
        return f"Operating envelope of {self.method} on case {self.case}, from {episodes} simulated trials a value"

    def table(self) -> list[tuple[str, ...]]:
        return [curve.row() for curve in self.curves]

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


def _around(trained: tuple[float, float], steps: Sequence[float], least: float, most: float) -> list[float]:
    """Both ends of the range, and each step beyond: a negative one is below it."""
    beyond = (min(max(step + trained[step > 0], least), most) for step in steps)
    return sorted({*trained, *(value for value in beyond if not trained[0] - 1e-6 < value < trained[1] + 1e-6)})


def _fill(column: str, scale: float, trials: Conditions, value: float) -> None:
    getattr(trials, column).fill_(scale * value)


def _ranged(run: Run, engine: Engine) -> Iterator[Factor]:
    settings, delays, degree = run.settings, (-0.2, -0.05, 0.03, 0.1, 0.2, 0.35), math.radians(1)
    frictions = (-0.15, -0.05, 0.2, 0.7, 1.5)
    rows: list[tuple[str, Unit, str, Sequence[float], float, float]] = [
        ("pose latency", "ms", "pose_latency", delays, 0.0, settings.period),
        ("command latency", "ms", "command_latency", delays, 0.0, settings.period),
        ("lag of the arm", "ms", "tracking_lag", (-0.05, 0.03, 0.1, 0.25, 0.5), 0.005, math.inf),
        ("position noise", "mm", "position_noise", (0.001, 0.003, 0.007, 0.014), 0.0, math.inf),
        ("yaw noise", "°", "yaw_noise", np.multiply(degree, (0.6, 2, 5, 12)).tolist(), 0.0, math.inf),
        ("rod friction", "", "rod_friction", frictions, 0.02, math.inf),
        # Only Isaac Lab feels the table's friction, and only the planar engine has a support radius.
        ("table friction", "", "table_friction", frictions, 0.05, math.inf)
        if engine == "isaaclab"
        else ("support, in radii of gyration", "", "support_scale", (-0.4, -0.15, 0.3, 0.8, 1.6), 0.1, math.inf),
    ]
    for name, unit, field, steps, least, most in rows:
        trained = getattr(settings.randomisation, field)
        column, scale = ("support_radius", run.obj.gyration_radius) if field == "support_scale" else (field, 1.0)
        yield Factor(name, unit, trained, _around(trained, steps, least, most), partial(_fill, column, scale))


def _offset(run: Run) -> Factor:
    """A shift on top of what the run corrects, in another direction for each trial."""
    settings = run.settings

    def apply(trials: Conditions, size: float) -> None:
        trials.offset[:] = torch.tensor(settings.correction)
        trials.offset[:, :2] += polar(torch.tensor(size), _GOLDEN_ANGLE * torch.arange(len(trials.offset)))

    trained = 0.0, float(np.ptp(settings.randomisation.offset, axis=0)[:2].min() / 2)
    return Factor(
        "calibration offset", "mm", trained, _around(trained, (0.003, 0.006, 0.01, 0.015, 0.025), 0, 1), apply
    )


def _com(run: Run) -> Factor:
    """Along the object's long axis, as far as it stands firmly."""
    region = shapely.Polygon(run.obj.com_region)
    (x, y), firm = region.centroid.coords[0], shapely.Polygon(run.obj.support).convex_hull.buffer(-0.005) | region
    axis = shapely.LineString([(x, y - 10), (x, y + 10)])
    trained, room = ((part.bounds[1], part.bounds[3]) for part in (axis & region, axis & firm))
    values = _around(trained, (-0.06, -0.03, -0.01, 0.01, 0.03, 0.06), *room)
    return Factor("CoM y", "cm", trained, values, lambda trials, value: trials.com.copy_(torch.tensor([x, value])))


def _start(run: Run, seed: int) -> Factor:
    settings = run.settings

    def apply(trials: Conditions, reach: float) -> None:
        trials.start[:, :2] *= reach / length(trials.start[:, :2])[:, None]
        trials.rod_start[:] = trial_sampler(run, seed).rod_beside(trials.start, ROD_FARTHEST)

    trained, steps = (settings.goal_area.inner, settings.goal_area.outer), (-0.1, -0.06, -0.02, 0.02, 0.06, 0.1)
    values = _around(trained, steps, settings.workspace.inner, settings.workspace.outer)
    return Factor("start's distance from the base", "cm", trained, values, apply)


def factors(run: Run, engine: Engine, seed: int) -> list[Factor]:
    return [*_ranged(run, engine), _offset(run), _com(run), _start(run, seed)]


def measure_envelope(
    base: Evaluation, method: Method, episodes: int, device: str, show: Callable[[int, int], None]
) -> Envelope:
    """On the first case of `base`. Whatever is not varied is drawn as in training, the same for every value."""
    run, case, every = base.run, base.cases[0], factors(base.run, base.engine, base.seed)
    curves: list[Curve] = []
    steps = itertools.count(1)
    for factor in every:
        cases = [replace(case, name=str(value)) for value in factor.values]
        trials = standard_trials(run, cases, episodes, base.seed)
        for index, value in enumerate(factor.values):
            factor.apply(trials.rows(slice(index * episodes, (index + 1) * episodes)), value)
        traces = run_trials(
            run,
            cases,
            [method],
            engine=base.engine,
            episodes=episodes,
            steps=base.steps,
            seed=base.seed,
            device=device,
            on_step=lambda _: show(next(steps), len(every) * base.steps),
            trials=trials,
        )
        period = run.settings.period
        curves.append(Curve(factor, [summarise(case.name, method, trace, period) for *_, trace in traces]))
    return Envelope(method, case.name, curves)
