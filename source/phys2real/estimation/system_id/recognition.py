"""Telling a log of another object from a flawed log of this one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.core.episode import Episode
from phys2real.estimation.system_id.alignment import pushed
from phys2real.estimation.system_id.analysis import Geometry, measure_geometry
from phys2real.estimation.system_id.tracking import follow
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array

LARGEST_OFFSET = 0.04
"""An outline that fits only with a larger calibration offset than this is taken for another object's [m]."""
_LARGEST_DILATION = 0.02
_ODD_LATENCY = 0.5
_ODD_OFFSET = 0.028
"""An alignment that needs more latency [s] or offset [m] than these must fit all the better."""
_HEAVY_NOISE = 0.006
_MANY_FAULTS = 8
_GROSS_MISFIT = 0.6
"""A tracker that loses the object at times does not put the rod off the outline for more than this share."""
_ALSO_TO_CHECK = "--pusher-radius, the calibration and the sign of the yaw"


def _unpushed_share(geometry: Geometry, setup: TrainingSetup, dilation: float) -> float:
    """The share of the object's motion in which the rod hardly entered the place where it had lain."""
    total = 0.0
    unpushed = 0.0
    for track in geometry.tracks:
        sizes = setup.displacement(track.motions) * pushed(track, setup, geometry.noise_size)
        clearance, _ = track.clearances(setup)
        total += sizes.sum()
        unpushed += sizes[dilation - clearance < 0.15 * sizes].sum()
    return unpushed / (total + 0.02)


def _roughness(geometry: Geometry, setup: TrainingSetup) -> float:
    """An upper bound on the tracker's noise that needs no outline: the usual change from one motion to the next [m]."""
    changes = np.concatenate([setup.displacement(np.diff(track.motions, axis=0)) for track in geometry.raw])
    return float(np.median(changes)) if len(changes) else math.inf


def _is_badly_tracked(episodes: Sequence[Episode], geometry: Geometry, setup: TrainingSetup, is_gross: bool) -> bool:
    """Whether the tracker's faults or noise may be why the pushes miss the outline.

    A wrong outline makes a good tracker look bad too. Pushes that seem to touch nothing pass for noise, and a pose that
    rests exactly, as a simulator's does, passes for frozen once the rod seems to be inside the object. So only
    jumps and true noise excuse a misfit that `is_gross`.
    """
    excuses = ("jump",) if is_gross else ("jump", "lost", "unsure")
    followed = (follow(episode, setup) for episode in episodes)
    faulty_share = np.mean([any(fault.kind in excuses for fault in faults) for _, faults in followed])
    mean_faults = np.mean([len(faults) for faults in geometry.faults])
    is_noisy = min(geometry.noise_size, _roughness(geometry, setup)) > _HEAVY_NOISE
    return bool(faulty_share > 1 / 3 or mean_faults >= _MANY_FAULTS or is_noisy)


def _total_shift(offset: Array) -> float:
    x, y, marker_x, marker_y, _ = offset
    return math.hypot(x, y) + math.hypot(marker_x, marker_y)


def objection_to_object(episodes: Sequence[Episode], setup: TrainingSetup) -> str | None:
    """Why the episodes seem to be of another object, if they do.

    Some offset fits part of almost any outline, so what the fit had to assume counts as much as what it left.
    """
    geometry = measure_geometry(episodes, setup)
    alignment = geometry.alignment
    if alignment is None:
        return None
    is_late = abs(alignment["latency"].mean) > _ODD_LATENCY
    # A bad tracker spoils the fit too, and is then the thing to report.
    if _is_badly_tracked(episodes, geometry, setup, is_gross=is_late or alignment.misfit > _GROSS_MISFIT):
        return None
    name = setup.obj.name
    shift = min(_total_shift(alignment.offset), _total_shift(alignment.offset - setup.settings.correction))
    dilation = alignment["dilation"].mean
    is_strained = is_late or shift > _ODD_OFFSET

    unpushed = _unpushed_share(geometry, setup, dilation)
    if unpushed > (0.1 if is_strained or dilation else 0.35):
        return f"for {unpushed:.0%} of its motion, the pusher does not push on the outline of {name}"
    usual_misfit = 0.3 if geometry.noise else 0.5
    if alignment.misfit > (0.08 if is_strained else usual_misfit):
        return f"for {alignment.misfit:.0%} of the pushing, the pusher is not at the outline of {name}"
    if shift > LARGEST_OFFSET:
        return f"the outline of {name} fits only if it is moved by {100 * shift:.0f} cm"
    if not -setup.rod_radius - 0.0005 < dilation < _LARGEST_DILATION:
        side = "inside" if dilation < 0 else "outside"
        return f"the pusher meets it {1000 * abs(dilation):.0f} mm {side} the outline of {name}"
    return None


def _doubt(path: Path, objection: str) -> str:
    return (
        f"{path} may be a log of another object, or of this one in another frame: {objection}. "
        "If so, nothing else here holds."
    )


def object_warning(path: Path, objection: str) -> str:
    """The warning for a log that has this `objection_to_object`."""
    return f"{_doubt(path, objection)} Check the run, {_ALSO_TO_CHECK}."


@dataclass(frozen=True)
class ObjectDoubt:
    """That some logs may be of another object, in the words that a command opens and closes with."""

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
            return _doubt(*next(iter(self.objections.items())))
        return (
            f"{len(self.objections):,} of the {self.logs:,} logs may be of another object than {self.name}, or of it "
            f"in another frame. If so, {'nothing else here holds' if self.is_general else 'the rest may be off'}."
        )

    @property
    def next_step(self) -> str:
        which = "the log is" if self.logs == 1 else "the logs that the warnings name are"
        return f"Check that {which} of {self.name}, which RUN or --object names. Then check {_ALSO_TO_CHECK}."

    def not_in_summary(self, warnings: Sequence[str]) -> list[str]:
        """The warnings, without one that `summary` already gives in full."""
        return [warning for warning in warnings if not warning.startswith(self.summary)]


def doubts_about_object(path: Path, episodes: Sequence[Episode], setup: TrainingSetup) -> Iterator[str]:
    """A warning if the log's pushes do not meet the outline of the setup's object."""
    if objection := objection_to_object(episodes, setup):
        yield object_warning(path, objection)
