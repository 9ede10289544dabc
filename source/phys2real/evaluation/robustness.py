"""Making estimation matter: one factor at a time, for every method, on the same starts.

The factors of an operating envelope, each with values inside and outside the range that a run was trained with.

A run's operating envelope: one factor at a time, inside and outside the range that it was trained with.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import shapely
import torch

from phys2real.control.cases import Case
from phys2real.core.belief import Belief
from phys2real.estimation.system_id.measurement import Unit
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.statistics import Result
from phys2real.evaluation.trials import ROD_FARTHEST, standard_trials, trial_sampler
from phys2real.geometry.poses import length, polar
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.task.state import Conditions

type SweepFactor = Literal["prior error", "pose noise", "latency", "control rate"]

AXES: dict[SweepFactor, tuple[str, float]] = {
    "prior error": ("cm", 100),
    "pose noise": ("mm", 1000),
    "latency": ("ms", 1000),
    "control rate": ("Hz", 1),
}
"""The unit that a factor is shown in, and how many of it make the SI one."""
PRIOR_ERRORS = (0.0, 0.04, 0.08)
POSE_NOISES = (0.002, 0.004, 0.008)
YAW_NOISE_PER_METRE = math.radians(0.6) / 0.001
LATENCIES = (0.1, 0.2, 0.3)
RATE_FACTORS = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class SweepPoint:
    """One value of one factor, in SI units, and the evaluation with it."""

    factor: SweepFactor
    value: float
    evaluation: Evaluation

    def to_json(self) -> dict[str, Any]:
        return {"factor": self.factor, "value": self.value, "results": self.evaluation.to_json()["results"]}


def _with_wrong_prior(case: Case, run: Run, error: float) -> Case:
    """The case with its prior off along y, towards the object's farther end and at most to it, at its usual sigma."""
    assert case.com is not None
    x, y = case.com
    ys = [corner[1] for corner in run.obj.outline]
    room = max(min(ys) - y, max(ys) - y, key=abs)
    return replace(case, prior=Belief((x, y + math.copysign(min(error, abs(room)), room)), case.prior.sigma))


def sweep_points(base: Evaluation) -> Iterator[SweepPoint]:
    """Evaluations that are yet to be measured. The policy is not trained anew for any of them."""
    run = base.run
    settings = run.settings

    def changed(cases: Sequence[Case] = base.cases, **changes: Any) -> Evaluation:
        return Evaluation(run.with_settings(**changes), base.engine, cases, base.seconds, base.seed)

    def fixed(**values: float) -> Evaluation:
        ranges = {name: (value, value) for name, value in values.items()}
        return changed(randomisation=settings.randomisation.model_copy(update=ranges))

    has_fixed_truth = all(case.com for case in base.cases)
    for error in PRIOR_ERRORS if has_fixed_truth else ():
        yield SweepPoint("prior error", error, changed([_with_wrong_prior(case, run, error) for case in base.cases]))
    for noise in POSE_NOISES:
        yield SweepPoint("pose noise", noise, fixed(position_noise=noise, yaw_noise=noise * YAW_NOISE_PER_METRE))
    for latency in sorted({min(latency, settings.period) for latency in LATENCIES}):
        yield SweepPoint("latency", latency, fixed(pose_latency=latency))
    for factor in RATE_FACTORS:
        step = settings.max_step / max(factor, 1.0)  # the rod is no faster than before
        yield SweepPoint(
            "control rate",
            settings.rate * factor,
            changed(rate=settings.rate * factor, max_step=step),
        )


MOST_VALUES = 8
"""No factor has more values than this."""
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclass(frozen=True)
class Factor:
    name: str
    unit: Unit
    """The unit that it is shown in. Its numbers are in SI units."""
    trained: tuple[float, float]
    values: Sequence[float]
    apply: Callable[[Conditions, float], None]
    """A function that gives all of these trials that value, in place."""


def factors(run: Run, engine: Engine, seed: int) -> list[Factor]:
    return [*_ranged(run, engine), _offset(run), _com(run), _start(run, seed)]


