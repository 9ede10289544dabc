"""Detecting the usual mistakes in a push log: wrong units, a rounded clock, and targets that are not positions.

Targets and goals must be absolute positions in metres, in the pusher's frame. Other labs log steps, velocities, pixels
or millimetres under the same names. An arm passes near each target that it is given, however far the target leads it.
So targets are judged by their miss: the distance from each one to the path that the pusher took next. A late or jerky
arm has a small miss, and a slow one at least heads for its targets.

A frame that is off by 1 cm or less, or only along the one direction of every push, may go unnoticed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phys2real.core.episode import Episode, RodPath, monotonic_clock, step_lengths
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import dot, length, to_base_frame, wrap

MAX_SPAN = 3.0
"""Positions that would span more than this are not in metres [m]."""
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_TIMES = (1e9, 4e9)
"""From 2001 to 2096 [s]."""
_LONGEST_PERIOD = 5.0


def in_seconds(t: Array) -> Array:
    """Convert Unix times (n,) to seconds from the first whole one. Their size shows the unit. Others are kept."""
    earliest, latest = _UNIX_TIMES
    for ticks in _TICKS_PER_SECOND.values():
        if earliest < t.min() / ticks and t.max() / ticks < latest:
            return (t / ticks - np.floor(t.min() / ticks)).round(6)
    return t


def require_metres(path: Path, position: Array, rod: Array) -> None:
    """Refuse a log whose positions span too much to be in metres.

    Args:
        path: The log, to name in the message.
        position: (n, 2): the object's position, or NaN.
        rod: (n, 2): the pusher's position, or NaN.
    """
    positions = np.vstack([position, rod])
    positions = positions[np.isfinite(positions).all(axis=1)]
    lower, upper = np.percentile(positions, (1, 99), axis=0, method="nearest")
    rod_to_object = np.linalg.norm(position - rod, axis=1)
    typical_distance = np.nanmedian(rod_to_object) if np.isfinite(rod_to_object).any() else 0
    span = max(*(upper - lower), typical_distance)
    if span > MAX_SPAN:
        raise InputError(
            f"{path} seems to be in millimetres or centimetres: its positions would span {span:.0f} m. Convert them "
            "to metres, or name the unit in each heading, as in object_x [mm]."
        )


def _without_flips(yaw: Array) -> Array:
    """The yaw without the rare, sudden turns of a tracker that mistakes the object's side."""
    turns = wrap(np.diff(yaw, prepend=yaw[:1]))
    is_flip = np.abs(turns) > 0.7
    are_flips_rare = is_flip.sum() < 0.4 * np.count_nonzero(turns)
    return np.cumsum(np.where(is_flip, 0.0, turns)) if are_flips_rare else yaw


def require_radians(path: Path, episodes: list[Episode], size: float) -> None:
    """Refuse a log whose yaw changes much faster than the pusher could turn the object, since it must be in degrees.

    Args:
        path: The log, to name in the message.
        episodes: Its episodes.
        size: The object's radius of gyration [m].
    """
    widest = max(np.abs(episode.pose[episode.seen, 2]).max(initial=0) for episode in episodes)
    exceeds_a_turn = widest > 2 * np.pi + 0.1
    allowed_share = 0.05 if exceeds_a_turn else 0.3
    for lag in (1, 10, 100):  # in a dense log, neighbouring rows differ too little to tell
        too_fast = []
        for episode in episodes:
            travel = np.r_[0, step_lengths(episode.rod).cumsum()][episode.seen]
            yaw = episode.pose[episode.seen, 2]
            if not exceeds_a_turn:
                yaw = _without_flips(yaw)
            turns = np.abs(yaw[lag:] - yaw[:-lag])
            turns = np.minimum(turns, np.abs(turns - 2 * np.pi))
            too_fast += (turns > 3 * (travel[lag:] - travel[:-lag] + 0.005) / size).tolist()
        if sum(too_fast) > allowed_share * len(too_fast):
            raise InputError(
                f"{path} seems to give object_yaw in degrees: it turns faster than the pusher could turn it. Convert "
                "it to radians, or call the column object_yaw [deg]."
            )


def clock_warnings(path: Path, episodes: list[Episode]) -> Iterator[str]:
    """Yield a warning if the log's time seems to be in another unit, or to have been rounded by a spreadsheet."""
    periods = np.concatenate([np.diff(episode.t) for episode in episodes])
    travel = np.concatenate([step_lengths(episode.rod) for episode in episodes])
    if len(periods) <= 20:
        return
    if travel[periods == 0].sum() > 0.6 * travel.sum():
        yield (
            f"In {path}, t stands still while the pusher moves, so speeds and latencies will be wrong. It was rounded, "
            "as a spreadsheet does to a Unix time. Give the original file, or save t with all its digits."
        )
    period = np.median(periods)
    if period > _LONGEST_PERIOD:
        unit = next((unit for unit, ticks in _TICKS_PER_SECOND.items() if period / ticks < 0.9), "ns")
        name = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}[unit]
        yield f"The rows of {path} are {period:.3g} s apart. If t is in {name}, call it t [{unit}]."


