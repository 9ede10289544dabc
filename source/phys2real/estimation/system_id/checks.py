"""Comparing what system identification measured with the run's domain randomisation.

Each check gives a `Measurement` with a remedy. A value is out of range once it is beyond the trained range by the
check's tolerance plus two of its own sigmas. The tolerances were set on the benchmark's `tuning` split of planted logs.

Logs hold no tilt, and a tracker reports an object that tips over only as a fault of its own. So tipping is inferred
from the reason for the stop, and from whether the object's shape lets it tip.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, SupportsFloat, get_args

import numpy as np

from phys2real.estimation.system_id.alignment import Alignment, expected_alignment, touching
from phys2real.estimation.system_id.analysis import Analysis, TrackerAnalysis
from phys2real.estimation.system_id.attempts import Attempt
from phys2real.estimation.system_id.contact import (
    LEAST_CONTACT_PUSHES,
    PULL_TOLERANCE,
    ContactFit,
    ContactParameters,
    trained_com_regions,
)
from phys2real.estimation.system_id.measurement import VAGUE, CausalRank, Estimate, Gap, Measurement, Unit
from phys2real.estimation.system_id.servo import ServoFit
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import describe as describe_offset
from phys2real.geometry.offsets import with_offset, without_offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import length, wrap
from phys2real.task.settings import Area
from phys2real.task.workspace import Workspace

LEANING_SECONDS = 2.0
"""An object may lean for this long before it tips over. Faults of the tracker in that time are not counted."""
_TIPPED_STOPS = ("tipped", "toppled")
_TRACKING_STOPS = ("untracked", "implausible_pose", "pose_jump", "rod_in_object")
_LOST_SECONDS = 0.25
_NEAR_PUSHER = 0.02
"""The pusher is at the object if the gap between them is less than this [m]."""


class Tipping(NamedTuple):
    time: float
    """When the object was last seen, from the start of the trial [s]."""
    evidence: str


def find_tipping(attempt: Attempt, setup: TrainingSetup) -> Tipping | None:
    """When the object tipped over in a failed attempt, and the evidence. None if it does not seem to have."""
    episode = attempt.episode
    if episode is None or attempt.success or not len(episode.seen):
        return None
    last = episode.seen[-1]
    time = float(episode.t[last] - episode.t[0])
    if attempt.stop in _TIPPED_STOPS:
        return Tipping(time, "the object tipped over")
    is_at_pusher = setup.gap_at(episode.pose[[last]], episode.rod[[last]])[0] < _NEAR_PUSHER
    if attempt.stop == "implausible_pose" and is_at_pusher and last > episode.seen[0]:
        return Tipping(time, "the object seems to have tipped over: it was seen tilted after a push")
    is_lost = attempt.stop in _TRACKING_STOPS or episode.t[-1] - episode.t[last] > _LOST_SECONDS
    hazard = setup.hazard if is_lost else None
    if hazard and (hazard.kind == "too tall" or (hazard.kind == "tips" and is_at_pusher)):
        return Tipping(time, "the object seems to have tipped over: it was lost for good, and its shape lets it tip")
    return None


COLUMNS_OF = {"target": "target_x and target_y", "goal": "goal_x, goal_y and goal_yaw"}
_RETRAIN = "fit a digital twin to these logs with `phys2real fit`, and fine-tune in it."
_FIT = _RETRAIN.capitalize()
_NEEDS_CONTACT = "more detections of the object while it is pushed"
_ZERO = (0.0, 0.0)
"""The trained range of a flaw that training does not have."""
_AREA_TOLERANCE = 0.015
_ROD_FRICTION_TOLERANCES = (0.09, 0.12)
_GAPS = get_args(Gap.__value__)


@dataclass(frozen=True)
class _Check:
    """Makes measurements that share a kind of gap, a causal rank, a time of onset and the data that they need."""

    gap: Gap
    rank: CausalRank
    time: float = 0.0
    needs: str = ""

    def __call__(
        self,
        name: str,
        unit: Unit,
        found: Estimate | SupportsFloat | None,
        trained: tuple[float, float],
        tolerance: float | tuple[float, float],
        next_step: str,
        detail: str = "",
    ) -> Measurement:
        """Compare one value with its trained range. `tolerance` is one number, or one for below and one for above."""
        unknown = Measurement(self.gap, name, self.rank, unit, trained, float(np.min(tolerance)), needs=self.needs)
        if found is None:
            return unknown
        value = found.mean if isinstance(found, Estimate) else float(found)
        sigma = found.sigma if isinstance(found, Estimate) else 0.0
        low, high = trained
        excesses = np.array([low - value, value - high]) / np.add(tolerance, 2 * sigma)
        return replace(
            unknown,
            value=value,
            sigma=sigma or None,
            excess=float(excesses.max()),
            time=max(float(self.time), 0.0),
            detail=detail,
            next_step=next_step,
        )


def _above(tolerance: float) -> tuple[float, float]:
    """The tolerance of a quantity that is never too small."""
    return math.inf, tolerance


def _tipped(tippings: Sequence[Tipping | None], setup: TrainingSetup) -> Measurement:
    found = sorted(filter(None, tippings))
    time, evidence = found[0] if found else (0.0, "")
    remedy = "Rest it on a broader side, or fix it to a wide base. Check that nothing holds its foot, such as a seam."
    if found and setup.hazard:
        remedy = str(setup.hazard)
    count = _Check("dynamics", CausalRank.EVENT, time)(
        "object tipped over", "times", len(found), _ZERO, 0.5, remedy, evidence
    )
    return replace(count, explains_all=True)


def _faults(tracker: TrackerAnalysis, tippings: Sequence[Tipping | None]) -> Iterator[Measurement]:
    """The tracker's faults, apart from those that an object causes as it tips over."""
    ends = [math.inf if tipping is None else tipping.time - LEANING_SECONDS for tipping in tippings]
    ends = ends or [math.inf] * len(tracker.faults)  # episodes that were analysed without their attempts
    own = [fault for found, end in zip(tracker.faults, ends, strict=True) for fault in found if fault.time < end]
    remedies = {
        "lost": ("object lost or frozen", "Keep the markers in view of the cameras, clear of the arm, and try again."),
        "jump": ("jumps and flips", "Remove reflections, make the set of markers asymmetric, and try again."),
    }
    if tracker.has_confidence:
        names = {"unsure": "tracker unsure"} | {kind: name for kind, (name, _) in remedies.items()}
        remedy = "Keep hands and other things 3 cm from the object, and put the camera where the arm hides less of it."
        remedies = {kind: (name, remedy) for kind, name in names.items()}
    for kind, (name, remedy) in remedies.items():
        faults = [fault for fault in own if fault.kind == kind]
        first = min(faults, key=lambda fault: fault.time, default=None)
        check = _Check("visual", CausalRank.EVENT, first.time if first else 0.0)
        yield check(name, "times", len(faults), _ZERO, 0.5, remedy, first.what if first else "")


