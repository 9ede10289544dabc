"""The reports of system identification: the page and the JSON file of `diagnose`, and the summary of `fit`.

The page draws each logged trial beside its replay on the planar engine, from above and over time.
"""

from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from phys2real.core.files import write_json
from phys2real.core.reports import REPORT_FILE, as_svg, write_page
from phys2real.core.text import counted, failures_shown, listed
from phys2real.core.top_view import TopView
from phys2real.estimation.pushes import Pushes
from phys2real.estimation.system_id.alignment import expected_alignment
from phys2real.estimation.system_id.contact import nominal_model
from phys2real.estimation.system_id.diagnosis import AttemptDiagnosis, Diagnosis
from phys2real.estimation.system_id.measurement import COLUMNS, shown
from phys2real.estimation.system_id.replay import ReplayModel
from phys2real.estimation.system_id.tracking import PoseTrack
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.estimation.system_id.twin import QUANTITIES, PredictionErrors, Twin
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, moved, to_base_frame, wrap

_LOGGED = "#222222"
_ONE_STEP = "#0072b2"
_OPEN_LOOP = "#56b4e9"
_CAUSE = "#d55e00"
_CM = 100
LONGEST_DRAWN = 60.0
"""At most this much of a trial is drawn, around the time of its first cause of failure [s]."""


class _ReplayedTrack(NamedTuple):
    """A logged track, and its replay on the planar engine. Yaws are unwrapped."""

    track: PoseTrack
    logged: Array
    """(detections, 3): the logged poses."""
    open_loop: Array
    """(detections, 3): the poses simulated from the first one."""
    push_ends: Array
    """(pushes,): when each push ends [s]."""
    one_step: Array
    """(pushes, 3): the pose then, simulated from the logged one at the push's start."""
    misses: Array
    """(pushes,): how far that is from the logged pose [m]."""


def _excerpt(track: PoseTrack, around: float) -> PoseTrack:
    start = max(min(around - LONGEST_DRAWN / 2, track.t[-1] - LONGEST_DRAWN), track.t[0])
    first, end = np.searchsorted(track.t, [start, start + LONGEST_DRAWN])
    return track.excerpt(min(first, len(track.t) - 1), max(end, first + 1))


def _replay(track: PoseTrack, setup: TrainingSetup, physics: ReplayModel) -> _ReplayedTrack:
    logged = track.pose.copy()
    logged[:, 2] = np.unwrap(logged[:, 2])
    segments = track.segments()
    pushes = Pushes.of(segments, setup.obj, setup.pusher_radius)
    motions = physics.one_step(pushes)[:, 0]
    push_ends = track.time_of(segments.end_rows)
    predicted = moved(track.episode.pose[segments.start_rows], motions)
    logged_yaw = np.interp(push_ends, track.t, logged[:, 2])
    predicted[:, 2] = logged_yaw + wrap(predicted[:, 2] - logged_yaw)
    errors = motions - pushes.motion
    errors[:, 2] = wrap(errors[:, 2])
    simulated = physics.open_loop(track)
    return _ReplayedTrack(track, logged, simulated, push_ends, predicted, setup.displacement(errors))


def _draw_top_view(axes: Axes, replay: _ReplayedTrack, setup: TrainingSetup, goal: Pose | None) -> None:
    """Draw the logged trial from above, and the simulated motion over it."""
    track = replay.track
    pusher_path = track.rod.points[(track.rod.t >= track.t[0]) & (track.rod.t <= track.t[-1])]
    view = TopView(
        footprint=setup.obj.outline,
        pose=replay.logged[-1],
        start=replay.logged[0],
        goals=[goal] if goal else [],
        pusher_paths=[pusher_path],
    )
    view.draw(axes, _CM, labelled=("start", "goal", "pusher-path"))
    axes.plot(*_CM * replay.logged.T[:2], color=_LOGGED, lw=1.2, label="logged")
    axes.plot(*_CM * replay.one_step.T[:2], ".", color=_ONE_STEP, markersize=4, label="simulated one push ahead")
    axes.plot(*_CM * replay.open_loop.T[:2], color=_OPEN_LOOP, lw=1.2, label="simulated open loop")
    axes.fill(*_CM * to_base_frame(setup.obj.outline, replay.open_loop[-1]).T, fc="none", ec=_OPEN_LOOP, lw=0.7)
    axes.set(xlabel="x [cm]", ylabel="y [cm]")
    axes.set_aspect("equal", adjustable="datalim")


