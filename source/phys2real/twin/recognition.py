"""Telling a log of another object from a flawed log of this one."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.errors import InputError
from phys2real.twin.alignment import pushed
from phys2real.twin.subject import Subject
from phys2real.twin.survey import Geometry, measure_geometry
from phys2real.twin.tracking import follow

LARGEST_OFFSET = 0.04
_ODD_LATENCY, _ODD_OFFSET = 0.5, 0.028
_HEAVY_NOISE, _MANY_JUMPS, _MOST_SWELL = 0.006, 8, 0.02


def _unpushed(geometry: Geometry, subject: Subject, swell: float) -> float:
    """The share of the object's motion in which the rod hardly entered the place where it had lain."""
    sizes = np.concatenate(
        [subject.size_of(track.motions) * pushed(track, subject, geometry.noise_size) for track in geometry.tracks]
    )
    depths = swell - np.concatenate([track.clearances(subject)[:, 0] for track in geometry.tracks])
    return float(sizes[depths < 0.15 * sizes].sum() / (sizes.sum() + 0.02))


def _objection(episodes: Sequence[Episode], subject: Subject) -> str | None:
    """Some offset fits part of almost any outline, so what the fit had to assume counts as much as what it left."""
    geometry = measure_geometry(episodes, subject)
    # A bad tracker spoils the fit too, and is then the thing to report. `follow` finds its slips on any outline.
    slipping = np.mean([bool(follow(episode, subject)[1]) for episode in episodes])
    has_many_jumps = np.mean([len(slips) for slips in geometry.slips]) >= _MANY_JUMPS
    is_badly_tracked = slipping > 1 / 3 or has_many_jumps or geometry.noise_size > _HEAVY_NOISE
    if (found := geometry.alignment) is None or is_badly_tracked:
        return None
    shifts = (found.offset, found.offset - subject.settings.correction)
    offset, swell = min(math.hypot(*each[:2]) + math.hypot(*each[2:4]) for each in shifts), found["swell"].mean
    is_strained, name = abs(found["latency"].mean) > _ODD_LATENCY or offset > _ODD_OFFSET, subject.obj.name
    if (unpushed := _unpushed(geometry, subject, swell)) > (0.1 if is_strained or swell else 0.35):
        return f"for {unpushed:.0%} of its motion, the pusher does not push on the outline of {name}"
    if found.misfit > (0.08 if is_strained else 0.3 if geometry.noise else 0.5):
        return f"for {found.misfit:.0%} of the pushing, the pusher is not at the outline of {name}"
    if offset > LARGEST_OFFSET:
        return f"the outline of {name} fits only if it is moved by {100 * offset:.0f} cm"
    if not -subject.rod_radius - 0.0005 < swell < _MOST_SWELL:
        side = "inside" if swell < 0 else "outside"
        return f"the pusher meets it {1000 * abs(swell):.0f} mm {side} the outline of {name}"
    return None


def require_this_object(path: Path, episodes: Sequence[Episode], subject: Subject) -> None:
    if objection := _objection(episodes, subject):
        raise InputError(
            f"{path} seems to be a log of another object, or of this one in another frame: {objection}. "
            "Give that object's run, or check --pusher-radius, the calibration and the sign of the yaw."
        )