def _noise(tracker: TrackerAnalysis, setup: TrainingSetup) -> Iterator[Measurement]:
    check = _Check("sensor", CausalRank.STANDING, 0.0, "more detections of the object at rest")
    noise = tracker.noise
    ranges = setup.settings.randomisation
    remedy = f"Reduce the tracker's noise (light, focus, larger markers) if you can. If not, {_RETRAIN}"
    yield check(
        "position noise", "mm", noise.position if noise else None, ranges.position_noise, _above(0.0003), remedy
    )
    yield check("yaw noise", "°", noise.yaw if noise else None, ranges.yaw_noise, _above(0.003), remedy)


def _first_mismatch(tracker: TrackerAnalysis, setup: TrainingSetup) -> float:
    """The first time at which the pusher moves the object away from where the run expects its outline [s]."""
    times = []
    for track in map(expected_alignment(setup).applied, tracker.raw):
        is_off = np.abs(setup.gap_at(track.pose, track.rod.at(track.t))) > 0.002 + tracker.noise_size / 2
        times += track.t[is_off & (touching(track, setup, tracker.noise_size) > 0)][:1].tolist()
    return min(times, default=0.0)


def _uncorrected_offset(alignment: Alignment, poses: Array, setup: TrainingSetup) -> tuple[Estimate, float]:
    """The RMS error at these poses from the offset that the run does not correct, and the largest trained one [m]."""
    settings = setup.settings

    def displacement(offset: Array) -> float:
        corrected = without_offset(with_offset(poses, offset), settings.twin.correction)
        return float(np.sqrt(np.mean(setup.displacement(corrected - poses) ** 2)))

    to_metres = np.array([1, 1, 1, 1, setup.obj.gyration_radius])
    uncorrected = (alignment.offset - settings.twin.correction) * to_metres
    sigmas = alignment.offset_sigmas * to_metres
    sigma = math.hypot(*uncorrected * sigmas) / math.hypot(*uncorrected) if uncorrected.any() else sigmas[:2].min()
    widest = 0.0
    if settings.randomisation.has_offset:
        widest = max(displacement(np.array(bound)) for bound in settings.randomisation.offset)
    return Estimate(mean=displacement(alignment.offset), sigma=sigma), widest