def _around(trained: tuple[float, float], steps: Sequence[float], least: float, most: float) -> list[float]:
    """Both ends of the trained range, and each step beyond it, within bounds. A negative step goes below the range."""
    low, high = trained
    beyond = [min(max(step + (high if step > 0 else low), least), most) for step in steps]
    return sorted({low, high, *(value for value in beyond if not low - 1e-6 < value < high + 1e-6)})


def _ranged(run: Run, engine: Engine) -> Iterator[Factor]:
    """The factors that `Randomisation` has a range for."""
    period = run.settings.period
    delays = (-0.2, -0.05, 0.03, 0.1, 0.2, 0.35)
    frictions = (-0.15, -0.05, 0.2, 0.7, 1.5)

    def factor(
        name: str, unit: Unit, field: str, steps: Sequence[float], least: float, most: float = math.inf
    ) -> Factor:
        def apply(trials: Conditions, value: float) -> None:
            if field == "support_scale":
                trials.support_radius.fill_(value * run.obj.gyration_radius)
            else:
                getattr(trials, field).fill_(value)

        trained = getattr(run.info.settings.randomisation, field)
        return Factor(name, unit, trained, _around(trained, steps, least, most), apply)

    yield factor("pose latency", "ms", "pose_latency", delays, 0.0, period)
    yield factor("command latency", "ms", "command_latency", delays, 0.0, period)
    yield factor("lag of the arm", "ms", "tracking_lag", (-0.05, 0.03, 0.1, 0.25, 0.5), 0.005)
    yield factor("position noise", "mm", "position_noise", (0.001, 0.003, 0.007, 0.014), 0.0)
    yield factor("yaw noise", "°", "yaw_noise", np.radians([0.6, 2, 5, 12]).tolist(), 0.0)
    yield factor("rod friction", "", "rod_friction", frictions, 0.02)
    # Only Isaac Lab feels the table's friction, and only the planar engine has a support radius.
    if engine == "isaaclab":
        yield factor("table friction", "", "table_friction", frictions, 0.05)
    else:
        yield factor("support, in radii of gyration", "", "support_scale", (-0.4, -0.15, 0.3, 0.8, 1.6), 0.1)


def _offset(run: Run) -> Factor:
    """A shift on top of what the run corrects, in another direction for each trial."""
    settings = run.info.settings

    def apply(trials: Conditions, size: float) -> None:
        trials.offset[:] = torch.tensor(settings.correction)
        trials.offset[:, :2] += polar(torch.tensor(size), _GOLDEN_ANGLE * torch.arange(len(trials.offset)))

    trained = 0.0, float(np.ptp(settings.randomisation.offset, axis=0)[:2].min() / 2)
    values = _around(trained, (0.003, 0.006, 0.01, 0.015, 0.025), 0, 1)
    return Factor("calibration offset", "mm", trained, values, apply)


def _com(run: Run) -> Factor:
    """The centre of mass along the object's long axis, as far as the object stands firmly."""
    region = shapely.Polygon(run.obj.com_region)
    firm = shapely.Polygon(run.obj.support).convex_hull.buffer(-0.005) | region
    x, y = region.centroid.coords[0]
    axis = shapely.LineString([(x, y - 10), (x, y + 10)])

    def span(area: shapely.Geometry) -> tuple[float, float]:
        _, lowest, _, highest = (axis & area).bounds
        return lowest, highest

    def apply(trials: Conditions, com_y: float) -> None:
        trials.com[:] = torch.tensor([x, com_y])

    values = _around(span(region), (-0.06, -0.03, -0.01, 0.01, 0.03, 0.06), *span(firm))
    return Factor("CoM y", "cm", span(region), values, apply)


def _start(run: Run, seed: int) -> Factor:
    def apply(trials: Conditions, reach: float) -> None:
        trials.start[:, :2] *= reach / length(trials.start[:, :2])[:, None]
        trials.rod_start[:] = trial_sampler(run, seed).rod_beside(trials.start, ROD_FARTHEST)

    trained, _, _ = run.info.settings.starts.ranges(run.info.settings.goal_area)
    workspace = run.settings.workspace
    values = _around(trained, (-0.1, -0.06, -0.02, 0.02, 0.06, 0.1), workspace.inner, workspace.outer)
    return Factor("start's distance from the base", "cm", trained, values, apply)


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
