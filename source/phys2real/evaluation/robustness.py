"""Two grids that vary one factor at a time, without training the policy again.

The sweep shows where estimating the centre of mass pays: it runs every method with a wrong prior, more pose noise,
more latency and other control rates. The operating envelope shows where one method stops working: it fixes each
factor at both ends of its trained range and at steps beyond, and draws the other factors as in training.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import shapely
import torch

from phys2real.control.scenarios import Scenario
from phys2real.core.belief import Belief
from phys2real.estimation.system_id.measurement import Unit
from phys2real.evaluation.grid import Experiment, Factor
from phys2real.evaluation.trials import ROD_FARTHEST, standard_trials, trial_sampler
from phys2real.geometry.poses import length, polar
from phys2real.runs.info import TrialEngine
from phys2real.runs.run import ConfiguredRun
from phys2real.task.state import Conditions

YAW_NOISE_PER_METRE = math.radians(0.6) / 0.001
"""In the sweep, each millimetre of position noise comes with 0.6° of yaw noise [rad/m]."""

type _Setter = Callable[[Conditions, float], None]
"""Gives all of these trials that value of a factor, in place."""


def sweep_grid(
    base: Experiment,
    prior_errors: Sequence[float] = (0.0, 0.04, 0.08),
    pose_noises: Sequence[float] = (0.002, 0.004, 0.008),
    latencies: Sequence[float] = (0.1, 0.2, 0.3),
    rate_scales: Sequence[float] = (0.5, 1.0, 2.0),
) -> list[Experiment]:
    """An experiment for each value of each factor, with the methods, scenarios and starts of `base`.

    Args:
        base: An experiment of one run.
        prior_errors: Errors of the prior's mean along y [m]. They are left out if a scenario draws its centre of mass.
        pose_noises: Standard deviations of the tracked position [m].
        latencies: Latencies of the tracked pose [s]. Each is limited to one control period.
        rate_scales: Control rates, as multiples of the run's. At a higher rate the steps shrink, to keep the speed.
    """
    ((label, run),) = base.runs.items()
    settings = run.settings

    def varied(
        name: str,
        unit: Unit | Literal["Hz"],
        value: float,
        run: ConfiguredRun,
        scenarios: Sequence[Scenario] = base.scenarios,
    ) -> Experiment:
        factor = Factor(name, unit, [value])
        return replace(
            base, runs={label: run}, scenarios=scenarios, study="sweep", name=f"{name} {value:g}", factor=factor
        )

    def with_fixed(**values: float) -> ConfiguredRun:
        ranges = {name: (value, value) for name, value in values.items()}
        return run.with_settings(randomisation=settings.randomisation.model_copy(update=ranges))

    grid = []
    if all(scenario.com for scenario in base.scenarios):
        for error in prior_errors:
            scenarios = [_with_wrong_prior(scenario, run, error) for scenario in base.scenarios]
            grid.append(varied("prior error", "cm", error, run, scenarios))
    for noise in pose_noises:
        noisy = with_fixed(position_noise=noise, yaw_noise=noise * YAW_NOISE_PER_METRE)
        grid.append(varied("pose noise", "mm", noise, noisy))
    for latency in sorted({min(latency, settings.as_trained.period) for latency in latencies}):
        grid.append(varied("latency", "ms", latency, with_fixed(pose_latency=latency)))
    for scale in rate_scales:
        retimed = run.with_settings(rate=settings.rate * scale, max_step=settings.max_step / max(scale, 1.0))
        grid.append(varied("control rate", "Hz", settings.rate * scale, retimed))
    return grid


def _with_wrong_prior(scenario: Scenario, run: ConfiguredRun, error: float) -> Scenario:
    """The scenario with its prior moved along y, towards the object's farther end but not past it. Its sigma stays."""
    assert scenario.com is not None
    x, y = scenario.com
    ys = [corner[1] for corner in run.obj.outline]
    room = max(min(ys) - y, max(ys) - y, key=abs)
    return replace(scenario, prior=Belief((x, y + math.copysign(min(error, abs(room)), room)), scenario.prior.sigma))


def envelope_grid(base: Experiment, method: str, episodes: int) -> list[Experiment]:
    """An experiment for each factor. Its values are its scenarios, so that they are simulated in one batch.

    Args:
        base: An experiment of one run. The envelope is measured on its first scenario.
        method: The method to measure.
        episodes: Trials for each value. The factors that are not varied are drawn alike for every value.
    """
    run = base.first_run
    grid = []
    for factor, set_value in _factors(run, base.engine, base.seed):
        scenarios = [replace(base.scenarios[0], name=str(value)) for value in factor.values]
        conditions = standard_trials(run, scenarios, episodes, base.seed)
        for index, value in enumerate(factor.values):
            set_value(conditions.rows(slice(index * episodes, (index + 1) * episodes)), value)
        varied = replace(base, methods=[method], episodes=episodes, scenarios=scenarios, conditions=conditions)
        grid.append(replace(varied, study="envelope", name=factor.name, factor=factor))
    return grid


