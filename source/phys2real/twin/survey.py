"""Everything that can be measured of some episodes, each thing after those that would spoil it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.twin.alignment import Alignment, align, as_trained
from phys2real.twin.contact import Contact, measure_contact
from phys2real.twin.servo import Servo, measure_servo
from phys2real.twin.subject import Subject
from phys2real.twin.track import Track
from phys2real.twin.tracking import LEAST_JUMP, Noise, Slip, follow, measure_noise, moves_untouched

_USUAL_NOISE = 0.001
MIXED = "No one latency and calibration fit all these logs. If the cell changed in between, take them apart."


@dataclass(frozen=True)
class Geometry:
    raw: list[Track]
    tracks: list[Track]
    """The same, aligned."""
    slips: list[list[Slip]]
    """For each episode, in order of time."""
    noise: Noise | None
    noise_size: float
    alignment: Alignment | None
    pusher_radius: float

    @property
    def is_mixed(self) -> bool:
        """Whether the episodes seem to come from several set-ups."""
        is_clean = self.noise_size < 0.004 and not any(self.slips)
        return len(self.tracks) > 1 and is_clean and self.alignment is not None and self.alignment.misfit > 0.12


@dataclass(frozen=True)
class Survey:
    geometry: Geometry
    servo: Servo | None
    contact: Contact | None


def measure_geometry(episodes: Sequence[Episode], subject: Subject, known: Alignment | None = None) -> Geometry:
    """`known` aligns episodes that cannot be aligned by themselves."""
    followed = [follow(episode, subject) for episode in episodes]
    raw, slips = [track for track, _ in followed], [found for _, found in followed]
    noise = measure_noise(raw, subject, 0.015, is_aligned=False)
    size = noise.size(subject) if noise else _USUAL_NOISE
    alignment = align(raw, subject, size)
    used = alignment or known or as_trained(subject)
    fits = alignment is not None and alignment.misfit < 0.2
    noise = measure_noise([used.applied(track) for track in raw], subject, LEAST_JUMP / 2 + size, fits) or noise
    size = noise.size(subject) if noise else size

    if alignment or known:
        for index, track in enumerate(raw):
            intervals, found = moves_untouched(used.applied(track), subject, size + max(used.values[-1], 0.0))
            raw[index] = track.broken_at(intervals)
            slips[index] = sorted([*slips[index], *found], key=lambda slip: slip.time)
        if alignment and not all(track.is_whole.all() for track in raw):
            used = alignment = align(raw, subject, size) or alignment
    return Geometry(raw, [used.applied(track) for track in raw], slips, noise, size, alignment, used.pusher(subject))


def survey(episodes: Sequence[Episode], subject: Subject, known: Alignment | None = None) -> Survey:
    geometry, settings = measure_geometry(episodes, subject, known), subject.settings
    with np.errstate(all="ignore"):
        servo = measure_servo(episodes, settings.max_step * settings.rate)
    return Survey(
        geometry, servo, measure_contact(geometry.tracks, subject, geometry.pusher_radius, geometry.noise_size)
    )
