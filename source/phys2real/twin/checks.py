"""Holding a survey against the run's ranges. The tolerances were set on the tuning logs of `benchmarks.planted`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import SupportsFloat

import numpy as np
import shapely

from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import describe, with_offset, without_offset
from phys2real.task.areas import Workspace
from phys2real.twin.alignment import as_trained, touching
from phys2real.twin.attempts import Attempt
from phys2real.twin.contact import LEAST_PUSHES, Contact, trained_coms
from phys2real.twin.estimate import VAGUE, Estimate
from phys2real.twin.measurement import Gap, Measurement, Rank, Unit
from phys2real.twin.servo import Servo
from phys2real.twin.subject import Subject
from phys2real.twin.survey import Geometry, Survey

_RETRAIN = "fit a twin to these logs with `phys2real fit`, and fine-tune in it."
_FIT = _RETRAIN.capitalize()
_NEEDS_CONTACT = "more sightings of the object while it is pushed"
_NONE = (0.0, 0.0)


@dataclass(frozen=True)
class _Evidence:
    """What several measurements have in common."""

    gap: Gap
    rank: Rank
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
        """It is out once it is beyond the range by `tolerance` (below, above) and two of its sigmas."""
        unknown = Measurement(self.gap, name, self.rank, unit, trained, float(np.min(tolerance)), needs=self.needs)
        if found is None:
            return unknown
        value, sigma = (found.mean, found.sigma) if isinstance(found, Estimate) else (float(found), 0.0)
        excess = float(max(np.array([trained[0] - value, value - trained[1]]) / np.add(tolerance, 2 * sigma)))
        known = replace(unknown, value=value, sigma=sigma or None, excess=excess, time=max(float(self.time), 0.0))
        return replace(known, detail=detail, next_step=next_step)


def _above(tolerance: float) -> tuple[float, float]:
    return math.inf, tolerance


def _slips(geometry: Geometry) -> Iterator[Measurement]:
    remedies = {
        "lost": ("object lost or frozen", "Keep the markers in view of the cameras, clear of the arm, and try again."),
        "jump": ("jumps and flips", "Remove reflections, make the set of markers asymmetric, and try again."),
    }
    for kind, (name, remedy) in remedies.items():
        slips = sorted((s for found in geometry.slips for s in found if s.kind == kind), key=lambda slip: slip.time)
        time, what = (slips[0].time, slips[0].what) if slips else (0.0, "")
        yield _Evidence("visual", Rank.EVENT, time)(name, "times", len(slips), _NONE, 0.5, remedy, what)


def _noise(geometry: Geometry, subject: Subject) -> Iterator[Measurement]:
    check = _Evidence("sensor", Rank.STANDING, 0.0, "more sightings of the object at rest")
    noise, ranges = geometry.noise, subject.settings.randomisation
    remedy = f"Steady the tracker (light, focus, larger markers) if you can. If not, {_RETRAIN}"
    yield check(
        "position noise", "mm", noise.position if noise else None, ranges.position_noise, _above(0.0003), remedy
    )
    yield check("yaw noise", "°", noise.yaw if noise else None, ranges.yaw_noise, _above(0.003), remedy)


def _first_mismatch(geometry: Geometry, subject: Subject) -> float:
    """When the rod first pushes where the run would not expect the outline."""
    times = []
    for track in map(as_trained(subject).applied, geometry.raw):
        is_off = np.abs(subject.gap_at(track.pose, track.rod_at(track.t))) > 0.002 + geometry.noise_size / 2
        times += track.t[is_off & (touching(track, subject, geometry.noise_size) > 0)][:1].tolist()
    return min(times, default=0.0)


def _offset(geometry: Geometry, subject: Subject) -> tuple[Estimate, tuple[float, float]]:
    """How far what the run does not correct displaces the object, over the logged poses; and the trained range."""
    assert geometry.alignment is not None
    poses, settings = np.concatenate([track.pose for track in geometry.tracks]), subject.settings

    def displacement(offset: Array) -> float:
        corrected = without_offset(with_offset(poses, offset), np.array(settings.correction))
        return float(np.sqrt(np.mean(subject.size_of(corrected - poses) ** 2)))

    offset, lengths = geometry.alignment.offset, np.array([1, 1, 1, 1, subject.obj.gyration_radius])
    way, sigmas = (offset - settings.correction) * lengths, geometry.alignment.sigmas[1:6] * lengths
    sigma = math.hypot(*way * sigmas) / math.hypot(*way) if way.any() else sigmas[:2].min()
    widest = max(displacement(np.array(corner)) for corner in settings.randomisation.offset)
    return Estimate(mean=displacement(offset), sigma=sigma), (0.0, widest * settings.randomisation.has_offset)


def _alignment(geometry: Geometry, subject: Subject) -> Iterator[Measurement]:
    found, time = geometry.alignment, _first_mismatch(geometry, subject)
    sensor, control = (_Evidence(gap, Rank.STANDING, time, _NEEDS_CONTACT) for gap in ("sensor", "control"))
    offset, trained = _offset(geometry, subject) if found else (None, _NONE)
    remedy = f"Run `phys2real calibrate` again. If the offset stays, {_RETRAIN}"
    how = f"the tracker is off by {describe(tuple(found.offset))}" if found else ""
    if any(correction := subject.settings.correction):
        how += f", but the run corrects {describe(correction)}"
        remedy = f"If the cell was calibrated anew, go back to the run that this one came from. If not, {_RETRAIN}"
    yield sensor("calibration offset", "mm", offset, trained, _above(0.002), remedy, how)
    remedy = "Check --pusher-radius and the object's size. If that is wrong, import or scan it again."
    yield sensor("contact outside the outline", "mm", found["swell"] if found else None, _NONE, 0.002, remedy)

    # Noise blurs the moment at which a push ends, and that passes for latency.
    tolerance = 0.02 + 12 * max(geometry.noise_size - 0.0025, 0.0)
    latency = found["latency"] if found and found["latency"].sigma < VAGUE else None
    lead = latency and Estimate(mean=max(-latency.mean, 0.0), sigma=latency.sigma * (latency.mean < 0))
    remedy = "Stamp the tracker's poses and the arm's with one clock, and record again."
    drift = found["drift"] if found and found["drift"].sigma < 0.01 else None
    yield sensor("poses ahead of the arm's clock", "ms", lead, _NONE, tolerance, remedy)
    yield sensor("drift between the clocks", "ms/s", drift, _NONE, 0.002, remedy)
    trained = subject.settings.randomisation.pose_latency
    remedy = f"Make the poses come sooner if you can: no smoothing, no Wi-Fi. If not, {_RETRAIN}"
    if latency and latency.mean < trained[0]:
        remedy = f"This run expects later poses. Go back to the run that it came from, or {_RETRAIN}"
    yield control(
        "pose latency", "ms", latency, trained, (math.inf if trained[0] == 0 else tolerance, tolerance), remedy
    )


def _timestamps(attempts: Sequence[Attempt]) -> Measurement:
    steps = np.concatenate([[1.0], *(np.diff(attempt.episode.t) for attempt in attempts if attempt.episode)])
    name, remedy = "timestamps that go back", "Stamp the rows with a monotonic clock, and record again."
    return _Evidence("sensor", Rank.STANDING)(name, "%", np.mean(steps < 0), _NONE, 0.03, remedy)


def _servo(servo: Servo | None, subject: Subject, has_targets: bool) -> Iterator[Measurement]:
    needs = "a rod that follows its targets for longer" if has_targets else "the columns target_x and target_y"
    settings, ranges = subject.settings, subject.settings.randomisation
    check = _Evidence("control", Rank.STANDING, servo.first_step if servo else 0.0, needs)
    sure = servo if servo and servo.response.sigma < VAGUE else None

    remedy = f"Remove delays and filters between the policy and the arm if you can. If not, {_RETRAIN}"
    parts = [
        check("command latency", "ms", sure.latency if sure else None, ranges.command_latency, _above(0.05), remedy),
        check("lag of the arm", "ms", sure.lag if sure else None, ranges.tracking_lag, _above(0.05), remedy),
    ]
    # Their sum is known better than either. If it is too long, the one that is farther out answers for it.
    longest = ranges.command_latency[1] + ranges.tracking_lag[1]
    both = check("", "ms", sure.response if sure else None, (0.0, longest), _above(0.012), remedy)
    worse = max(parts, key=lambda part: part.excess)
    yield from (replace(part, excess=max(part.excess, both.excess)) if part is worse else part for part in parts)

    remedy = "Give the control loop a core of its own and a cable to the arm, and try again."
    yield check("spread of the latency", "ms", sure.spread if sure else None, _NONE, 0.045, remedy)
    yield check("jitter of the period", "ms", servo.jitter if servo else None, _NONE, 0.06 * settings.period, remedy)
    remedy = "Call `step` every `controller.period` seconds, or fine-tune with `train --from RUN --rate HZ`."
    yield check(
        "control period", "ms", servo.period if servo else None, (settings.period,) * 2, 0.15 * settings.period, remedy
    )
    speed = settings.max_step * settings.rate
    remedy = "Raise the arm's speed limit, or fine-tune with `train --from RUN --max-step M`."
    yield check("top speed", "cm/s", sure.top_speed if sure else None, (speed, speed), 0.1 * speed, remedy)
    check = _Evidence("control", Rank.AFTERMATH, servo.first_miss if servo else 0.0, needs)
    remedy = "See what holds the rod back: the cell's workspace and limits, or something in its way."
    yield check("targets clipped or missed", "%", servo.missed if servo else None, _NONE, 0.25, remedy)


def _contact(contact: Contact | None, subject: Subject) -> Iterator[Measurement]:
    needs = f"at least {LEAST_PUSHES} pushes, with the object seen before and after"
    check = _Evidence("dynamics", Rank.CONTACT, contact.first_miss if contact else 0.0, needs)
    ranges, size, outside, where = subject.settings.randomisation, subject.obj.gyration_radius, None, ""
    if contact:
        com = shapely.Point(contact.fitted[:2])
        way = np.diff(shapely.shortest_line(trained_coms(subject), com).coords, axis=0)[0]
        distance, sigmas = math.hypot(*way), (contact.com_x.sigma, contact.com_y.sigma)
        outside = Estimate(mean=distance, sigma=math.hypot(*way * sigmas) / distance if distance else 0.0)
        where = f"it is at x {100 * com.x:+z.1f}, y {100 * com.y:+z.1f} cm"
    yield check("CoM outside the trained region", "cm", outside, _NONE, 0.004, _FIT, where)
    radii = size * ranges.support_scale[0], size * ranges.support_scale[1]
    yield check("spread of the support", "cm", contact.support_radius if contact else None, radii, 0.1 * size, _FIT)
    # A rod that slides pushes much the same however slippery it is.
    yield check("rod friction", "", contact.rod_friction if contact else None, ranges.rod_friction, _above(0.1), _FIT)
    remedy = f"Look for a cable, a sticky patch or an object that rocks. If there is none, {_RETRAIN}"
    yield check("motion unexplained", "%", contact.unexplained if contact else None, _NONE, 0.33, remedy)


def _beyond(area: Workspace, points: Array) -> Array:
    reach, bearing = np.hypot(*points.T), np.abs(np.arctan2(*points.T[::-1]))
    return np.max([0 * reach, area.inner - reach, reach - area.outer, reach * (bearing - area.half_angle)], axis=0)


def _task(geometry: Geometry, attempts: Sequence[Attempt], subject: Subject) -> Iterator[Measurement]:
    settings, tracks = subject.settings, [track for track in geometry.tracks if len(track.t)]
    goals = [without_offset(np.array(each.goal), np.array(settings.correction)) for each in attempts if each.goal]
    ends = {
        "start": ([track.pose[0] for track in tracks], "a sighting of the object"),
        "goal": (goals, "the columns goal_x, goal_y and goal_yaw"),
    }
    for name, (poses, needs) in ends.items():
        points = np.reshape(poses, (-1, 3))[:, :2]
        distances = _beyond(settings.goal_area, points)
        for situation in settings.focus.situations:
            distances = np.minimum(distances, (np.hypot(*(points - getattr(situation, name)[:2]).T) - 0.02).clip(0))
        worst = distances.max() if poses else None
        check = _Evidence("task", Rank.EVENT, needs=needs)
        remedy = f"Keep the {name} {settings.goal_area.describe()}."
        what = f"the {name} is {100 * (worst or 0):.1f} cm outside the area that the run was trained in"
        yield check(f"{name} outside the trained area", "cm", worst, _NONE, 0.015, remedy, what)
    strays = [(_beyond(settings.workspace, track.pose[:, :2]), track.t) for track in tracks]
    strays += [(_beyond(settings.workspace, track.rod), track.rod_t) for track in geometry.tracks]
    time = min((times[np.argmax(far > 0.015)] for far, times in strays if far.max() > 0.015), default=0.0)
    check, farthest = _Evidence("task", Rank.AFTERMATH, time), max(far.max() for far, _ in strays)
    remedy = f"Keep the rod and the object {settings.workspace.describe()}: start nearer the middle."
    yield check("path outside the workspace", "cm", farthest, _NONE, 0.015, remedy)


def check(survey: Survey, attempts: Sequence[Attempt], subject: Subject) -> list[Measurement]:
    """The same measurements, in the same order, for any survey."""
    geometry = survey.geometry
    has_targets = any(attempt.episode.target is not None for attempt in attempts if attempt.episode)
    found = [
        *_slips(geometry),
        *_noise(geometry, subject),
        *_alignment(geometry, subject),
        _timestamps(attempts),
        *_servo(survey.servo, subject, has_targets),
        *_contact(survey.contact, subject),
        *_task(geometry, attempts, subject),
    ]
    return sorted(found, key=lambda each: ("visual", "sensor", "dynamics", "control", "task").index(each.gap))
