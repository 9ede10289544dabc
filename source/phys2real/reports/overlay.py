"""One trial beside its replay: the paths on the table, and the traces on one clock."""

import numpy as np
from matplotlib.figure import Figure

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import moved, rotate
from phys2real.plots import as_svg
from phys2real.twin.alignment import as_trained
from phys2real.twin.contact import nominal
from phys2real.twin.diagnosis import Examined
from phys2real.twin.replay import one_step, open_loop, pushes_over, spans
from phys2real.twin.subject import Subject
from phys2real.twin.track import Track

_REAL, _ONE_STEP, _OPEN_LOOP, _ROD, _GOAL = "#222222", "#0072b2", "#56b4e9", "#d55e00", "#009e73"
_LONGEST = 60.0
"""Of a longer trial, this much is drawn, around its first cause [s]."""


def _excerpt(track: Track, around: float) -> Track:
    start = max(min(around - _LONGEST / 2, track.t[-1] - _LONGEST), track.t[0])
    first, end = np.searchsorted(track.t, [start, start + _LONGEST])
    return track.sightings(min(first, len(track.t) - 1), max(end, first + 1))


def _ahead(track: Track, subject: Subject, contact: Array) -> tuple[np.ndarray, Array]:
    """The sightings that end a push, and the poses (k, 3) predicted for them from those that begin it."""
    if not len(cuts := spans(track)):
        return np.zeros(0, int), np.zeros((0, 3))
    pushes = pushes_over([track], [cuts], subject.obj, subject.rod_radius)
    motion = one_step(pushes, subject.obj, subject.rod_radius, contact[None])[:, 0]
    return cuts[:, 1], moved(track.pose[cuts[:, 0]], motion)


def overlay(trial: Examined, subject: Subject) -> bytes | None:
    """The log is replayed as the run would take it, so that an offset or a latency shows. None without sightings."""
    if trial.survey is None or len((logged := trial.survey.geometry.raw[0]).t) < 2:
        return None
    cause, contact = trial.cause, trial.survey.contact.best_trained if trial.survey.contact else nominal(subject)
    track = _excerpt(as_trained(subject).applied(logged), cause.time if cause else 0.0)
    ends, ahead = _ahead(track, subject, contact)
    free, t = open_loop(track, subject.obj, subject.rod_radius, contact), track.t
    rod_t = track.rod_t[(track.rod_t >= t[0]) & (track.rod_t <= t[-1])]

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    grid = figure.add_gridspec(4, 2, width_ratios=(2, 3))
    table, rod = figure.add_subplot(grid[:, 0]), 100 * track.rod_at(rod_t)
    table.plot(*rod.T, color=_ROD, lw=0.7, label="rod")
    table.plot(*100 * track.pose.T[:2], color=_REAL, lw=1.2, label="logged")
    table.plot(*100 * ahead.T[:2], ".", color=_ONE_STEP, markersize=4, label="simulated one push ahead")
    table.plot(*100 * free.T[:2], color=_OPEN_LOOP, lw=1.2, label="simulated open loop")
    shapes = [(track.pose[0], "#bbbbbb", "start"), (track.pose[-1], _REAL, None), (free[-1], _OPEN_LOOP, None)]
    for pose, colour, label in shapes + ([(np.array(trial.attempt.goal), _GOAL, "goal")] if trial.attempt.goal else []):
        corners = 100 * (pose[:2] + rotate(np.array(subject.obj.outline), pose[2]))
        table.fill(*corners.T, facecolor=f"{colour}18", edgecolor=colour, lw=0.7, label=label, zorder=0)
    table.set(xlabel="x [cm]", ylabel="y [cm]")
    table.set_aspect("equal", adjustable="datalim")

    turns = np.unwrap(track.pose[:, 2]) - track.pose[:, 2]
    real, ahead = track.pose + turns[:, None] * (0, 0, 1), ahead.copy()
    ahead[:, 2] = real[ends, 2] + np.angle(np.exp(1j * (ahead[:, 2] - real[ends, 2])))
    traces = [figure.add_subplot(grid[row, 1], xlim=(t[0], t[-1] + 0.01)) for row in range(4)]
    for index, (label, scale) in enumerate((("x [cm]", 100), ("y [cm]", 100), ("yaw [°]", np.degrees(1)))):
        traces[index].plot(t, scale * free[:, index], color=_OPEN_LOOP, lw=1.2)
        traces[index].plot(t, scale * real[:, index], color=_REAL, lw=1.2)
        traces[index].plot(t[ends], scale * ahead[:, index], ".", color=_ONE_STEP, markersize=3)
        traces[index].set(ylabel=label)
        traces[index].tick_params(labelbottom=False)
    traces[3].vlines(t[ends], 0, 1000 * subject.size_of(ahead - real[ends]), color=_ONE_STEP)
    traces[3].set(xlabel="time [s]", ylabel="miss [mm]", ylim=(0, max(10, traces[3].get_ylim()[1])))
    for axes in traces if cause else ():
        axes.axvline(max(cause.time if cause else 0.0, t[0]), color=_ROD, linestyle=":", clip_on=False)
    figure.align_ylabels(traces)
    return as_svg(figure)
