"""The centre of mass (CoM) from push logs, with no policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from phys2real.episodes.cutting import cut_into_pushes, rod_leaps
from phys2real.episodes.log_reading import Log
from phys2real.episodes.pushes import Pushes, Segments, proximity_in_chunks
from phys2real.estimation.belief import Belief
from phys2real.estimation.filter import Filter
from phys2real.estimation.likelihood import Likelihood
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import to_object_frame
from phys2real.objects.model import PushObject

SAMPLES = 4096
"""More particles than while pushing, as nothing waits for the answer."""
MAX_PUSHES = 5000
"""Of more pushes than this, a random choice is used. By then, only error that does not average out is left."""


@dataclass(frozen=True)
class Inference:
    """What the filter made of some logs."""

    belief: Belief
    filter: Filter
    """The filter after the last push. It has one table."""
    contacts: Array
    """(pushes, 2): where each informative push met the outline, in the object's frame."""
    normals: Array
    """(pushes, 2): the inward normals there."""
    warnings: list[str]

    @property
    def pushes(self) -> int:
        return len(self.contacts)


def pushes_in(log: Log, obj: PushObject, rod_radius: float) -> Pushes:
    """The pushes of all of a log's episodes, with and without contact."""
    return Pushes.of(Segments.joined(map(cut_into_pushes, log.episodes)), obj, rod_radius)


def _problem(log: Log, pushes: Pushes, obj: PushObject, rod_radius: float, out_of_round: float) -> str | None:
    """What makes a log useless or misleading, if anything does."""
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
            f"({rod_radius:g} m here), and that it is this object, in this frame (import --keep-frame)."
        )

    informative = pushes.rows(pushes.is_informative)
    if len(informative) == 0:
        return f"Nothing was learned from {log.path}: the pusher never moves the object between two sightings."
    rod_at_end = to_object_frame(informative.path[:, -1], informative.motion)
    distance = np.median(proximity_in_chunks(obj.outline, rod_at_end).distance)
    if abs(distance - rod_radius) > 0.002 + out_of_round + 0.06 * np.median(informative.end_speed):
        return (
            f"In {log.path}, pushes end with the pusher's centre {1000 * distance:z.1f} mm from the outline, but its "
            f"radius is given as {1000 * rod_radius:g} mm. Check --pusher-radius, and the tracker's calibration and "
            "latency."
        )
    return None


def _distinct_and_shuffled(pushes: list[Pushes]) -> list[Pushes]:
    """Single pushes, each once, in a shuffled order that does not depend on the order given.

    A long run of like pushes would leave a ridge, on which the particles drift.
    """
    distinct = {}
    for push in pushes:
        motion_and_contact = (*push.motion.round(6).ravel(), *push.contact.round(6).ravel())
        distinct[motion_and_contact, push.yaw.round(6).item()] = push
    keys = sorted(distinct)
    return [distinct[keys[index]] for index in np.random.default_rng(0).permutation(len(keys))]


def infer_com(
    obj: PushObject,
    logs: Sequence[Log],
    prior: Belief,
    rod_radius: float,
    show: Callable[[int, int], None],
    out_of_round: float = 0.0,
) -> Inference:
    """Run the filter over every informative push of the logs. `show` is told how many are done, and of how many.

    A pusher that is not round may touch up to `out_of_round` [m] from its radius, without a warning.
    """
    warnings = [warning for log in logs for warning in log.warnings]
    informative = []
    for log in logs:
        pushes = pushes_in(log, obj, rod_radius)
        if problem := _problem(log, pushes, obj, rod_radius, out_of_round):
            warnings.append(problem)
        if leaps := sum(np.count_nonzero(rod_leaps(episode)) for episode in log.episodes):
            warnings.append(
                f"In {log.path}, the pusher leaps {leaps:,} time(s), and no push is taken across that. If new attempts "
                "begin there, add an `episode` column."
            )
        informative += [pushes.rows(slice(row, row + 1)) for row in np.flatnonzero(pushes.is_informative)]
    distinct = _distinct_and_shuffled(informative)
    if len(distinct) < len(informative):
        warnings.append(f"{len(informative) - len(distinct)} push(es) were given twice, and count once.")
    if len(distinct) > MAX_PUSHES:
        warnings.append(f"Of {len(distinct):,} pushes, {MAX_PUSHES:,} are used, chosen at random. More add nothing.")
        distinct = distinct[:MAX_PUSHES]

    estimator = Filter(Likelihood(obj, rod_radius), np.array([prior.mean]), np.array([prior.sigma]), SAMPLES)
    for done, push in enumerate(distinct, start=1):
        estimator.update(np.array([0]), push)
        show(done, len(distinct))
    return Inference(
        belief=Belief(estimator.mean[0], estimator.sigma[0]),
        filter=estimator,
        contacts=np.array([push.contact for push in distinct]).reshape(-1, 2),
        normals=np.array([push.normal for push in distinct]).reshape(-1, 2),
        warnings=warnings,
    )
