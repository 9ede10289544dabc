"""The system identification of some episodes, and the check that they are of the right object.

The tracker is analysed first, because its faults, latency and offset would bias the contact parameters.

A log of another object shows as pushes that do not meet the outline under any plausible alignment. A calibration that
is 3 to 4 cm off, or very late commands, can look the same. A similar shape that is pushed from only one side may pass
for an offset.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.core.episode import Episode
from phys2real.estimation.system_id.alignment import Alignment, align, expected_alignment, pushed
from phys2real.estimation.system_id.contact import ContactFit, measure_contact
from phys2real.estimation.system_id.servo import ServoFit, measure_servo
from phys2real.estimation.system_id.tracking import (
    LEAST_JUMP,
    PoseTrack,
    TrackerFault,
    TrackerNoise,
    measure_noise,
    track_episode,
    untouched_moves,
)
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array

MIXED_WARNING = (
    "No single latency and calibration fits all these logs. If the cell changed between them, analyse them separately."
)
_USUAL_NOISE = 0.001


def _is_compromise(alignment: Alignment | None, tracks: Sequence[PoseTrack]) -> bool:
    """Whether a joint alignment of several tracks leaves the pusher off the outline too often to be right for all."""
    return len(tracks) > 1 and alignment is not None and alignment.misfit > 0.12


@dataclass(frozen=True)
class TrackerAnalysis:
    """What the poses and the pusher's path show without a contact model. Lists have an entry for each episode."""

    raw: list[PoseTrack]
    """The tracks as they were logged."""
    tracks: list[PoseTrack]
    """The same tracks, aligned."""
    faults: list[list[TrackerFault]]
    noise: TrackerNoise | None
    noise_size: float
    """`noise.size`, or a typical value if the noise could not be measured [m]."""
    alignment: Alignment | None
    """None if these episodes cannot be aligned by themselves."""
    apparent_radius: float
    """The pusher's radius plus the alignment's dilation [m]."""
    has_confidence: bool = False
    """Whether the tracker stated its confidence, as a depth camera's does."""

    @property
    def is_mixed(self) -> bool:
        """Whether the episodes seem to come from several set-ups."""
        is_clean = self.noise_size < 0.004 and not any(self.faults)
        return is_clean and _is_compromise(self.alignment, self.tracks)


@dataclass(frozen=True)
class Analysis:
    """What some episodes show of the tracker, the arm and the contact. None is what they do not determine."""

    tracker: TrackerAnalysis
    servo: ServoFit | None
    contact: ContactFit | None


def analyse_tracker(
    episodes: Sequence[Episode], setup: TrainingSetup, known: Alignment | None = None
) -> TrackerAnalysis:
    """Measure the tracker's noise, faults and alignment.

    Args:
        episodes: The logged episodes.
        setup: The object, the pusher and the run's settings.
        known: An alignment to fall back on, if these episodes are too short to be aligned by themselves.
    """
    followed = [track_episode(episode, setup) for episode in episodes]
    raw = [track for track, _ in followed]
    faults = [found for _, found in followed]
    noise = measure_noise(raw, setup, margin=0.015, is_aligned=False)
    noise_size = noise.size(setup) if noise else _USUAL_NOISE
    alignment = align(raw, setup, noise_size)
    used = alignment or known or expected_alignment(setup)

    # Once the tracks are aligned, intervals nearer to the pusher show the noise too, and smaller jumps stand out.
    fits_well = alignment is not None and alignment.misfit < 0.2
    aligned = [used.applied(track) for track in raw]
    noise = measure_noise(aligned, setup, margin=LEAST_JUMP / 2 + noise_size, is_aligned=fits_well) or noise
    if noise:
        noise_size = noise.size(setup)
    if alignment or known:
        alignments = [used] * len(raw)
        if _is_compromise(used, raw):  # the pusher seems to miss the object, so a push would pass for a jump
            alignments = [align([track], setup, noise_size) or used for track in raw]
            aligned = [own.applied(track) for own, track in zip(alignments, raw, strict=True)]
        for index, (own, track) in enumerate(zip(alignments, aligned, strict=True)):
            intervals, jumps = untouched_moves(track, setup, noise_size + max(own["dilation"].mean, 0.0))
            raw[index] = raw[index].with_faults_in(intervals)
            faults[index] = sorted([*faults[index], *jumps], key=lambda fault: fault.time)
        if alignment and not all(track.is_followed.all() for track in raw):
            alignment = align(raw, setup, noise_size) or alignment
            used = alignment
    tracks = [used.applied(track) for track in raw]
    has_confidence = any(episode.confidence is not None for episode in episodes)
    return TrackerAnalysis(
        raw, tracks, faults, noise, noise_size, alignment, used.apparent_radius(setup), has_confidence
    )