def _factors(run: ConfiguredRun, engine: TrialEngine, seed: int) -> list[tuple[Factor, _Setter]]:
    return [*_randomised_factors(run, engine), _calibration_offset(run), _com_y(run), _start_distance(run, seed)]


def _values_around(trained: tuple[float, float], steps: Sequence[float], least: float, most: float) -> list[float]:
    """Both ends of the trained range, and each step beyond it, clipped. A negative step goes below the range."""
    low, high = trained
    beyond = [min(max(step + (high if step > 0 else low), least), most) for step in steps]
    return sorted({low, high, *(value for value in beyond if not low - 1e-6 < value < high + 1e-6)})


def _randomised_factors(run: ConfiguredRun, engine: TrialEngine) -> Iterator[tuple[Factor, _Setter]]:
    """The factors that domain randomisation has a range for."""
    period = run.settings.as_trained.period
    delays = (-0.2, -0.05, 0.03, 0.1, 0.2, 0.35)
    frictions = (-0.15, -0.05, 0.2, 0.7, 1.5)

    def factor(
        name: str, unit: Unit, field: str, steps: Sequence[float], least: float, most: float = math.inf
    ) -> tuple[Factor, _Setter]:
        def set_value(trials: Conditions, value: float) -> None:
            if field == "support_scale":
                trials.support_radius.fill_(value * run.obj.gyration_radius)
            else:
                getattr(trials, field).fill_(value)

        trained = getattr(run.info.settings.randomisation, field)
        return Factor(name, unit, _values_around(trained, steps, least, most), trained), set_value

    yield factor("pose latency", "ms", "pose_latency", delays, 0.0, period)
    yield factor("command latency", "ms", "command_latency", delays, 0.0, period)
    yield factor("lag of the arm", "ms", "tracking_lag", (-0.05, 0.03, 0.1, 0.25, 0.5), 0.005)
    yield factor("position noise", "mm", "position_noise", (0.001, 0.003, 0.007, 0.014), 0.0)
    yield factor("yaw noise", "°", "yaw_noise", np.radians([0.6, 2, 5, 12]).tolist(), 0.0)
    yield factor("rod friction", "", "rod_friction", frictions, 0.02)
    # The planar engine is quasi-static, so the table's friction has no effect there. Only it has a support radius.
    if engine == "planar":
        yield factor("support, in radii of gyration", "", "support_scale", (-0.4, -0.15, 0.3, 0.8, 1.6), 0.1)
    else:
        yield factor("table friction", "", "table_friction", frictions, 0.05)


def _calibration_offset(run: ConfiguredRun) -> tuple[Factor, _Setter]:
    """A shift of the tracked position on top of what the run corrects, in another direction for each trial."""
    settings = run.info.settings
    golden_angle = math.pi * (3 - math.sqrt(5))

    def set_value(trials: Conditions, size: float) -> None:
        trials.offset[:] = torch.tensor(settings.twin.correction)
        trials.offset[:, :2] += polar(torch.tensor(size), golden_angle * torch.arange(len(trials.offset)))

    trained = 0.0, float(np.ptp(settings.randomisation.offset, axis=0)[:2].min() / 2)
    values = _values_around(trained, (0.003, 0.006, 0.01, 0.015, 0.025), 0, 1)
    return Factor("calibration offset", "mm", values, trained), set_value


def _com_y(run: ConfiguredRun) -> tuple[Factor, _Setter]:
    """The centre of mass along the object's long axis, up to 5 mm from the edge of its support polygon."""
    region = shapely.Polygon(run.obj.com_region)
    stable = shapely.Polygon(run.obj.support).convex_hull.buffer(-0.005) | region
    x, y = region.centroid.coords[0]
    axis = shapely.LineString([(x, y - 10), (x, y + 10)])

    def span(area: shapely.Geometry) -> tuple[float, float]:
        _, lowest, _, highest = (axis & area).bounds
        return lowest, highest

    def set_value(trials: Conditions, com_y: float) -> None:
        trials.com[:] = torch.tensor([x, com_y])

    values = _values_around(span(region), (-0.06, -0.03, -0.01, 0.01, 0.03, 0.06), *span(stable))
    return Factor("CoM y", "cm", values, span(region)), set_value


def _start_distance(run: ConfiguredRun, seed: int) -> tuple[Factor, _Setter]:
    """The distance of the object's start from the robot's base, within the workspace."""

    def set_value(trials: Conditions, reach: float) -> None:
        trials.start[:, :2] *= reach / length(trials.start[:, :2])[:, None]
        trials.rod_start[:] = trial_sampler(run, seed).rod_beside(trials.start, ROD_FARTHEST)

    trained, _, _ = run.info.settings.starts.ranges(run.info.settings.goal_area)
    workspace = run.settings.workspace
    values = _values_around(trained, (-0.1, -0.06, -0.02, 0.02, 0.06, 0.1), workspace.inner, workspace.outer)
    return Factor("start's distance from the base", "cm", values, trained), set_value
