"""The factors of an operating envelope, each with values inside and outside the range that a run was trained with."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
import torch

from phys2real.estimation.system_id.measurement import Unit
from phys2real.evaluation.protocol import ROD_FARTHEST, trial_sampler
from phys2real.geometry.poses import length, polar
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.task.conditions import Conditions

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
