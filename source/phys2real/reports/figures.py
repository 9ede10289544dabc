"""The report's plots, as SVG."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from phys2real.evaluation.envelope import HOLDS, Envelope
from phys2real.evaluation.evaluation import Evaluation
from phys2real.evaluation.statistics import Z_90
from phys2real.evaluation.sweep import AXES, Point
from phys2real.methods.cases import Case
from phys2real.plots import as_svg
from phys2real.runs.run import Run
from phys2real.task.settings import SUCCESS_TOLERANCE
from phys2real.twin.measurement import scale_of

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = {
    "privileged": "#222222",
    "dr": "#d55e00",
    "vlm": "#e69f00",
    "rma": "#009e73",
    "fused": "#56b4e9",
    "filter": "#0072b2",
}
_LEARNER_STYLE = {
    "teacher": ("teacher", COLOURS["privileged"]),
    "students": ("teacher steered by the students", COLOURS["rma"]),
    "dr": ("dr", COLOURS["dr"]),
}
_CDF_POINTS = 200


def _figure() -> Figure:
    return Figure(figsize=(10, 3.1), layout="constrained")


def error_cdfs(evaluation: Evaluation, case: Case) -> bytes:
    figure = _figure()
    panels = (("final position error [cm]", 100.0), ("final yaw error [°]", np.degrees(1.0)))
    for index, (axes, (label, scale)) in enumerate(zip(figure.subplots(1, 2, sharey=True), panels, strict=True)):
        limit = scale * SUCCESS_TOLERANCE[index]
        grid = np.linspace(0.0, 1.3 * limit, _CDF_POINTS)
        for (name, method), errors in evaluation.errors.items():
            if name == case.name:
                share = np.searchsorted(np.sort(scale * errors[index]), grid, side="right") / len(errors[index])
                axes.plot(grid, 100 * share, color=COLOURS[method], label=method)
        axes.axvline(limit, color="#999999", linestyle=":", label="success limit")
        axes.set(xlabel=label, xlim=(0, grid[-1]), ylim=(0, 102))
    figure.axes[0].set_ylabel("trials within it [%]")
    return as_svg(figure)


def com_estimates(evaluation: Evaluation, case: Case, method: str) -> bytes:
    """The example trial's estimates over time, each with its 90% band."""
    trace, figure = evaluation.examples[case.name, method], _figure()
    time = np.arange(trace.pose.shape[1]) * evaluation.run.settings.period
    series = {"vlm": ("prior", np.tile((case.prior.mean, case.prior.sigma), (len(time), 1, 1)))}
    if method in ("rma", "fused"):
        series["rma"] = ("ensemble", trace.ensemble[0].numpy())
    if method in ("fused", "filter"):
        series[method] = (method, trace.belief[0].numpy())
    for axis, axes in enumerate(figure.subplots(1, 2)):
        for colour_of, (label, belief) in series.items():
            mean, half_width = 100 * belief[:, 0, axis], 100 * Z_90 * belief[:, 1, axis]
            axes.fill_between(time, mean - half_width, mean + half_width, color=COLOURS[colour_of], alpha=0.15, lw=0)
            axes.plot(time, mean, color=COLOURS[colour_of], label=label)
        axes.axhline(100 * trace.com[0, axis].item(), color="black", linestyle="--", label="truth")
        axes.set(xlabel="time [s]", ylabel=f"CoM {'xy'[axis]} [cm]", xlim=(0, time[-1]))
    return as_svg(figure)


def sweep_curves(points: Sequence[Point], case: Case) -> bytes:
    """A column for each factor, with 95% intervals on success and time."""
    factors, figure = (
        list(dict.fromkeys(point.factor for point in points)),
        Figure(figsize=(10, 7.5), layout="constrained"),
    )
    grid = figure.subplots(3, len(factors), sharex="col", sharey="row", squeeze=False)
    for (success, time, error), factor in zip(grid.T, factors, strict=True):
        unit, scale = AXES[factor]
        values = [scale * point.value for point in points if point.factor == factor]
        rows = [point.evaluation.results for point in points if point.factor == factor]
        for results in (column for column in zip(*rows, strict=True) if column[0].scenario == case.name):
            style = {"color": COLOURS[results[0].method], "marker": "o", "markersize": 3, "label": results[0].method}
            success.plot(values, [100 * result.success_rate for result in results], **style)
            time.plot(values, [result.time for result in results], **style)
            for axes, bounds in (
                (success, [np.multiply(100, each.success_interval) for each in results]),
                (time, [each.time_interval or (each.time,) * 2 for each in results]),
            ):
                axes.fill_between(values, *np.transpose(bounds), color=style["color"], alpha=0.1, lw=0)
            if results[0].final_com_error:
                error.plot(values, [100 * np.hypot(*each.final_com_error or ()) for each in results], **style)
        error.set(xlabel=f"{factor} [{unit}]", xticks=values)
    for axes, label in zip(grid[:, 0], ("success [%]", "time [s]", "final CoM error [cm]"), strict=True):
        axes.set_ylabel(label)
    grid[2, 0].set_ylim(bottom=0)
    return as_svg(figure)


def envelope_curves(envelope: Envelope) -> bytes:
    figure = Figure(figsize=(10, 8), layout="constrained")
    grid, colour = figure.subplots(4, 3, sharey=True), COLOURS[envelope.method]
    for axes, curve in zip(grid.flat, envelope.curves, strict=False):
        factor, scale = curve.factor, scale_of(curve.factor.unit)
        values, bounds = np.multiply(scale, factor.values), [result.success_interval for result in curve.results]
        axes.axvspan(*np.multiply(scale, factor.trained), color="#009e73", alpha=0.2, label="trained with")
        axes.axhline(100 * HOLDS, color="#999999", linestyle=":", label=f"{HOLDS:.0%}")
        axes.plot(
            values, [100 * each.success_rate for each in curve.results], "o-", color=colour, ms=3, label="success"
        )
        axes.fill_between(values, *100 * np.transpose(bounds), color=colour, alpha=0.15, lw=0, label="95% interval")
        axes.set(xlabel=f"{factor.name} [{factor.unit}]" if factor.unit else factor.name, ylim=(0, 104))
    for axes in grid.flat[len(envelope.curves) :]:
        axes.remove()
    figure.supylabel("success [%]", fontsize="medium")
    return as_svg(figure)


def learning_curves(run: Run) -> bytes:
    """A learner's phases follow one another along the axis, with a dot where each ends."""
    curves, figure = run.read_curves().success, _figure()
    axes = figure.subplots()
    before = dict.fromkeys(_LEARNER_STYLE, 0)
    for phase in run.info.phases:
        label, colour = _LEARNER_STYLE[phase.learner]
        iteration, success = np.array(curves.get(phase.name, [])).reshape(-1, 2).T
        axes.plot(before[phase.learner] + iteration, 100 * success, color=colour, label=label, linewidth=1.2)
        axes.plot(before[phase.learner] + iteration[-1:], 100 * success[-1:], "o", color=colour)
        before[phase.learner] += phase.iterations
    axes.set(xlabel="iteration", ylabel="training episodes that succeed [%]", ylim=(0, 102), xlim=(0, None))
    return as_svg(figure)
