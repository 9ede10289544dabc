"""Reading any lab's push log into episodes, and catching the usual mistakes of unit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.episodes.episode import Ending, Episode
from phys2real.episodes.table_reading import read_table
from phys2real.errors import InputError
from phys2real.geometry.arrays import Array

REQUIRED = ("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y")
OPTIONAL = ("target_x", "target_y", "latency", "goal_x", "goal_y", "goal_yaw")
MAX_SPAN = 3.0
"""Positions that spread wider than this are not in metres."""
MAX_JUMP = 0.15
"""If the rod moves farther between two rows, or the clock starts again, another episode has begun [m]."""


@dataclass(frozen=True)
class Log:
    path: Path
    episodes: list[Episode]
    warnings: list[str]
    is_cut: bool = False


def _in_order(rows: Array) -> Array:
    """Either the rows or their timestamps may be out of order. The true order is the one with the shorter rod path."""
    rows = rows[np.sort(np.unique(np.nan_to_num(rows, nan=-1e30), axis=0, return_index=True)[1])]
    if np.sum(np.diff(rows[:, 0]) < 0) > np.sum(np.diff(rows[:, 0]) > 0):
        rows = rows[::-1]
    by_time = rows[np.argsort(rows[:, 0], kind="stable")]
    return min(by_time, rows, key=lambda each: np.linalg.norm(np.diff(each[:, 4:6], axis=0), axis=1).sum().round(9))


def _episodes(rows: Array, extra: list[str], reasons: list[str]) -> Iterator[Episode]:
    t, steps = rows[:, 0], np.linalg.norm(np.diff(rows[:, 4:6], axis=0), axis=1)
    # A clock that starts again stays back. One wrong timestamp does not.
    before, after = (
        np.minimum(t[:-1], np.r_[t[0], t[:-2]][: len(steps)]),
        np.maximum(t[1:], np.r_[t[2:], t[-1]][: len(steps)]),
    )
    for part in np.split(rows, 1 + np.flatnonzero((after < before - 0.5) | (steps > MAX_JUMP))):
        stops = [Ending(time, reasons[int(reason)]) for time, reason in part[part[:, -1] > 0][:1, [0, -1]].tolist()]
        optional = dict(zip(extra, part.T[6:-1], strict=True))
        goals = _known(optional, "goal_x", "goal_y", "goal_yaw")
        latency = _known(optional, "latency")
        yield Episode(
            t=part[:, 0],
            pose=part[:, 1:4],
            rod=part[:, 4:6],
            target=_known(optional, "target_x", "target_y"),
            latency=None if latency is None else latency[:, 0],
            goal=None if goals is None else tuple(goals[np.isfinite(goals).all(axis=1)][-1].tolist()),
            stop=stops[0] if stops else None,
        )


def _known(columns: dict[str, Array], *names: str) -> Array | None:
    """These columns side by side, or None unless some row has a number in all of them."""
    if not all(name in columns for name in names):
        return None
    values = np.column_stack([columns[name] for name in names])
    return values if np.isfinite(values).all(axis=1).any() else None


def _require_metres(path: Path, rows: Array) -> None:
    positions = np.vstack([rows[np.isfinite(rows).all(axis=1), 1:3], rows[:, 4:6]])
    lower, upper = np.percentile(positions, (1, 99), axis=0, method="nearest")
    apart = np.linalg.norm(rows[:, 1:3] - rows[:, 4:6], axis=1)
    if (span := max(*(upper - lower), np.nanmedian(apart) if np.isfinite(apart).any() else 0)) > MAX_SPAN:
        raise InputError(
            f"{path} seems to be in millimetres or centimetres: its positions would span {span:.0f} m. Convert them "
            "to metres, or name the unit in each heading, as in object_x [mm]."
        )


def _without_flips(yaw: Array) -> Array:
    """A tracker that mistakes the object's side turns it all at once, and seldom."""
    turns = (np.diff(yaw, prepend=yaw[:1]) + np.pi) % (2 * np.pi) - np.pi
    is_flip = np.abs(turns) > 0.7
    return np.cumsum(np.where(is_flip, 0.0, turns)) if is_flip.sum() < 0.4 * np.count_nonzero(turns) else yaw


def _require_radians(path: Path, episodes: list[Episode], size: float) -> None:
    """A rod cannot turn an object by much more than its own way over the object's size."""
    widest = max(np.abs(episode.pose[episode.seen, 2]).max(initial=0) for episode in episodes)
    for lag in (1, 10, 100):  # in a dense log, neighbouring rows differ too little to tell
        too_fast = []
        for episode in episodes:
            way = np.r_[0, np.linalg.norm(np.diff(episode.rod, axis=0), axis=1).cumsum()][episode.seen]
            yaw = episode.pose[episode.seen, 2]
            yaw = yaw if widest > 2 * np.pi + 0.1 else _without_flips(yaw)
            turns = np.abs(yaw[lag:] - yaw[:-lag])
            turns = np.minimum(turns, np.abs(turns - 2 * np.pi))
            too_fast += (turns > 3 * (way[lag:] - way[:-lag] + 0.005) / size).tolist()
        if sum(too_fast) > (0.05 if widest > 2 * np.pi + 0.1 else 0.3) * len(too_fast):
            raise InputError(
                f"{path} seems to give object_yaw in degrees: it turns faster than the pusher could turn it. Convert "
                "it to radians, or call the column object_yaw [deg]."
            )


def read_log(path: Path, size: float, in_full: bool = False) -> Log:
    """`size` is the object's radius of gyration [m]. `in_full` also reads the optional columns."""
    table = read_table(path, REQUIRED, "episode", *((OPTIONAL, "stop") if in_full else ()))
    reasons = {"": 0}
    stops = [reasons.setdefault(note.lower(), len(reasons)) for note in table.notes]
    rows, extra = np.column_stack([*table.numbers.values(), stops]), list(table.numbers)[len(REQUIRED) :]
    numbers: dict[str, int] = {}
    labels = np.zeros(len(rows), int)
    for row, label in enumerate(table.labels):  # an empty cell means the one above, as in a merged column
        labels[row] = numbers.setdefault(label, len(numbers)) if label else labels[row - 1]
    has_rod = np.isfinite(rows[:, [0, 4, 5]]).all(axis=1)
    if not has_rod.any():
        raise InputError(f"{path} has no row with t, pusher_x and pusher_y. Give a log of at least one push.")
    rows, labels = rows[has_rod], labels[has_rod]
    order = np.argsort(labels, kind="stable")
    groups = np.split(rows[order], 1 + np.flatnonzero(np.diff(labels[order])))
    _require_metres(path, rows[:, :6])
    episodes = [episode for group in groups for episode in _episodes(_in_order(group), extra, list(reasons))]
    _require_radians(path, episodes, size)
    warnings = table.warnings
    if len(gaps := np.concatenate([np.diff(episode.t) for episode in episodes])) > 20 and np.median(gaps) > 5:
        warnings = [
            *warnings,
            f"The rows of {path} are {np.median(gaps):.3g} s apart. If t is in milliseconds, call it t [ms].",
        ]
    return Log(path, episodes, warnings, is_cut=bool(table.warnings))