def analyse(episodes: Sequence[Episode], setup: TrainingSetup, known: Alignment | None = None) -> Analysis:
    """Identify the tracker, the servo and the contact.

    Args:
        episodes: The logged episodes.
        setup: The object, the pusher and the run's settings.
        known: An alignment to fall back on, if these episodes are too short to be aligned by themselves.
    """
    tracker = analyse_tracker(episodes, setup, known)
    with np.errstate(all="ignore"):
        servo = measure_servo(episodes, setup.pace.speed)
    contact = measure_contact(tracker.tracks, setup, tracker.apparent_radius, tracker.noise_size)
    return Analysis(tracker, servo, contact)


LARGEST_OFFSET = 0.04
"""An outline that fits only with a larger calibration offset than this is taken for another object's [m]."""
_LARGEST_DILATION = 0.02
_ODD_LATENCY = 0.5
_ODD_OFFSET = 0.028
"""An alignment that needs more latency [s] or offset [m] than these is held to a stricter misfit."""
_HEAVY_NOISE = 0.006
_MANY_FAULTS = 8
_GROSS_MISFIT = 0.6
"""Dropouts of the tracker cannot explain a larger misfit than this."""
_ALSO_TO_CHECK = "--pusher-radius, the calibration and the sign of the yaw"


def _unpushed_share(tracker: TrackerAnalysis, setup: TrainingSetup, dilation: float) -> float:
    """The share of the object's motion in which the pusher hardly entered the place where it had lain."""
    total = 0.0
    unpushed = 0.0
    for track in tracker.tracks:
        sizes = setup.displacement(track.motions) * pushed(track, setup, tracker.noise_size)
        clearance, _ = track.clearances(setup)
        total += sizes.sum()
        unpushed += sizes[dilation - clearance < 0.15 * sizes].sum()
    return unpushed / (total + 0.02)


def _roughness(tracker: TrackerAnalysis, setup: TrainingSetup) -> float:
    """An upper bound on the tracker's noise that needs no outline: the poses' median second difference [m]."""
    changes = np.concatenate([setup.displacement(np.diff(track.motions, axis=0)) for track in tracker.raw])
    return float(np.median(changes)) if len(changes) else math.inf


def _is_badly_tracked(
    episodes: Sequence[Episode], tracker: TrackerAnalysis, setup: TrainingSetup, is_gross: bool
) -> bool:
    """Whether the tracker's faults or noise may be why the pushes miss the outline.

    A wrong outline makes a good tracker look bad too. Pushes that seem to touch nothing pass for noise, and a pose that
    rests exactly, as a simulator's does, passes for frozen once the pusher seems to be inside the object. So only
    jumps and true noise excuse a misfit that `is_gross`.
    """
    excuses = ("jump",) if is_gross else ("jump", "lost", "unsure")
    followed = (track_episode(episode, setup) for episode in episodes)
    faulty_share = np.mean([any(fault.kind in excuses for fault in faults) for _, faults in followed])
    mean_faults = np.mean([len(faults) for faults in tracker.faults])
    is_noisy = min(tracker.noise_size, _roughness(tracker, setup)) > _HEAVY_NOISE
    return bool(faulty_share > 1 / 3 or mean_faults >= _MANY_FAULTS or is_noisy)