FOLLOWED = 0.005
"""Targets whose median miss is smaller than this were followed [m]."""
IGNORED = 0.06
"""Targets whose median miss is larger than this are wrong, even if no other reading of them fits [m]."""
STRAY = 0.2
"""A single target with a larger miss than this is wrong, as the zeros before the first command are [m]."""
_BETTER = 3.0
_LARGEST_MISS_OF_A_FIT = 0.02
"""Another reading of the targets fits if it divides their median miss by `_BETTER`, and leaves at most this [m]."""
_SECONDS_BEFORE = 0.5
_SECONDS_AFTER = 1.5
"""A target is compared with the path from this long before its row, until this long after it is replaced [s]."""
_PATH_POINTS = 41
_LEADS = (0.0, 0.1, 0.2, 0.4, 0.8)
"""To fit another frame, the pusher is taken to reach each target after one of these times [s]."""
_LEAST_MOVE = 0.002
"""A pusher that moves less than this is at rest or blocked, and says nothing about its target [m]."""
_LEAST_TARGETS = 12
"""With fewer different targets than this, some frame would fit any of them."""
_SAME_DIRECTION = 0.97
_ROUGH_DIRECTION = 0.75
"""The pusher moves along some vectors, or roughly so, if the mean cosine between them exceeds this."""
_LEAST_EXPLAINED = 0.7
"""Targets in another frame explain at least this share of the variance of the pusher's position."""
_MOST_ROWS = 1000
_UNITS = {"mm": ("millimetres", 0.001), "cm": ("centimetres", 0.01), "in": ("inches", 0.0254)}
_CONVERT = "Convert them to positions in metres, in the frame of pusher_x and pusher_y."


class _Commands(NamedTuple):
    """Some rows of a log, each with what the pusher did next. Points are in the log's frame [m]."""

    target: Array
    """(n, 2)"""
    pose: Array
    """(n, 3): the object's pose, or NaN."""
    later: Array
    """(n, len(_LEADS), 2): the pusher, so long after the row."""
    path: Array
    """(n, _PATH_POINTS, 2): the path on which the target should lie."""

    def misses(self, points: Array) -> Array:
        """The distance (n,) from each of the points (n, 2) to its row's path [m]."""
        legs = np.diff(self.path, axis=1)
        offsets = points[:, None] - self.path[:, :-1]
        shares = (dot(offsets, legs) / (dot(legs, legs) + 1e-18)).clip(0, 1)
        return length(offsets - shares[..., None] * legs).min(axis=1)

    def median_miss(self, points: Array) -> float:
        """The median of those `misses` that are known, or infinity if none is."""
        misses = self.misses(points)
        return float(np.nanmedian(misses)) if np.isfinite(misses).any() else math.inf


def _commanded_rows(episode: Episode) -> np.ndarray:
    """The indices of the rows that have a target, up to any stop."""
    if episode.target is None:
        return np.zeros(0, int)
    is_running = episode.t <= (episode.stop.time if episode.stop else math.inf)
    return np.flatnonzero(np.isfinite(episode.target).all(axis=1) & is_running)


def _commands(episode: Episode, rows: np.ndarray) -> _Commands:
    assert episode.target is not None
    clock = monotonic_clock(episode)
    rod = RodPath(clock, episode.rod)
    changes = 1 + np.flatnonzero(np.diff(episode.target, axis=0).any(axis=1))
    replaced_at = np.append(clock[changes], clock[-1])[np.searchsorted(changes, rows, side="right")]
    times = np.linspace(clock[rows] - _SECONDS_BEFORE, replaced_at + _SECONDS_AFTER, _PATH_POINTS, axis=1)
    return _Commands(episode.target[rows], episode.pose[rows], rod.at(clock[rows, None] + _LEADS), rod.at(times))


def _sampled_commands(episodes: Sequence[Episode]) -> _Commands | None:
    """An even sample of the rows after which the pusher moved, or None if there are none."""
    rows = [_commanded_rows(episode) for episode in episodes]
    stride = 1 + sum(map(len, rows)) // _MOST_ROWS
    first_rows = np.cumsum([0, *map(len, rows)])
    samples = (own[-first % stride :: stride] for own, first in zip(rows, first_rows, strict=False))
    parts = [_commands(episode, sample) for episode, sample in zip(episodes, samples, strict=True) if len(sample)]
    if not parts:
        return None
    commands = _Commands(*map(np.concatenate, zip(*parts, strict=True)))
    moves = length(commands.later[:, -1] - commands.later[:, 0]) > _LEAST_MOVE
    return _Commands(*(values[moves] for values in commands)) if moves.any() else None


def _agreement(commands: _Commands, vectors: Array) -> float:
    """The mean cosine between the vectors (n, 2) and the pusher's next move, at the lead that suits them best."""
    moves = commands.later[:, 1:] - commands.later[:, :1]
    sizes = (length(moves) * length(vectors)[:, None]).sum(axis=0)
    return float((dot(moves, vectors[:, None]).sum(axis=0) / sizes).max())


