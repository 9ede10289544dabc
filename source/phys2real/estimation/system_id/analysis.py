"""Everything that can be measured of some episodes, each thing after those that would spoil it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phys2real.core.episode import Episode
from phys2real.estimation.system_id.alignment import Alignment, align, as_trained
from phys2real.estimation.system_id.contact import Contact, measure_contact
from phys2real.estimation.system_id.servo import ServoFit, measure_servo
from phys2real.estimation.system_id.track import Track
from phys2real.estimation.system_id.tracking import (
    LEAST_JUMP,
    Noise,
    TrackerFault,
    follow,
    measure_noise,
    untouched_moves,
)
from phys2real.estimation.system_id.training_setup import TrainingSetup

MIXED_WARNING = "No one latency and calibration fit all these logs. If the cell changed in between, take them apart."
_USUAL_NOISE = 0.001


def _is_compromise(alignment: Alignment | None, tracks: Sequence[Track]) -> bool:
    """Whether one alignment of several tracks leaves the rod off the outline too often to be right for them all."""
    return len(tracks) > 1 and alignment is not None and alignment.misfit > 0.12


@dataclass(frozen=True)
class Geometry:
    """What the poses and the rod's path show with no model of the contact. Lists have an entry for each episode."""

    raw: list[Track]
    """The tracks as they were logged."""
    tracks: list[Track]
    """The same tracks, aligned."""
    faults: list[list[TrackerFault]]
    noise: Noise | None
    noise_size: float
    """The size of that noise, or of a usual one if it could not be measured [m]."""
    alignment: Alignment | None
    """None if these episodes cannot be aligned by themselves."""
    apparent_radius: float
    """The radius that the rod seems to have [m]."""
    has_confidence: bool = False
    """Whether the tracker stated its confidence, as a depth camera's does."""

    @property
    def is_mixed(self) -> bool:
        """Whether the episodes seem to come from several set-ups."""
        is_clean = self.noise_size < 0.004 and not any(self.faults)
        return is_clean and _is_compromise(self.alignment, self.tracks)


@dataclass(frozen=True)
class Analysis:
    """What some episodes show of the tracker, the arm and the contact. What they cannot tell is None."""

    geometry: Geometry
    servo: ServoFit | None
    contact: Contact | None


def measure_geometry(episodes: Sequence[Episode], setup: TrainingSetup, known: Alignment | None = None) -> Geometry:
    """Measure the tracker's noise, faults and alignment. `known` aligns episodes that cannot be aligned alone."""
    followed = [follow(episode, setup) for episode in episodes]
    raw = [track for track, _ in followed]
    faults = [found for _, found in followed]
    noise = measure_noise(raw, setup, margin=0.015, is_aligned=False)
    noise_size = noise.size(setup) if noise else _USUAL_NOISE
    alignment = align(raw, setup, noise_size)
    used = alignment or known or as_trained(setup)

    # Once the tracks are aligned, intervals nearer to the rod show the noise too, and smaller jumps stand out.
    fits_well = alignment is not None and alignment.misfit < 0.2
    aligned = [used.applied(track) for track in raw]
    noise = measure_noise(aligned, setup, margin=LEAST_JUMP / 2 + noise_size, is_aligned=fits_well) or noise
    if noise:
        noise_size = noise.size(setup)
    if alignment or known:
        alignments = [used] * len(raw)
        if _is_compromise(used, raw):  # the rod seems to miss the object, so a push would pass for a jump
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
    return Geometry(raw, tracks, faults, noise, noise_size, alignment, used.apparent_radius(setup), has_confidence)


def analyse(episodes: Sequence[Episode], setup: TrainingSetup, known: Alignment | None = None) -> Analysis:
    """Measure all that the episodes can tell. `known` is as `measure_geometry` takes it."""
    geometry = measure_geometry(episodes, setup, known)
    with np.errstate(all="ignore"):
        servo = measure_servo(episodes, setup.settings.max_step * setup.settings.rate)
    contact = measure_contact(geometry.tracks, setup, geometry.apparent_radius, geometry.noise_size)
    return Analysis(geometry, servo, contact)
