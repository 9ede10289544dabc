"""Cutting an episode into pushes. `identify`, `diagnose` and `fit` all do it here."""

import itertools
import math

import numpy as np

from phys2real.core.episode import Episode, step_lengths
from phys2real.core.timing import RodPath, steady_clock
from phys2real.estimation.pushes import LEAD_IN, STRIDE, Segments, mean_sightings
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import dot, motion_between

MAX_STRIDE = 0.3
"""If the rod travels farther than this between two sightings, there is no telling what happened [m]."""
WAYPOINTS = 17
_LEAST_STEP = 0.002
"""The rod's travel is counted in steps of at least this, or the jitter of a resting rod would add up [m]."""
_LEAST_LEAP = 0.003
_LEAP_FACTOR = 4
"""The rod leaps if it moves by this much [m] between two rows, and this many times as far as usual, and as just
before and after."""
_SLACK_PER_BEND = 0.1
"""Between two rows, the rod may stray from its path by this share of the change from one move to the next."""
_TIE_BREAKER = 1e-9
"""Added at each row, it makes the time and the travel rise strictly, so that either can be looked up by the other."""


def _travel(rod: Array) -> Array:
    """How far the rod has gone by each row (n,) [m]."""
    anchor, *later = rod.tolist()
    travel = [0.0]
    for point in later:
        step = math.dist(point, anchor)
        if step >= _LEAST_STEP:
            anchor = point
            travel.append(travel[-1] + step)
        else:
            travel.append(travel[-1] + _TIE_BREAKER)
    return np.array(travel)


def rod_leaps(episode: Episode) -> np.ndarray:
    """Whether (n - 1,) the rod's way to the next row is unknown: rows are missing, or it was lifted to a new start."""
    steps = step_lengths(episode.rod)
    moves = steps[steps > _LEAST_STEP / 20]
    usual = np.percentile(moves, 90) if len(moves) else 0.0
    padded = np.pad(steps, 1)
    neighbours = np.maximum(padded[:-2], padded[2:])
    return steps > np.maximum(_LEAST_LEAP, _LEAP_FACTOR * neighbours.clip(min=usual))


def _boundaries(seen: list[int], travel: Array, faults: np.ndarray) -> np.ndarray:
    """The rows (pushes, 3) at which the push before began, and at which each push begins and ends."""
    faults_so_far = np.concatenate([[0], np.cumsum(faults)])
    found = []
    earlier = start = seen[0] if seen else 0
    for previous, row in itertools.pairwise(seen):
        distance = travel[row] - travel[start]
        if faults_so_far[row] > faults_so_far[previous]:
            earlier = start = row
        elif distance >= STRIDE or row == seen[-1]:
            if distance <= MAX_STRIDE:
                found.append((earlier, start, row))
            earlier = start
            start = row
    return np.array(found, int).reshape(-1, 3)


def cut_into_pushes(episode: Episode, faults: np.ndarray | None = None, latency: Array | float = 0.0) -> Segments:
    """Cut an episode at sightings of the object, about every `STRIDE` of the rod's travel, with or without contact.

    `faults` (n - 1,) says whether the tracker lost or misplaced the object between each row and the next. No push
    reaches across a fault, or a leap of the rod. `latency`, one or (n,), is how much earlier than its row each pose was
    true [s]. It shifts the stretch of the rod's path that goes with each push, and never the rows of the cuts.
    """
    count = len(episode.t)
    faults = np.zeros(count - 1, bool) if faults is None else faults
    latency = np.broadcast_to(latency, count)
    parts = []
    for start, end in itertools.pairwise([0, *(np.flatnonzero(rod_leaps(episode)) + 1), count]):
        stretch = Episode(episode.t[start:end], episode.pose[start:end], episode.rod[start:end])
        segments = _cut_stretch(stretch, faults[start : end - 1], latency[start:end])
        parts.append(segments._replace(rows=segments.rows + start))
    return Segments.joined(parts)


def _fresh_rows(episode: Episode) -> np.ndarray:
    """The rows in which the object was seen anew. A pose that repeats exactly is a dropped frame."""
    seen = episode.seen
    return seen[np.diff(episode.pose[seen], axis=0, prepend=np.inf).any(axis=1)]


def _cut_stretch(episode: Episode, faults: np.ndarray, latency: Array) -> Segments:
    count = len(episode.t)
    clock = steady_clock(episode) + _TIE_BREAKER * np.arange(count)
    travel = _travel(episode.rod)
    rod = RodPath.through(clock, episode.rod)
    rows = _boundaries(episode.seen.tolist(), travel, faults)
    _, starts, ends = rows.T

    # Waypoints are even along the path, so that none is spent on a pause.
    end_times = (clock - latency)[np.column_stack([starts, ends])]
    travel_at_start, travel_at_end = np.interp(end_times, clock, travel).T
    times = np.interp(np.linspace(travel_at_start, travel_at_end, WAYPOINTS, axis=1), travel, clock)
    times[:, [0, -1]] = end_times
    path = rod.at(times)

    # Each sighting is placed by its time on a leg of the path, and along that by the rod, which may have paused there.
    sighted = _fresh_rows(episode)
    push = np.searchsorted(ends, sighted)
    is_used = sighted > np.append(starts, count)[push]
    sighted = sighted[is_used]
    push = push[is_used]
    moments = (clock - latency)[sighted]
    leg = (times[push, 1:-1] < moments[:, None]).sum(axis=1)
    way = path[push, leg + 1] - path[push, leg]
    left = dot(path[push, leg + 1] - rod.at(moments), way) / (dot(way, way) + 1e-12)
    motions = motion_between(episode.pose[starts[push]], episode.pose[sighted])
    seen, counts, shares = mean_sightings(push, leg + 1 - left.clip(0, 1), motions, times.shape)

    moves = np.diff(episode.rod, axis=0, prepend=episode.rod[:1])
    bends = np.linalg.norm(np.diff(moves, axis=0), axis=1)
    sharpest_bends = np.array([bends[start:end].max() for start, end in zip(starts, ends, strict=True)])
    return Segments(
        rows=rows,
        poses=episode.pose[rows],
        path=path,
        ages=times[:, -1:] - times,
        lead_in=rod.at(times[:, :1] - LEAD_IN),
        slack=_SLACK_PER_BEND * sharpest_bends,
        seen=seen,
        counts=counts,
        shares=shares,
    )