def _calibration(tracker: TrackerAnalysis, setup: TrainingSetup, time: float) -> Iterator[Measurement]:
    check = _Check("sensor", CausalRank.STANDING, time, _NEEDS_CONTACT)
    alignment = tracker.alignment
    offset = None
    widest = 0.0
    detail = ""
    if alignment:
        poses = np.concatenate([track.pose for track in tracker.tracks])
        offset, widest = _uncorrected_offset(alignment, poses, setup)
        detail = f"the tracker is off by {describe_offset(tuple(alignment.offset))}"
    remedy = f"Run `phys2real calibrate` again. If the offset stays, {_RETRAIN}"
    if any(setup.settings.twin.correction):
        detail += f", but the run corrects {describe_offset(setup.settings.twin.correction)}"
        remedy = f"If the cell was recalibrated, use the run that this one was fine-tuned from. If not, {_RETRAIN}"
    tolerance = 0.002 + setup.out_of_round
    yield check("calibration offset", "mm", offset, (0.0, widest), _above(tolerance), remedy, detail)
    remedy = "Check --pusher-radius and the object's size. If that is wrong, import or scan it again."
    dilation = alignment["dilation"] if alignment else None
    yield check("contact outside the outline", "mm", dilation, _ZERO, tolerance, remedy)


def _pose_timing(tracker: TrackerAnalysis, setup: TrainingSetup, time: float) -> Iterator[Measurement]:
    alignment = tracker.alignment
    latency = alignment["latency"] if alignment and alignment["latency"].sigma < VAGUE else None
    drift = alignment["drift"] if alignment and alignment["drift"].sigma < 0.01 else None
    lead = None
    if latency:
        lead = Estimate(mean=max(-latency.mean, 0.0), sigma=latency.sigma if latency.mean < 0 else 0.0)
    # Noise blurs the moment at which a push ends, which looks like latency.
    tolerance = 0.02 + 12 * max(tracker.noise_size - 0.0025, 0.0)

    check = _Check("sensor", CausalRank.STANDING, time, _NEEDS_CONTACT)
    remedy = "Stamp the tracker's poses and the arm's with one clock, and record again."
    yield check("poses ahead of the arm's clock", "ms", lead, _ZERO, tolerance, remedy)
    yield check("drift between the clocks", "ms/s", drift, _ZERO, 0.002, remedy)

    check = _Check("control", CausalRank.STANDING, time, _NEEDS_CONTACT)
    least, most = setup.settings.randomisation.pose_latency
    remedy = f"Reduce the tracker's latency if you can: no smoothing, no Wi-Fi. If not, {_RETRAIN}"
    if latency and latency.mean < least:
        remedy = f"This run expects more pose latency. Use the run that it was fine-tuned from, or {_RETRAIN}"
    yield check("pose latency", "ms", latency, (least, most), tolerance if least else _above(tolerance), remedy)


def _timestamps(attempts: Sequence[Attempt]) -> Measurement:
    steps = np.concatenate([[1.0], *(np.diff(attempt.episode.t) for attempt in attempts if attempt.episode)])
    remedy = "Stamp the rows with a monotonic clock, and record again."
    check = _Check("sensor", CausalRank.STANDING)
    return check("timestamps that go back", "%", np.mean(steps < 0), _ZERO, 0.03, remedy)


def _columns_needed(kind: str, attempts: Sequence[Attempt]) -> str:
    """What logs lack that give no "target", or no "goal": the columns, or values in them that can be used."""
    if any(kind in attempt.unusable for attempt in attempts):
        return f"usable values in {COLUMNS_OF[kind]}"
    return f"the columns {COLUMNS_OF[kind]}"


