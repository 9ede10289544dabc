"""Reading any lab's push log into episodes, and catching the usual mistakes of unit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.episodes.episode import Ending, Episode
from phys2real.episodes.table_reading import read_table
from phys2real.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap

REQUIRED = ("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y")
OPTIONAL = ("target_x", "target_y", "latency", "goal_x", "goal_y", "goal_yaw")
MAX_LOGS = 2000
"""The most logs that one command takes."""
MAX_SPAN = 3.0
"""Positions that spread wider than this are not in metres."""
MAX_JUMP = 0.15
"""If the rod moves farther between two rows, or the clock starts again, another episode has begun [m]."""

# The columns of the rows that are handled here: REQUIRED, then those of OPTIONAL that the log has, then the stop.
_TIME = 0
_POSITION = slice(1, 3)
_POSE = slice(1, 4)
_ROD = slice(4, 6)
_REQUIRED = slice(0, len(REQUIRED))
_OPTIONAL = slice(len(REQUIRED), -1)
_STOP = -1
"""It holds an index into the log's reasons for stopping, and 0 in a row that has none."""


@dataclass(frozen=True)
class Log:
    """What one CSV file holds."""

    path: Path
    episodes: list[Episode]
    warnings: list[str]
    is_cut: bool = False
    """Whether its last line was cut short, as by a crash."""


def require_log_count(count: int) -> None:
    """Refuse no logs at all, or more than `MAX_LOGS`."""
    if not 1 <= count <= MAX_LOGS:
        raise InputError(f"Give 1 to {MAX_LOGS:,} push logs, not {count:,}.")


def _step_lengths(rod: Array) -> Array:
    return np.linalg.norm(np.diff(rod, axis=0), axis=1)


def _in_order(rows: Array) -> Array:
    """The rows without repeats, in their true order.

    Either the rows or their timestamps may be out of order. The true order is the one with the shorter rod path.
    """
    _, first_occurrences = np.unique(np.nan_to_num(rows, nan=-1e30), axis=0, return_index=True)
    rows = rows[np.sort(first_occurrences)]
    periods = np.diff(rows[:, _TIME])
    if np.sum(periods < 0) > np.sum(periods > 0):
        rows = rows[::-1]
    by_time = rows[np.argsort(rows[:, _TIME], kind="stable")]
    return min(by_time, rows, key=lambda ordered: _step_lengths(ordered[:, _ROD]).sum().round(9))


def _episode_starts(rows: Array) -> np.ndarray:
    """The indices of the rows, after the first, at which the rod jumps or the clock starts again."""
    # A clock that starts again stays back, which one wrong timestamp does not. So two rows on either side count.
    t = np.pad(rows[:, _TIME], 1, "edge")
    before = np.minimum(t[:-3], t[1:-2])
    after = np.maximum(t[2:-1], t[3:])
    return 1 + np.flatnonzero((after < before - 0.5) | (_step_lengths(rows[:, _ROD]) > MAX_JUMP))


def _episodes(rows: Array, optional_names: list[str], reasons: list[str]) -> Iterator[Episode]:
    for part in np.split(rows, _episode_starts(rows)):
        stops = [Ending(float(row[_TIME]), reasons[int(row[_STOP])]) for row in part[part[:, _STOP] > 0]]
        optional = dict(zip(optional_names, part[:, _OPTIONAL].T, strict=True))
        goals = _known(optional, "goal_x", "goal_y", "goal_yaw")
        latency = _known(optional, "latency")
        yield Episode(
            t=part[:, _TIME],
            pose=part[:, _POSE],
            rod=part[:, _ROD],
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
    is_complete = np.isfinite(rows[:, _REQUIRED]).all(axis=1)
    positions = np.vstack([rows[is_complete, _POSITION], rows[:, _ROD]])
    lower, upper = np.percentile(positions, (1, 99), axis=0, method="nearest")
    rod_to_object = np.linalg.norm(rows[:, _POSITION] - rows[:, _ROD], axis=1)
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


def _require_radians(path: Path, episodes: list[Episode], size: float) -> None:
    """Refuse a yaw that changes by much more than the rod's travel over the object's size, as no push does that."""
    widest = max(np.abs(episode.pose[episode.seen, 2]).max(initial=0) for episode in episodes)
    exceeds_a_turn = widest > 2 * np.pi + 0.1
    allowed_share = 0.05 if exceeds_a_turn else 0.3
    for lag in (1, 10, 100):  # in a dense log, neighbouring rows differ too little to tell
        too_fast = []
        for episode in episodes:
            travel = np.r_[0, _step_lengths(episode.rod).cumsum()][episode.seen]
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


def _label_numbers(labels: list[str]) -> np.ndarray:
    """A number for each row's label. An empty cell means the one above, as in a merged column."""
    known: dict[str, int] = {}
    numbers = np.zeros(len(labels), int)
    for row, label in enumerate(labels):
        numbers[row] = known.setdefault(label, len(known)) if label else numbers[row - 1]
    return numbers


def _clock_warnings(path: Path, episodes: list[Episode]) -> Iterator[str]:
    periods = np.concatenate([np.diff(episode.t) for episode in episodes])
    if len(periods) > 20 and np.median(periods) > 5:
        yield f"The rows of {path} are {np.median(periods):.3g} s apart. If t is in milliseconds, call it t [ms]."


def read_log(path: Path, size: float, in_full: bool = False) -> Log:
    """Read a push log of an object whose radius of gyration is `size` [m]. `in_full` adds the optional columns."""
    table = read_table(path, REQUIRED, "episode", OPTIONAL if in_full else (), "stop" if in_full else None)
    reasons = {"": 0}
    stops = [reasons.setdefault(note.lower(), len(reasons)) for note in table.notes]
    rows = np.column_stack([*table.numbers.values(), stops])
    is_usable = np.isfinite(rows[:, _TIME]) & np.isfinite(rows[:, _ROD]).all(axis=1)
    if not is_usable.any():
        raise InputError(f"{path} has no row with t, pusher_x and pusher_y. Give a log of at least one push.")
    rows = rows[is_usable]
    _require_metres(path, rows)

    labels = _label_numbers(table.labels)[is_usable]
    order = np.argsort(labels, kind="stable")
    groups = np.split(rows[order], 1 + np.flatnonzero(np.diff(labels[order])))
    optional_names = [name for name in table.numbers if name in OPTIONAL]
    episodes = [episode for group in groups for episode in _episodes(_in_order(group), optional_names, list(reasons))]
    _require_radians(path, episodes, size)
    return Log(path, episodes, [*table.warnings, *_clock_warnings(path, episodes)], is_cut=bool(table.warnings))
