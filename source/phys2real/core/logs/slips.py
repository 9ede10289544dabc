"""The usual mistakes in a push log's units and clock."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from phys2real.core.episode import Episode, step_lengths
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap

MAX_SPAN = 3.0
"""Positions that spread wider than this are not in metres."""
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_TIMES = (1e9, 4e9)
"""From 2001 to 2096 [s]."""
_LONGEST_PERIOD = 5.0


def in_seconds(t: Array) -> Array:
    """A Unix time (n,) shows its unit by its size, and becomes seconds from its first whole one. Any other is kept."""
    earliest, latest = _UNIX_TIMES
    for ticks in _TICKS_PER_SECOND.values():
        if earliest < t.min() / ticks and t.max() / ticks < latest:
            return (t / ticks - np.floor(t.min() / ticks)).round(6)
    return t


def require_metres(path: Path, position: Array, rod: Array) -> None:
    """Refuse positions of the object and the rod, each (n, 2) with NaN where unknown, that spread too far."""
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
    """Refuse a yaw that changes by much more than the rod's travel over the object's size, as no push does that."""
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
    """Of a clock that is in another unit, or that a spreadsheet has rounded."""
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