def _servo(servo: ServoFit | None, setup: TrainingSetup, attempts: Sequence[Attempt]) -> Iterator[Measurement]:
    has_targets = any(attempt.episode.target is not None for attempt in attempts if attempt.episode)
    needs = "a pusher that follows its targets for longer" if has_targets else _columns_needed("target", attempts)
    ranges = setup.settings.randomisation
    speed, period = setup.pace.speed, 1 / setup.pace.rate
    check = _Check("control", CausalRank.STANDING, servo.first_step if servo else 0.0, needs)
    sure = servo if servo and servo.response.sigma < VAGUE else None

    remedy = f"Remove delays and filters between the policy and the arm if you can. If not, {_RETRAIN}"
    parts = [
        check("command latency", "ms", sure.latency if sure else None, ranges.command_latency, _above(0.05), remedy),
        check("lag of the arm", "ms", sure.lag if sure else None, ranges.tracking_lag, _above(0.05), remedy),
    ]
    # Their sum is better determined than either. If it is too long, the one that is farther out is blamed.
    longest = ranges.command_latency[1] + ranges.tracking_lag[1]
    both = check("", "ms", sure.response if sure else None, (0.0, longest), _above(0.012), remedy)
    worse = max(parts, key=lambda part: part.excess)
    yield from (replace(part, excess=max(part.excess, both.excess)) if part is worse else part for part in parts)

    remedy = "Give the control loop a core of its own and a cable to the arm, and try again."
    yield check("spread of the latency", "ms", sure.spread if sure else None, _ZERO, 0.045, remedy)
    yield check("jitter of the period", "ms", servo.jitter if servo else None, _ZERO, 0.06 * period, remedy)
    remedy = "Call `step` every `controller.period` seconds. If you had set `rate`, give it here as --rate."
    yield check("control period", "ms", servo.period if servo else None, (period, period), 0.15 * period, remedy)
    remedy = "Raise the arm's speed limit, or push at a lower `speed`. If you did, give it here as --speed."
    yield check("top speed", "cm/s", sure.top_speed if sure else None, (speed, speed), 0.1 * speed, remedy)
    check = _Check("control", CausalRank.AFTERMATH, servo.first_miss if servo else 0.0, needs)
    remedy = "See what holds the pusher back: the cell's workspace and limits, or something in its way."
    yield check("targets clipped or missed", "%", servo.missed if servo else None, _ZERO, 0.25, remedy)


def _com_outside(fitted: ContactParameters, setup: TrainingSetup) -> Estimate:
    """How far the CoM is from the nearest region that training drew it from [m]."""
    com = np.array([fitted.com_x.mean, fitted.com_y.mean])
    proximities = [signed_distance(region, com) for region in trained_com_regions(setup)]
    distance, outward = min(proximities, key=lambda proximity: proximity.distance)
    if distance <= 0:
        return Estimate(mean=0.0, sigma=0.0)
    return Estimate(mean=distance, sigma=length(outward * (fitted.com_x.sigma, fitted.com_y.sigma)))


def _contact(contact: ContactFit | None, setup: TrainingSetup) -> Iterator[Measurement]:
    needs = f"at least {LEAST_CONTACT_PUSHES} pushes, with the object seen before and after"
    check = _Check("dynamics", CausalRank.CONTACT, contact.first_miss if contact else 0.0, needs)
    ranges = setup.settings.randomisation
    size = setup.obj.gyration_radius
    # A run that was trained with a correction expects the pull that its twin had.
    is_corrected = setup.settings.twin.focus.learned_correction is not None
    fitted = contact and (contact.beside_pull if is_corrected else contact.fitted)
    outside = _com_outside(fitted, setup) if fitted else None
    where = f"it is at x {100 * fitted.com_x.mean:+z.1f}, y {100 * fitted.com_y.mean:+z.1f} cm" if fitted else ""
    yield check("CoM outside the trained region", "cm", outside, _ZERO, 0.004, _FIT, where)
    radii = size * ranges.support_scale[0], size * ranges.support_scale[1]
    yield check("spread of the support", "cm", fitted.support_radius if fitted else None, radii, 0.1 * size, _FIT)
    # No sigma is needed: uninformative pushes leave the median near the prior's 0.4, which is within range.
    friction = contact.firm_rod_friction if contact else None
    yield check("rod friction", "", friction, ranges.rod_friction, _ROD_FRICTION_TOLERANCES, _FIT)
    remedy = f"Look for a cable that drags, or a table that slopes. If it must stay, {_RETRAIN}"
    yield check(
        "steady pull", "%", contact.pull if contact else None, (0.0, 0.5 * is_corrected), _above(PULL_TOLERANCE), remedy
    )
    remedy = f"Look for a sticky patch or an object that rocks. If there is none, {_RETRAIN}"
    yield check("motion unexplained", "%", contact.unexplained if contact else None, _ZERO, 0.33, remedy)


