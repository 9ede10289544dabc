"""The plots of an evaluation's report, as SVG."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from phys2real.control.registry import find_method
from phys2real.control.scenarios import Scenario
from phys2real.core.episode import Episode
from phys2real.core.reports import as_svg
from phys2real.evaluation.findings import ENVELOPE_SUCCESS, EnvelopeCurve, SuiteRow, SweepPoint
from phys2real.evaluation.grid import Evaluation
from phys2real.evaluation.statistics import Z_90, Result
from phys2real.geometry.arrays import Array
from phys2real.runs.run import ConfiguredRun

_SPARE_COLOURS = ("#aa4499", "#117733", "#999933", "#332288", "#44aa99")
"""Colours for the methods that define none."""
_PRIOR_COLOUR = "#e69f00"
_ENSEMBLE_COLOUR = "#009e73"
_ESTIMATE_COLOUR = "#0072b2"
_LIMIT_STYLE = {"color": "#999999", "linestyle": ":"}
_LEARNER_STYLES = {
    "teacher": ("teacher", "#222222"),
    "students": ("teacher with the adaptation ensemble", _ENSEMBLE_COLOUR),
    "dr": ("dr", "#d55e00"),
}
_CDF_POINTS = 200


def _figure(height: float = 3.1) -> Figure:
    return Figure(figsize=(10, height), layout="constrained")


def _method_colours(methods: Sequence[str]) -> dict[str, str]:
    spare = itertools.cycle(_SPARE_COLOURS)
    return {name: find_method(name).colour or next(spare) for name in methods}


def _legend_label(method: str) -> str:
    """Matplotlib leaves a label that begins with an underscore out of the legend."""
    return f" {method}" if method.startswith("_") else method


def error_cdfs(evaluation: Evaluation, scenario: Scenario) -> Figure:
    """The cumulative distributions of the final position error and yaw error, for each method."""
    figure = _figure()
    distance_limit, angle_limit = evaluation.run.settings.tolerances.success
    panels = [
        ("final position error [cm]", "position_error", distance_limit, 100.0),
        ("final yaw error [°]", "yaw_error", angle_limit, np.degrees(1.0)),
    ]
    for axes, (label, field, limit, scale) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        errors = {
            method: scale * np.sort([getattr(outcome, field) for outcome in evaluation.outcomes[scenario.name, method]])
            for method in evaluation.methods
        }
        grid = _error_axis(axes, scale * limit, np.concatenate(list(errors.values())))
        for method, colour in _method_colours(evaluation.methods).items():
            share = np.searchsorted(errors[method], grid, side="right") / len(errors[method])
            axes.plot(grid, 100 * share, color=colour, label=_legend_label(method))
        axes.axvline(scale * limit, label="success limit", **_LIMIT_STYLE)
        axes.set(xlabel=label, ylim=(0, 102))
    figure.axes[0].set_ylabel("trials within it [%]")
    return figure


def _error_axis(axes: Axes, limit: float, errors: Array) -> Array:
    """Make the x axis reach beyond every error, and return the points at which to draw.

    It is linear up to the success `limit`, and logarithmic from there, so that far failures do not crowd the successes.
    """
    end = 1.3 * float(errors[np.isfinite(errors)].max(initial=limit))
    if end > 2 * limit:
        decades = np.log10(end / limit)
        axes.set_xscale("symlog", linthresh=limit, linscale=decades)  # each part gets about half of the width
        ticks = [0, limit / 2, *(limit * (2 if decades < 2 else 10) ** np.arange(np.log2(end / limit)))]
        axes.set_xticks(ticks, [f"{round(tick, 2):g}" for tick in ticks])
        axes.minorticks_off()
    axes.set_xlim(0, end)
    return np.concatenate([np.linspace(0, limit, _CDF_POINTS), np.geomspace(limit, end, _CDF_POINTS)])


def com_estimates(episode: Episode, scenario: Scenario, method: str) -> bytes:
    """The estimates of the centre of mass over one trial, each with its 90% interval.

    Args:
        episode: A simulated trial.
        scenario: The trial's scenario, whose prior is drawn too.
        method: The name of the method, for the legend.
    """
    assert episode.true_com is not None and episode.belief is not None
    prior = np.tile((scenario.prior.mean, scenario.prior.sigma), (len(episode.t), 1, 1))
    series = [("prior", _PRIOR_COLOUR, prior)]
    if episode.ensemble is not None:
        series.append(("adaptation ensemble", _ENSEMBLE_COLOUR, episode.ensemble))
    if not any(np.allclose(episode.belief, other) for _, _, other in series):
        series.append((_legend_label(method), _ESTIMATE_COLOUR, episode.belief))

    figure = _figure()
    for axis, axes in enumerate(figure.subplots(1, 2)):
        for label, colour, belief in series:
            mean, sigma = 100 * belief[:, :, axis].T
            axes.fill_between(episode.t, mean - Z_90 * sigma, mean + Z_90 * sigma, color=colour, alpha=0.15, lw=0)
            axes.plot(episode.t, mean, color=colour, label=label)
        axes.axhline(100 * episode.true_com[axis], color="black", linestyle="--", label="truth")
        axes.set(xlabel="time [s]", ylabel=f"CoM {'xy'[axis]} [cm]")
        axes.margins(x=0)
    return as_svg(figure)


def sweep_curves(points: Sequence[SweepPoint], scenario: Scenario) -> bytes:
    """A column for each factor: success and time with their 95% intervals, and the final error of the estimate."""
    factors = list(dict.fromkeys(point.factor.name for point in points))
    figure = _figure(7.5)
    grid = figure.subplots(3, len(factors), sharex="col", sharey="row", squeeze=False)
    for column, factor in zip(grid.T, factors, strict=True):
        chosen = [point for point in points if point.factor.name == factor]
        values = [point.factor.scale * point.value for point in chosen]
        every_result = [result for point in chosen for result in point.evaluation.results]
        for method, colour in _method_colours(chosen[0].evaluation.methods).items():
            results = [each for each in every_result if (each.scenario, each.method) == (scenario.name, method)]
            _plot_sweep(column, values, results, colour)
        column[-1].set(xlabel=f"{factor} [{chosen[0].factor.unit}]", xticks=values)
    for axes, label in zip(grid[:, 0], ("success [%]", "time [s]", "final CoM error [cm]"), strict=True):
        axes.set_ylabel(label)
    grid[-1, 0].set_ylim(bottom=0)
    return as_svg(figure)


def _plot_sweep(column: Sequence[Axes], values: list[float], results: list[Result], colour: str) -> None:
    success, time, error = column

    def plot(axes: Axes, means: list[float], intervals: list[tuple[float, float]], scale: float) -> None:
        axes.plot(values, np.multiply(scale, means), "o-", ms=3, color=colour, label=_legend_label(results[0].method))
        if intervals:
            low, high = np.multiply(scale, intervals).T
            axes.fill_between(values, low, high, color=colour, alpha=0.1, lw=0)

    plot(success, [each.success_rate for each in results], [each.success_interval for each in results], 100)
    plot(time, [each.time for each in results], [each.time_interval for each in results if each.time_interval], 1)
    errors = [np.hypot(*each.final_com_error) for each in results if each.final_com_error]
    if errors:
        plot(error, errors, [], 100)


def envelope_curves(curves: Sequence[EnvelopeCurve]) -> bytes:
    """Success against each factor, with the trained range shaded."""
    figure = _figure(8)
    grid = figure.subplots(4, 3, sharey=True)
    (colour,) = _method_colours([curves[0].results[0].method]).values()
    for axes, curve in zip(grid.flat, curves, strict=False):
        factor = curve.factor
        scale = factor.scale
        values = np.multiply(scale, factor.values)
        rates = [100 * result.success_rate for result in curve.results]
        low, high = np.multiply(100, [result.success_interval for result in curve.results]).T
        axes.axvspan(*np.multiply(scale, factor.trained), color="#009e73", alpha=0.2, label="trained range")
        axes.axhline(100 * ENVELOPE_SUCCESS, label=f"{ENVELOPE_SUCCESS:.0%}", **_LIMIT_STYLE)
        axes.plot(values, rates, "o-", color=colour, ms=3, label="success")
        axes.fill_between(values, low, high, color=colour, alpha=0.15, lw=0, label="95% interval")
        axes.set(xlabel=f"{factor.name} [{factor.unit}]" if factor.unit else factor.name, ylim=(0, 104))
    for axes in grid.flat[len(curves) :]:
        axes.remove()
    figure.supylabel("success [%]", fontsize="medium")
    return as_svg(figure)


def suite_plot(rows: Sequence[SuiteRow]) -> bytes:
    """For each task and method: success, and the time relative to the baseline, with their 95% intervals."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    colours = _method_colours(list(dict.fromkeys(row.method for row in rows)))
    shifts = dict(zip(colours, np.linspace(-0.5, 0.5, len(colours) + 2)[1:], strict=False))
    figure = Figure(figsize=(10, 1.2 + len(tasks) * max(0.4, 0.1 * len(colours))), layout="constrained")
    success, time = figure.subplots(1, 2, sharey=True)
    for row in rows:
        place = tasks.index(row.task) + shifts[row.method]
        style: dict[str, Any] = {"fmt": "o", "ms": 3.5, "lw": 1, "color": colours[row.method]}
        if row.result is not None:
            rate, low, high = np.multiply(100, (row.result.success_rate, *row.result.success_interval))
            success.errorbar(
                rate, place, xerr=np.abs([[rate - low], [high - rate]]), label=_legend_label(row.method), **style
            )
        if row.pairing is not None and row.pairing.time is not None:
            ratio, _, high = row.pairing.time
            time.errorbar(100 * (ratio - 1), place, xerr=100 * (high - ratio), **style)
    for axes in (success, time):
        for index in range(0, len(tasks), 2):
            axes.axhspan(index - 0.5, index + 0.5, color="#f4f5f6", zorder=0)
    baseline = next((row.baseline for row in rows if row.baseline), "the baseline")
    success.set(xlabel="success [%]", xlim=(-2, 102), yticks=range(len(tasks)), yticklabels=tasks)
    success.set_ylim(len(tasks) - 0.5, -0.5)
    time.axvline(0, color="#999999", lw=1, zorder=1)
    time.set_xscale("symlog", linthresh=25)
    time.set_xticks(ticks := [-50, -25, -10, 0, 10, 25, 50, 100, 200], map(str, ticks))
    time.set_xlabel(f"time relative to {baseline} [%]", parse_math=False)
    return as_svg(figure)


def learning_curves(run: ConfiguredRun) -> bytes | None:
    """Success rate over the iterations of training, with a dot at the end of each phase. None if the run has none."""
    curves = run.trained.read_curves().success
    if not any(curves.values()):
        return None
    figure = _figure()
    axes = figure.subplots()
    iterations_before = dict.fromkeys(_LEARNER_STYLES, 0)
    for phase in run.info.phases:
        label, colour = _LEARNER_STYLES[phase.learner]
        iteration, success = np.array(curves.get(phase.name, [])).reshape(-1, 2).T
        iteration = iteration + iterations_before[phase.learner]
        axes.plot(iteration, 100 * success, color=colour, label=label, linewidth=1.2)
        axes.plot(iteration[-1:], 100 * success[-1:], "o", color=colour)
        iterations_before[phase.learner] += phase.iterations
    axes.set(xlabel="iteration", ylabel="training episodes that succeed [%]", ylim=(0, 102), xlim=(0, None))
    return as_svg(figure)
