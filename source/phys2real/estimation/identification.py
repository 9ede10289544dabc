"""Estimating the centre of mass (CoM) from push logs, with no policy. This is the core of `identify`.

Each log is cut into pushes and checked against the object's outline. The filter then runs over all informative pushes
in a fixed random order. Pushes from several sides tell most, and so do poses that were logged during each push.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.episode import rod_leaps
from phys2real.core.logs.reading import Log
from phys2real.estimation.filter import ComFilter, filter_pushes
from phys2real.estimation.push_model import PushModel
from phys2real.estimation.pushes import Pushes, PushSegments, cut_into_pushes, proximity_in_chunks
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import to_object_frame
from phys2real.objects.model import PushObject

MAX_PUSHES = 1000
"""At most this many pushes are used, drawn at random. By then, only systematic error is left."""
_UNSTATED_LATENCY = 0.06
"""A pose latency up to this much beyond a log's `pose_age` gets no warning [s]."""


@dataclass(frozen=True)
class ComInference:
    """The filter's result on some logs."""

    belief: Belief
    filter: ComFilter
    """The filter after the last push."""
    contacts: Array
    """(pushes, 2): where each informative push met the outline, in the object's frame."""
    normals: Array
    """(pushes, 2): the inward normals there."""
    warnings: list[str]

    @property
    def pushes(self) -> int:
        return len(self.contacts)


def pushes_in(log: Log, obj: PushObject, pusher_radius: float) -> Pushes:
    """Cut all of a log's episodes into pushes, with and without contact.

    Args:
        log: The log.
        obj: The object that was pushed.
        pusher_radius: The pusher's radius [m].
    """
    return Pushes.of(PushSegments.joined(map(cut_into_pushes, log.episodes)), obj, pusher_radius)


def _stated_latency(log: Log) -> float:
    """The median age [s] that the log gives its poses, or 0 if it gives none."""
    ages = [episode.pose_age for episode in log.episodes if episode.pose_age is not None]
    return float(np.nanmedian(np.concatenate(ages)).clip(min=0.0)) if ages else 0.0


def _problem(log: Log, pushes: Pushes, obj: PushObject, pusher_radius: float, out_of_round: float) -> str | None:
    """A warning if the log has no informative push, or if its pushes do not fit the outline and the pusher's radius."""
    if len(pushes) == 0:
        return f"Nothing was learned from {log.path}: the object is never seen twice in one episode."
    displacement = np.linalg.norm(pushes.motion * (1, 1, obj.gyration_radius), axis=1)
    moves = displacement > 0.008
    is_entered = pushes.depth > 0.012 + out_of_round
    moves_untouched = moves & ~pushes.is_informative
    stays_when_entered = is_entered & (displacement < 0.2 * pushes.depth)
    starts_inside = pushes.start_depth > 0.015 + out_of_round  # deeper than any latency explains
    misfits = np.sum(moves_untouched | stays_when_entered | starts_inside)
    total = np.sum(moves | is_entered | starts_inside)
    if misfits > 0.25 * max(4, total):
        return (
            f"In {log.path}, {misfits} of {total} pushes do not fit the outline. Check --pusher-radius "
            f"({pusher_radius:g} m here), and that it is this object, in this frame (import --keep-frame)."
        )

    informative = pushes.rows(pushes.is_informative)
    if len(informative) == 0:
        return f"Nothing was learned from {log.path}: the pusher never moves the object between two detections."
    rod_at_end = to_object_frame(informative.path[:, -1], informative.motion)
    distance = np.median(proximity_in_chunks(obj.outline, rod_at_end).distance)
    latency = _UNSTATED_LATENCY + _stated_latency(log)
    if abs(distance - pusher_radius) > 0.002 + out_of_round + latency * np.median(informative.end_speed):
        return (
            f"In {log.path}, pushes end with the pusher's centre {1000 * distance:z.1f} mm from the outline, but its "
            f"radius is given as {1000 * pusher_radius:g} mm. Check --pusher-radius, and the tracker's calibration and "
            "latency."
        )
    return None


def _distinct_and_shuffled(pushes: Pushes) -> Pushes:
    """Remove duplicate pushes, and shuffle the rest into an order that does not depend on the order given.

    After a long run of similar pushes, the filter would be too confident to learn from different ones.
    """
    keys = np.column_stack([pushes.motion, pushes.contact, pushes.start[:, 2]]).round(6)
    _, distinct = np.unique(keys, axis=0, return_index=True)
    return pushes.rows(np.random.default_rng(0).permutation(distinct))


def infer_com(
    obj: PushObject,
    logs: Sequence[Log],
    prior: Belief,
    pusher_radius: float,
    show: Callable[[int, int], None],
    out_of_round: float = 0.0,
) -> ComInference:
    """Run the filter over every informative push of some logs.

    Args:
        obj: The object that was pushed.
        logs: The logs.
        prior: A belief that was not learned from these logs.
        pusher_radius: The pusher's radius [m].
        show: Called with the number of pushes that are done, and their total.
        out_of_round: How far from that radius the pusher may touch the object without a warning [m].
    """
    warnings = [warning for log in logs for warning in log.warnings]
    parts = []
    for log in logs:
        pushes = pushes_in(log, obj, pusher_radius)
        if problem := _problem(log, pushes, obj, pusher_radius, out_of_round):
            warnings.append(problem)
        if leaps := sum(np.count_nonzero(rod_leaps(episode)) for episode in log.episodes):
            warnings.append(
                f"In {log.path}, the pusher's position jumps {leaps:,} time(s). No push spans a jump. If new attempts "
                "begin there, add an `episode` column."
            )
        parts.append(pushes.rows(pushes.is_informative))
    informative = Pushes.joined(parts)
    distinct = _distinct_and_shuffled(informative)
    if len(distinct) < len(informative):
        warnings.append(f"{len(informative) - len(distinct)} push(es) were given twice, and count once.")
    if len(distinct) > MAX_PUSHES:
        warnings.append(f"Of {len(distinct):,} pushes, {MAX_PUSHES:,} are used, chosen at random. More add nothing.")
        distinct = distinct.rows(slice(MAX_PUSHES))

    found = filter_pushes(PushModel(obj, pusher_radius), prior, distinct, lambda done: show(done, len(distinct)))
    return ComInference(found.belief, found, distinct.contact, distinct.normal, warnings)