def _total_shift(offset: Array) -> float:
    x, y, marker_x, marker_y, _ = offset
    return math.hypot(x, y) + math.hypot(marker_x, marker_y)


def objection_to_object(episodes: Sequence[Episode], setup: TrainingSetup) -> str | None:
    """Why the episodes seem to be of another object, as a clause for the user. None if they fit this one.

    Some offset fits part of almost any outline, so an implausible alignment counts as much as a large misfit.
    """
    tracker = analyse_tracker(episodes, setup)
    alignment = tracker.alignment
    if alignment is None:
        return None
    is_late = abs(alignment["latency"].mean) > _ODD_LATENCY
    # A bad tracker spoils the fit too, and is then the thing to report.
    if _is_badly_tracked(episodes, tracker, setup, is_gross=is_late or alignment.misfit > _GROSS_MISFIT):
        return None
    name = setup.obj.name
    shift = min(_total_shift(alignment.offset), _total_shift(alignment.offset - setup.settings.twin.correction))
    dilation = alignment["dilation"].mean
    is_strained = is_late or shift > _ODD_OFFSET

    unpushed = _unpushed_share(tracker, setup, dilation)
    if unpushed > (0.1 if is_strained or dilation else 0.35):
        return f"for {unpushed:.0%} of its motion, the pusher does not push on the outline of {name}"
    usual_misfit = 0.3 if tracker.noise else 0.5
    if alignment.misfit > (0.08 if is_strained else usual_misfit):
        return f"for {alignment.misfit:.0%} of the pushing, the pusher is not at the outline of {name}"
    if shift > LARGEST_OFFSET:
        return f"the outline of {name} fits only if it is moved by {100 * shift:.0f} cm"
    if not -setup.pusher_radius - 0.0005 < dilation < _LARGEST_DILATION:
        side = "inside" if dilation < 0 else "outside"
        return f"the pusher meets it {1000 * abs(dilation):.0f} mm {side} the outline of {name}"
    return None


def _mismatch_sentence(path: Path, objection: str) -> str:
    return (
        f"{path} may be a log of another object, or of this one in another frame: {objection}. "
        "If so, the other results are not valid."
    )


def object_warning(path: Path, objection: str) -> str:
    """The warning for a log that has this `objection_to_object`."""
    return f"{_mismatch_sentence(path, objection)} Check the run, {_ALSO_TO_CHECK}."


@dataclass(frozen=True)
class ObjectMismatch:
    """The logs that may be of another object, with the sentences that `diagnose` and `fit` open and close with."""

    name: str
    """The name of the object that they were taken for."""
    objections: Mapping[Path, str]
    """The `objection_to_object` of each log that has one."""
    logs: int
    """How many logs there are in all."""

    @property
    def is_general(self) -> bool:
        """Whether it is about at least half of the logs."""
        return 2 * len(self.objections) >= self.logs

    @property
    def summary(self) -> str:
        if self.logs == 1:
            return _mismatch_sentence(*next(iter(self.objections.items())))
        return (
            f"{len(self.objections):,} of the {self.logs:,} logs may be of another object than {self.name}, or of it "
            f"in another frame. If so, the other results {'are not valid' if self.is_general else 'may be off'}."
        )

    @property
    def next_step(self) -> str:
        which = "the log is" if self.logs == 1 else "the logs that the warnings name are"
        return f"Check that {which} of {self.name}, which RUN or --object names. Then check {_ALSO_TO_CHECK}."

    def not_in_summary(self, warnings: Sequence[str]) -> list[str]:
        """The warnings, without one that `summary` already gives in full."""
        return [warning for warning in warnings if not warning.startswith(self.summary)]


def wrong_object_warnings(path: Path, episodes: Sequence[Episode], setup: TrainingSetup) -> Iterator[str]:
    """Yield a warning if a log's pushes do not meet the outline of the setup's object.

    Args:
        path: The log, to name in the warning.
        episodes: Its episodes.
        setup: The object and the pusher.
    """
    if objection := objection_to_object(episodes, setup):
        yield object_warning(path, objection)