def _draw_traces(traces: list[Axes], replay: _ReplayedTrack) -> None:
    """Draw x, y, yaw and the misses over time, on four axes."""
    *pose_axes, miss_axes = traces
    parts = (("x [cm]", _CM), ("y [cm]", _CM), ("yaw [°]", np.degrees(1)))
    for index, (axes, (label, scale)) in enumerate(zip(pose_axes, parts, strict=True)):
        axes.plot(replay.track.t, scale * replay.open_loop[:, index], color=_OPEN_LOOP, lw=1.2)
        axes.plot(replay.track.t, scale * replay.logged[:, index], color=_LOGGED, lw=1.2)
        axes.plot(replay.push_ends, scale * replay.one_step[:, index], ".", color=_ONE_STEP, markersize=3)
        low, high = axes.get_ylim()
        middle = (low + high) / 2  # an object at rest must look it, so the axis spans at least 1 cm or 1°
        axes.set(ylabel=label, ylim=(min(low, middle - 0.5), max(high, middle + 0.5)))
        axes.tick_params(labelbottom=False)
    miss_axes.vlines(replay.push_ends, 0, 1000 * replay.misses, color=_ONE_STEP)
    _, top = miss_axes.get_ylim()
    miss_axes.set(xlabel="time [s]", ylabel="miss [mm]", ylim=(0, max(10, top)))


def overlay(trial: AttemptDiagnosis, setup: TrainingSetup) -> bytes | None:
    """An SVG of the trial and its replay, or None if the object was seen fewer than two times.

    The log is replayed with the calibration and the latency that the run expects, so that an error in either shows.
    """
    if trial.analysis is None:
        return None
    (logged,) = trial.analysis.tracker.raw
    if len(logged.t) < 2:
        return None
    cause = trial.cause
    contact = trial.analysis.contact
    track = _excerpt(expected_alignment(setup).applied(logged), cause.time if cause else 0.0)
    physics = contact.best_trained if contact else nominal_model(setup, setup.pusher_radius)
    replay = _replay(track, setup, physics._replace(pusher_radius=setup.pusher_radius))

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    grid = figure.add_gridspec(4, 2, width_ratios=(2, 3))
    _draw_top_view(figure.add_subplot(grid[:, 0]), replay, setup, trial.attempt.goal)
    end = max(track.t[-1], cause.time if cause else 0.0)  # a lost object's cause comes after its last detection
    traces = [figure.add_subplot(grid[row, 1], xlim=(track.t[0], end + 0.01)) for row in range(4)]
    _draw_traces(traces, replay)
    if cause:
        for axes in traces:
            axes.axvline(max(cause.time, track.t[0]), color=_CAUSE, linestyle=":", clip_on=False)
    figure.align_ylabels(traces)
    return as_svg(figure)


DIAGNOSIS_FILE = "diagnosis.json"
MOST_DRAWN = 12
"""The most attempts that the page draws."""


def _drawn(diagnosis: Diagnosis) -> list[AttemptDiagnosis]:
    """The trials to draw: failures before the rest, with the groups taking turns so that each cause is seen."""
    groups: dict[tuple[bool, str], list[AttemptDiagnosis]] = {}
    for trial in diagnosis.trials:
        if trial.analysis:
            groups.setdefault((trial.attempt.success is not False, trial.group), []).append(trial)
    in_turn = [trial for trials in zip_longest(*groups.values()) for trial in trials if trial]
    return sorted(in_turn, key=lambda trial: trial.attempt.success is not False)[:MOST_DRAWN]


