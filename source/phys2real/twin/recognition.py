"""Telling a log of another object from a flawed log of this one."""

import math
from collections.abc import Sequence
from pathlib import Path

from phys2real.control.log_reading import Episode
from phys2real.errors import InputError
from phys2real.twin.subject import Subject
from phys2real.twin.survey import measure_geometry

LARGEST_OFFSET = 0.04
_MISFIT, _SOME_MISFIT = 0.3, 0.08
_ODD_LATENCY, _ODD_OFFSET = 0.5, 0.028
_HEAVY_NOISE, _MANY_JUMPS, _MOST_SWELL = 0.006, 5, 0.02


def _objection(episodes: Sequence[Episode], subject: Subject) -> str | None:
    """Some offset fits part of almost any outline, so what the fit had to assume counts as much as what it left."""
    geometry = measure_geometry(episodes, subject)
    kinds = [slip.kind for slips in geometry.slips for slip in slips]
    # A bad tracker spoils the fit too, and is then the thing to report.
    if (found := geometry.alignment) is None or "lost" in kinds or geometry.noise_size > _HEAVY_NOISE:
        return None
    offset, swell = math.hypot(*found.offset[:2]) + math.hypot(*found.offset[2:4]), found["swell"].mean
    is_strained = abs(found["latency"].mean) > _ODD_LATENCY or offset > _ODD_OFFSET
    if found.misfit > (_SOME_MISFIT if is_strained else _MISFIT):
        return f"for {found.misfit:.0%} of the pushing, the pusher is not at the outline of {subject.obj.name}"
    if offset > LARGEST_OFFSET:
        return f"the outline of {subject.obj.name} fits only if it is moved by {100 * offset:.0f} cm"
    if len(kinds) < _MANY_JUMPS and not -subject.rod_radius - 0.0005 < swell < _MOST_SWELL:
        side = "inside" if swell < 0 else "outside"
        return f"the pusher meets it {1000 * abs(swell):.0f} mm {side} the outline of {subject.obj.name}"
    return None


def require_this_object(path: Path, episodes: Sequence[Episode], subject: Subject) -> None:
    if objection := _objection(episodes, subject):
        raise InputError(
            f"{path} seems to be a log of another object, or of this one in another frame: {objection}. "
            "Give that object's run, or check --pusher-radius and the calibration."
        )