def _other_frame(commands: _Commands) -> tuple[Array, str] | None:
    """The targets (n, 2) under the affine map that brings them nearest to the pusher's path, and what that map shows.

    None if the targets are too few to tell, or do not vary with the pusher's position.
    """
    if len(np.unique(commands.target.round(6), axis=0)) < _LEAST_TARGETS:
        return None
    centre = commands.target.mean(axis=0)
    terms = np.column_stack([commands.target - centre, np.ones(len(commands.target))])
    maps = [np.linalg.lstsq(terms, reached, rcond=1e-4)[0] for reached in commands.later.swapaxes(0, 1)]
    best = min(maps, key=lambda each: commands.median_miss(terms @ each))
    if (terms @ best).var(axis=0).sum() < _LEAST_EXPLAINED * commands.later[:, 0].var(axis=0).sum():
        return None
    scale = np.linalg.norm(best[:2], ord=2)
    if not 0.8 < scale < 1.25:
        return terms @ best, f"in pixels or another unit, of about {1000 * scale:.3g} mm"
    distance = np.median(length(terms @ best - commands.target))
    return terms @ best, f"in another frame, which puts them {100 * distance:.1f} cm from the pusher's"


def _other_readings(commands: _Commands) -> Iterator[tuple[Array, str]]:
    """The usual mistakes, simplest first: what the targets (n, 2) would then mean, and the cause with its remedy."""
    target = commands.target
    for unit, (name, metres) in _UNITS.items():
        yield metres * target, f"in {name}. Convert them to metres, or name the unit, as in target_x [{unit}]."
    yield target[:, ::-1], "swapped. Exchange the two headings."
    yield to_base_frame(target, commands.pose), f"in the object's frame. {_CONVERT}"
    if (other_frame := _other_frame(commands)) is not None:
        points, cause = other_frame
        yield points, f"{cause}. {_CONVERT}"


def target_fault(path: Path, episodes: Sequence[Episode]) -> str | None:
    """Why the targets of the log at `path` are not where its pusher was sent, and the remedy. None if they are."""
    commands = _sampled_commands(episodes)
    if commands is None or (miss := commands.median_miss(commands.target)) < FOLLOWED:
        return None
    subject = f"In {path}, target_x and target_y"
    heading = _agreement(commands, commands.target - commands.later[:, 0])
    if miss < IGNORED and heading > _SAME_DIRECTION:  # an arm that is too slow to reach its targets
        return None
    steps = f"{subject} seem to be steps or velocities, and not positions. {_CONVERT}"
    as_steps = _agreement(commands, commands.target)
    if as_steps > max(_ROUGH_DIRECTION, heading + 0.1):
        return steps
    for points, cause in _other_readings(commands):
        if commands.median_miss(points) < min(miss / _BETTER, _LARGEST_MISS_OF_A_FIT):
            return f"{subject} seem to be {cause}"
    if miss < _LARGEST_MISS_OF_A_FIT or (miss < IGNORED and heading > _ROUGH_DIRECTION):
        return None
    if as_steps > _ROUGH_DIRECTION:
        return steps
    return f"{subject} are not where the pusher goes: it typically misses them by {miss:.2g} m. {_CONVERT}"


def without_stray_targets(path: Path, episodes: Sequence[Episode]) -> tuple[list[Episode], list[str]]:
    """The episodes with NaN for each target that the pusher never came near, and a warning if there is one."""
    cleaned = []
    strays = []
    for episode in episodes:
        if episode.target is not None:
            rows = _commanded_rows(episode)
            rows = rows[length(episode.target - episode.rod)[rows] > STRAY]
            commands = _commands(episode, rows)
            rows = rows[commands.misses(commands.target) > STRAY]
            strays += [(episode.t[row], *episode.target[row]) for row in rows]
            target = episode.target.copy()
            target[rows] = np.nan
            episode = replace(episode, target=target)
        cleaned.append(episode)
    if not strays:
        return cleaned, []
    t, x, y = strays[0]
    return cleaned, [
        f"{len(strays):,} target(s) of {path} are not used, since the pusher never comes within {100 * STRAY:.0f} cm "
        f"of them. The first is ({x:g}, {y:g}), at t = {t:g} s."
    ]


def without_stray_goals(path: Path, episodes: Sequence[Episode]) -> tuple[list[Episode], list[str]]:
    """The episodes without their goals, and a warning, if a goal is metres away, as one in millimetres would be."""
    distance = max((math.dist(each.goal[:2], each.rod[-1]) for each in episodes if each.goal), default=0.0)
    if distance <= MAX_SPAN:
        return list(episodes), []
    return [replace(episode, goal=None) for episode in episodes], [
        f"The goals of {path} are not used, since one would be {distance:.0f} m from the pusher. Convert goal_x and "
        "goal_y to metres, or name the unit, as in goal_x [mm]."
    ]
