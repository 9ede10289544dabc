"""The centre of mass (CoM) from push logs, with no policy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.episodes.log_reading import Log
from phys2real.episodes.pushes import STRIDE, Pushes
from phys2real.estimation.belief import Belief
from phys2real.estimation.filter import Filter
from phys2real.estimation.likelihood import Likelihood
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import rotate
from phys2real.objects.model import PushObject

SAMPLES = 4096
MAX_STRIDE = 0.3
"""The object has been out of sight for too long to say what happened [m]."""
WAYPOINTS = 17
_VELOCITY_SECONDS = 0.2
_ROUNDED_CORNER = 0.1
"""The share of a step for which the rod holds its old course. That is a guess, so it is also the path's slack."""


def _episode_pushes(episode: Episode) -> Iterator[tuple[Array, Array, Array, Array, float]]:
    """Each push, as `Pushes.between` takes them."""
    # The way is measured in steps of at least 2 mm, or the jitter of a resting rod would add up.
    way, anchor = np.zeros(len(episode.t)), episode.rod[0]
    for row, point in enumerate(episode.rod[1:], start=1):
        step = float(np.hypot(*(point - anchor)))
        way[row], anchor = (way[row - 1] + step, point) if step >= 0.002 else (way[row - 1] + 1e-9, anchor)
    t = np.maximum.accumulate(np.minimum.accumulate(episode.t[::-1])[::-1])
    moves = np.diff(episode.rod, axis=0, prepend=episode.rod[:1])
    bends = np.linalg.norm(np.diff(moves, axis=0), axis=1)
    # Between two rows, a rod first holds its old course for a little.
    places = np.column_stack([way[:-1], way[:-1] + _ROUNDED_CORNER * np.diff(way)]).ravel()
    corners = np.hstack([episode.rod[:-1], episode.rod[:-1] + _ROUNDED_CORNER * moves[:-1]]).reshape(-1, 2)
    places, corners = np.append(places, way[-1]), np.vstack([corners, episode.rod[-1:]])

    cuts = list(episode.seen[:1])
    for row in episode.seen[1:]:
        if way[row] - way[cuts[-1]] >= STRIDE or row == episode.seen[-1]:
            cuts.append(row)
    for earlier, start, end in zip(cuts[:1] + cuts, cuts, cuts[1:], strict=False):
        if way[end] - way[start] <= MAX_STRIDE:
            marks, rows = np.linspace(way[start], way[end], WAYPOINTS), slice(start, end + 1)
            doubled = slice(2 * start, 2 * end + 1)
            path = np.column_stack([np.interp(marks, places[doubled], axis) for axis in corners[doubled].T])
            before = np.column_stack(
                [np.interp(t[[start, end]] - _VELOCITY_SECONDS, t, axis) for axis in episode.rod.T]
            )
            velocities, ages = (
                (path[[0, -1]] - before) / _VELOCITY_SECONDS,
                t[end] - np.interp(marks, way[rows], t[rows]),
            )
            slack = _ROUNDED_CORNER * float(bends[start:end].max())
            yield episode.pose[[earlier, start, end]], path, velocities, ages, slack


def pushes_in(log: Log, obj: PushObject, rod_radius: float) -> Pushes | None:
    """With and without contact. None if the object is never seen twice."""
    found = [push for episode in log.episodes for push in _episode_pushes(episode)]
    return Pushes.between(obj, rod_radius, *map(np.array, zip(*found, strict=True))) if found else None


@dataclass(frozen=True)
class Identified:
    belief: Belief
    filter: Filter
    contacts: Array
    """(pushes, point | normal, 2), in the object's frame."""
    warnings: list[str]


def _problem(log: Log, pushes: Pushes | None, obj: PushObject, rod_radius: float) -> str | None:
    """What makes a log useless or misleading."""
    if pushes is None:
        return f"Nothing was learned from {log.path}: the object is never seen twice in one episode."
    moved = np.linalg.norm(pushes.motion * (1, 1, obj.gyration_radius), axis=1)
    moves, is_entered = moved > 0.008, pushes.depth > 0.012
    # Too little of the outline in the way, or too much; or the rod inside it by more than latency explains.
    unexplained = (
        (moves & ~pushes.is_telling) | (is_entered & (moved < 0.2 * pushes.depth)) | (pushes.start_depth > 0.015)
    )
    if (count := unexplained.sum()) > 0.25 * max(4, total := np.sum(moves | is_entered | unexplained)):
        return (
            f"In {log.path}, {count} of {total} pushes do not fit the outline. Check --pusher-radius ({rod_radius:g} m "
            "here), and that it is this object, in this frame (import --keep-frame)."
        )
    if not pushes.is_telling.any():
        return f"Nothing was learned from {log.path}: the pusher never moves the object between two sightings."
    ends = rotate(pushes.path[:, -1] - pushes.motion[:, :2], -pushes.motion[:, 2])
    gap = np.median(signed_distance(obj.outline, ends).distance[pushes.is_telling])
    if abs(gap - rod_radius) > 0.002 + 0.06 * np.median(
        np.linalg.norm(pushes.velocities[pushes.is_telling, -1], axis=1)
    ):
        return (
            f"In {log.path}, pushes end with the pusher's centre {1000 * gap:z.1f} mm from the outline, but its radius "
            f"is given as {1000 * rod_radius:g} mm. Check --pusher-radius, and the tracker's calibration and latency."
        )
    return None


def identify(
    obj: PushObject, logs: Sequence[Log], prior: Belief, rod_radius: float, show: Callable[[int, int], None]
) -> Identified:
    estimator = Filter(Likelihood(obj, rod_radius), np.array([prior.mean]), np.array([prior.sigma]), SAMPLES)
    warnings, found = [warning for log in logs for warning in log.warnings], []
    for log in logs:
        pushes = pushes_in(log, obj, rod_radius)
        warnings += filter(None, [_problem(log, pushes, obj, rod_radius)])
        if pushes is not None:
            found += [pushes.rows(slice(row, row + 1)) for row in np.flatnonzero(pushes.is_telling)]
    distinct = {
        (*push.yaw.round(6), *push.motion.round(6).ravel(), *push.contact.round(6).ravel()): push for push in found
    }
    if len(distinct) < len(found):
        warnings.append(f"{len(found) - len(distinct)} push(es) were given twice, and count once.")
    # A fixed shuffle, whatever the files' order: a long run of like pushes leaves a ridge on which the samples drift.
    keys = sorted(distinct, key=lambda key: key[1:])
    telling = [distinct[keys[index]] for index in np.random.default_rng(0).permutation(len(keys))]
    for done, push in enumerate(telling, start=1):
        estimator.update(np.zeros(1, int), push)
        show(done, len(telling))
    contacts = np.array([(push.contact[0], push.normal[0]) for push in telling]).reshape(-1, 2, 2)
    return Identified(Belief(estimator.mean[0], estimator.sigma[0]), estimator, contacts, warnings)