def _sample_note(diagnosis: Diagnosis, drawn: list[AttemptDiagnosis]) -> str:
    """Sentences on which of the attempts are drawn."""
    attempts = len(diagnosis.trials)
    failed = len(diagnosis.failed)
    if not failed:
        return f"No attempt is known to have failed. The pictures show {len(drawn)} of {counted(attempts, 'attempt')}."
    failures_drawn = sum(trial.attempt.success is False for trial in drawn)
    note = failures_shown(failed, attempts, failures_drawn, "attempt")
    others = len(drawn) - failures_drawn
    return f"{note} Then come the other attempts: {others} of {attempts - failed}." if others else note


def write_report(folder: Path, diagnosis: Diagnosis) -> None:
    """Write the page and the JSON file into `folder`, which exists."""
    pictures = [(trial, picture) for trial in _drawn(diagnosis) if (picture := overlay(trial, diagnosis.setup))]
    write_json(folder / DIAGNOSIS_FILE, diagnosis.to_json())
    write_page(
        folder / REPORT_FILE,
        "evaluation/reports/diagnosis.html.jinja",
        f"diagnosis of {diagnosis.setup.obj.name}",
        diagnosis=diagnosis,
        columns=COLUMNS,
        overlays=pictures,
        sample_note=_sample_note(diagnosis, [trial for trial, _ in pictures]),
        longest_drawn=LONGEST_DRAWN,
    )


PARAMETER_COLUMNS = ("Parameter", "Fitted ± sigma")
_ROWS = {
    "position_noise": "pose noise (position, yaw)",
    "yaw_noise": "pose noise (position, yaw)",
    "offset_x": "tracker offset (x, y)",
    "offset_y": "tracker offset (x, y)",
    "marker_x": "marker offset (x, y, yaw)",
    "marker_y": "marker offset (x, y, yaw)",
    "marker_yaw": "marker offset (x, y, yaw)",
    "com_x": "centre of mass (x, y)",
    "com_y": "centre of mass (x, y)",
}
"""The label of the row for each quantity that shares a row. Any other quantity has a row with its own name."""


def twin_summary(twin: Twin, attempts: int) -> str:
    """Sentences on whether the twin, which was fitted to this many attempts, predicts better than the default one."""
    fitted = f"The twin of {twin.object}, fitted to {counted(attempts, 'attempt')},"
    tested = twin.prediction
    if tested is None:
        return f"{fitted} is untested: there are too few pushes to hold some out."
    if stats.binomtest(tested.better, tested.pushes).pvalue >= 0.05:
        verdict = "does not predict held-out pushes clearly better or worse"
    else:
        verdict = f"predicts held-out pushes {'better' if 2 * tested.better > tested.pushes else 'worse'}"
    text = (
        f"{fitted} {verdict} than the default simulation. It is closer on {tested.better:,} of {tested.pushes:,}, "
        f"and its median error is {_median(tested.after)}, against {_median(tested.before)}."
    )
    if tested.correction and tested.correction.is_kept:
        text += f" That includes a learned correction, which leaves {tested.correction.error_share:.0%} of the error."
    return text


def _median(errors: PredictionErrors) -> str:
    return f"{shown('mm', errors.position_median)} and {shown('°', errors.yaw_median)}"


def _cells(twin: Twin) -> dict[str, list[str | None]]:
    """Each row's values, with None for those that the logs could not determine."""
    rows: dict[str, list[str | None]] = {}
    for name, quantity in QUANTITIES.items():
        estimate = getattr(twin, name)
        cell = shown(quantity.unit, estimate.mean, estimate.sigma) if estimate else None
        rows.setdefault(_ROWS.get(name, name.replace("_", " ")), []).append(cell)
    return rows


def parameter_rows(twin: Twin) -> list[tuple[str, str]]:
    """A row under `PARAMETER_COLUMNS` for each parameter that was measured."""
    return [(label, ", ".join(cell or "-" for cell in cells)) for label, cells in _cells(twin).items() if any(cells)]


def unmeasured(twin: Twin) -> str:
    """A sentence that lists the parameters that the logs could not determine. It is empty if there are none."""
    labels = [label.partition(" (")[0] for label, cells in _cells(twin).items() if not any(cells)]
    return f"Not measured, so training keeps its own range: {listed(labels)}." if labels else ""