def _distance_outside(points: Array, area: Area, default: Workspace) -> Array:
    """How far (n,) each of the points (n, 2) is outside the area, or zero [m]."""
    (nearest, farthest), (rightmost, leftmost), _ = area.ranges(default)
    x, y = points.T
    reach = np.hypot(x, y)
    bearing = np.arctan2(y, x)
    beyond = [nearest - reach, reach - farthest, reach * (rightmost - bearing), reach * (bearing - leftmost)]
    return np.max(beyond, axis=0).clip(min=0)


def _turn_outside(yaws: Array, area: Area) -> Array:
    """How far (n,) each yaw is outside the area's range, or zero [rad]."""
    low, high = area.yaw
    return (np.abs(wrap(yaws - (low + high) / 2)) - (high - low) / 2).clip(min=0)


def _describe_area(area: Area, default: Workspace) -> str:
    if area == Area():
        return default.describe()
    reach, bearing, yaw = area.ranges(default)
    words = "{:.2f} to {:.2f} m from the base and at {:z.0f}° to {:z.0f}° from +x".format(*reach, *np.degrees(bearing))
    return words if yaw == Area().yaw else words + ", with a yaw of {:z.0f}° to {:z.0f}°".format(*np.degrees(yaw))


def _end(name: str, poses: Sequence[Array], area: Area, setup: TrainingSetup, needs: str) -> Measurement:
    """How far the farthest `start` or `goal` is from the trained area, with yaw weighted by the radius of gyration."""
    settings = setup.settings
    positions, yaws = np.split(np.reshape(poses, (-1, 3)), [2], axis=1)
    turns = _turn_outside(yaws[:, 0], area)
    distances = np.hypot(_distance_outside(positions, area, settings.goal_area), setup.obj.gyration_radius * turns)
    for situation in settings.twin.focus.situations:
        from_situation = length(positions - getattr(situation, name)[:2])
        distances = np.minimum(distances, (from_situation - 0.02).clip(min=0))
    worst = distances.max() if poses else None

    check = _Check("task", CausalRank.EVENT, needs=needs)
    remedy = f"Keep the {name} {_describe_area(area, settings.goal_area)}."
    detail = f"the {name} is {100 * (worst or 0):.1f} cm outside the area that the run was trained in"
    return check(f"{name} outside the trained area", "cm", worst, _ZERO, _AREA_TOLERANCE, remedy, detail)


def _paths(tracker: TrackerAnalysis, workspace: Workspace) -> Measurement:
    times = np.concatenate([t for track in tracker.tracks for t in (track.t, track.rod.t)])
    points = np.concatenate([path for track in tracker.tracks for path in (track.pose[:, :2], track.rod.points)])
    distances = _distance_outside(points, Area(), workspace)
    check = _Check("task", CausalRank.AFTERMATH, min(times[distances > _AREA_TOLERANCE], default=0.0))
    remedy = f"Keep the pusher and the object {workspace.describe()}: start nearer the middle."
    return check("path outside the workspace", "cm", distances.max(), _ZERO, _AREA_TOLERANCE, remedy)


def _task(tracker: TrackerAnalysis, attempts: Sequence[Attempt], setup: TrainingSetup) -> Iterator[Measurement]:
    settings = setup.settings
    starts = [track.pose[0] for track in tracker.tracks if len(track.t)]
    goals = [without_offset(attempt.goal, settings.twin.correction) for attempt in attempts if attempt.goal]
    yield _end("start", starts, settings.starts, setup, needs="a detection of the object")
    yield _end("goal", goals, settings.goals, setup, needs=_columns_needed("goal", attempts))
    yield _paths(tracker, settings.workspace)


def compare_with_training(analysis: Analysis, attempts: Sequence[Attempt], setup: TrainingSetup) -> list[Measurement]:
    """Run every check. The measurements always come in the same order.

    Args:
        analysis: The system identification of the attempts' episodes.
        attempts: The attempts, for their stops, goals and timestamps.
        setup: The run, whose settings hold the trained ranges.
    """
    tracker = analysis.tracker
    first_mismatch = _first_mismatch(tracker, setup)
    tippings = [find_tipping(attempt, setup) for attempt in attempts if attempt.episode]
    found = [
        *_faults(tracker, tippings),
        _tipped(tippings, setup),
        *_noise(tracker, setup),
        *_calibration(tracker, setup, first_mismatch),
        *_pose_timing(tracker, setup, first_mismatch),
        _timestamps(attempts),
        *_servo(analysis.servo, setup, attempts),
        *_contact(analysis.contact, setup),
        *_task(tracker, attempts, setup),
    ]
    return sorted(found, key=lambda measurement: _GAPS.index(measurement.gap))
