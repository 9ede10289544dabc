"""Fitting a twin to push logs, and testing it on episodes that it has not seen."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import OFFSET_PARTS, without_offset
from phys2real.robot.calibration import outline_digest
from phys2real.task.settings import Situation
from phys2real.twin.alignment import Alignment, as_trained
from phys2real.twin.attempts import Attempt
from phys2real.twin.contact import nominal
from phys2real.twin.estimate import VAGUE, Estimate
from phys2real.twin.record import MAX_FAILURES, Errors, Prediction, Twin
from phys2real.twin.replay import one_step, pushes_over, spans
from phys2real.twin.subject import Subject
from phys2real.twin.survey import MIXED, Survey, survey
from phys2real.twin.track import Track
from phys2real.twin.tracking import follow

FOLDS = 3
_FEW_PUSHES = 40
_LITTLE_TURNING = 0.97
"""The length of the mean heading, for yaws that spread over about 50°."""


def _thirds(episode: Episode) -> Iterator[Episode]:
    for rows in np.array_split(np.arange(len(episode.t)), min(FOLDS, len(episode.t))):
        yield Episode(episode.t[rows], episode.pose[rows], episode.rod[rows])


def _misses(tracks: Sequence[Track], subject: Subject, alignment: Alignment, contact: Array, least: float) -> Array:
    """(pushes, position | yaw | both), of those that moved the object by `least`. No model has a say in which."""
    cuts = [spans(track) for track in tracks]
    moved = np.concatenate([subject.size_of(t.motion_over(cut)) > least for t, cut in zip(tracks, cuts, strict=True)])
    if not moved.any():
        return np.zeros((0, 3))
    radius = alignment.pusher(subject)
    pushes = pushes_over([alignment.applied(track) for track in tracks], cuts, subject.obj, radius).rows(moved)
    error = one_step(pushes, subject.obj, radius, contact[None])[:, 0] - pushes.motion
    return np.column_stack([np.linalg.norm(error[:, :2], axis=1), np.abs(error[:, 2]), subject.size_of(error)])


def cross_validate(episodes: Sequence[Episode], subject: Subject, on_fold: Callable[[], None]) -> Prediction | None:
    """A single episode is cut in three."""
    episodes = list(_thirds(episodes[0])) if len(episodes) == 1 else episodes
    folds, default = min(FOLDS, len(episodes)), (as_trained(subject), nominal(subject))
    misses = []
    for fold in range(folds if folds > 1 else 0):
        rest = [replace(each, target=None) for index, each in enumerate(episodes) if index % folds != fold]
        found = survey(rest, subject)
        fitted = found.geometry.alignment or default[0], found.contact.fitted if found.contact else default[1]
        unseen = [follow(episode, subject)[0] for episode in episodes[fold::folds]]
        least = 0.002 + 2 * found.geometry.noise_size
        misses.append([_misses(unseen, subject, *twin, least) for twin in (default, fitted)])
        on_fold()
    if not misses or not (both := np.concatenate(misses, axis=1)).size:
        return None
    before, after = (
        Errors(position_median=median[0], position_mean=mean[0], yaw_median=median[1], yaw_mean=mean[1])
        for median, mean in zip(np.median(both, axis=1), both.mean(axis=1), strict=True)
    )
    return Prediction(pushes=both.shape[1], before=before, after=after, better=np.sum(both[1, :, 2] < both[0, :, 2]))


def _failures(attempts: Sequence[Attempt], found: Survey, subject: Subject) -> Iterator[Situation]:
    pushed = (attempt for attempt in attempts if attempt.episode)
    for attempt, track in zip(pushed, found.geometry.tracks, strict=True):
        if attempt.success is False and attempt.goal and len(track.t):
            goal = without_offset(np.array(attempt.goal), np.array(subject.settings.correction))
            yield Situation(start=track.pose[0].tolist(), goal=goal.tolist(), rod=track.rod[0].tolist())


def _cautions(found: Survey, subject: Subject) -> Iterator[str]:
    """What no twin can take on."""
    geometry, period = found.geometry, subject.settings.period
    if geometry.is_mixed:
        yield MIXED
    if found.contact and found.contact.pushes < _FEW_PUSHES:
        yield f"With only {found.contact.pushes} pushes, the contact parameters may be several sigmas off. Add trials."
    if slips := sum(map(len, geometry.slips)):
        yield f"The tracker lost or misplaced the object {slips} time(s). No twin mends that: see `phys2real diagnose`."
    if (alignment := geometry.alignment) is None:
        return
    latency = alignment["latency"]
    if latency.mean < -0.02 - 2 * latency.sigma or alignment["drift"].mean:
        yield "The tracker's clock and the arm's disagree, so the latency is not the true one. Log by one clock."
    if max(latency.mean * (latency.sigma < VAGUE), found.servo.latency.mean if found.servo else 0.0) > period:
        yield f"Training takes latencies up to one period, {period:g} s. Add a lower --rate to `train`."
    yaws = np.concatenate([track.pose[:, 2] for track in geometry.tracks])
    if alignment.offset[:4].any() and abs(np.exp(1j * yaws).mean()) > _LITTLE_TURNING:
        yield (
            "The object turned too little to tell a moved tracker from a moved marker, so the offset may hold only "
            "at this yaw. Add trials that start at other yaws."
        )
    if abs(alignment["swell"].mean) > 0.002:
        yield (
            f"The pusher's radius seems to be {1000 * geometry.pusher_radius:.1f} mm, and was taken so. If it is "
            f"{1000 * subject.rod_radius:g} mm, the object's outline is wrong, which no twin mends."
        )


def fit(attempts: Sequence[Attempt], subject: Subject, show: Callable[[int, int], None]) -> tuple[Twin, list[str]]:
    """The twin of all the attempts, and warnings."""
    episodes, steps = [attempt.episode for attempt in attempts if attempt.episode], iter(range(1, FOLDS + 2))
    found = survey(episodes, subject)
    show(next(steps), FOLDS + 1)
    geometry, servo, contact = found.geometry, found.servo, found.contact
    if geometry.alignment is None and contact is None:
        raise InputError("These logs hold too little pushing to fit a twin. Record a whole trial, or give more logs.")

    measured: dict[str, Estimate] = {}
    if alignment := geometry.alignment:
        measured |= {name: alignment[name] for name in OFFSET_PARTS}
        measured |= {"pose_latency": alignment["latency"]} if alignment["latency"].sigma < VAGUE else {}
    if noise := geometry.noise:
        measured |= {"position_noise": noise.position, "yaw_noise": noise.yaw}
    if servo and servo.response.sigma < VAGUE:
        measured |= {"command_latency": servo.latency, "tracking_lag": servo.lag}
    if contact:
        measured |= {name: getattr(contact, name) for name in ("com_x", "com_y", "support_radius", "rod_friction")}
    twin = Twin(
        object=subject.obj.name,
        outline=outline_digest(subject.obj),
        logs=tuple(dict.fromkeys(attempt.log.name for attempt in attempts)),
        failures=tuple(_failures(attempts, found, subject))[:MAX_FAILURES],
        prediction=cross_validate(episodes, subject, lambda: show(next(steps), FOLDS + 1)),
        **measured,
    )
    return twin, list(_cautions(found, subject))
