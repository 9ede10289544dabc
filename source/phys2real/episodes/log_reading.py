"""Reading any lab's push log into episodes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phys2real.episodes.episode import Ending, Episode, step_lengths
from phys2real.episodes.slips import clock_warnings, in_seconds, require_metres, require_radians
from phys2real.episodes.table_reading import Table, left_out, read_table
from phys2real.episodes.timing import RodPath, longest_gap
from phys2real.errors import InputError
from phys2real.geometry.arrays import Array

REQUIRED = ("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y")
EXTRAS = ("force_x", "force_y", "force", "pose_age")
OPTIONAL = ("target_x", "target_y", "latency", "goal_x", "goal_y", "goal_yaw", "confidence")
MAX_LOGS = 2000
"""The most logs that one command takes."""
MAX_JUMP = 0.15
"""If the rod moves farther between two rows, or the clock starts again, another episode has begun [m]."""

# The columns of the rows that are handled here: REQUIRED, the others that the log has, the stop and the line.
_TIME = 0
_POSITION = slice(1, 3)
_POSE = slice(1, 4)
_ROD = slice(4, 6)
_OPTIONAL = slice(len(REQUIRED), -2)
_STOP = -2
"""It holds an index into the log's reasons for stopping, and 0 in a row that has none."""
_LINE = -1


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


def _has_all(rows: Array, columns: slice) -> np.ndarray:
    return np.isfinite(rows[:, columns]).all(axis=1)


def _in_order(rows: Array) -> Array:
    """The rows without repeats, in their true order.

    Either the rows or their timestamps may be out of order. The true order is the one with the shorter rod path.
    """
    _, first_occurrences = np.unique(np.nan_to_num(rows[:, :_LINE], nan=-1e30), axis=0, return_index=True)
    rows = rows[np.sort(first_occurrences)]
    periods = np.diff(rows[:, _TIME])
    if np.sum(periods < 0) > np.sum(periods > 0):
        rows = rows[::-1]
    by_time = rows[np.argsort(rows[:, _TIME], kind="stable")]
    return min(by_time, rows, key=lambda ordered: step_lengths(ordered[:, _ROD]).sum().round(9))


def _episode_starts(rows: Array) -> np.ndarray:
    """The indices of the rows, after the first, at which the rod jumps or the clock starts again."""
    # A clock that starts again stays back, which one wrong timestamp does not. So two rows on either side count.
    t = np.pad(rows[:, _TIME], 1, "edge")
    before = np.minimum(t[:-3], t[1:-2])
    after = np.maximum(t[2:-1], t[3:])
    return 1 + np.flatnonzero((after < before - 0.5) | (step_lengths(rows[:, _ROD]) > MAX_JUMP))


def _episode(rows: Array, optional_names: list[str], reasons: list[str]) -> Episode:
    stops = [Ending(float(row[_TIME]), reasons[int(row[_STOP])]) for row in rows[rows[:, _STOP] > 0]]
    optional = dict(zip(optional_names, rows[:, _OPTIONAL].T, strict=True))
    goals = _known(optional, "goal_x", "goal_y", "goal_yaw")
    latency = _known(optional, "latency")
    force = _known(optional, "force_x", "force_y")
    confidence = _known(optional, "confidence")
    pose_age = _known(optional, "pose_age")
    return Episode(
        t=rows[:, _TIME],
        pose=rows[:, _POSE],
        rod=rows[:, _ROD],
        target=_known(optional, "target_x", "target_y"),
        latency=None if latency is None else latency[:, 0],
        force=_known(optional, "force") if force is None else force,
        goal=None if goals is None else tuple(goals[np.isfinite(goals).all(axis=1)][-1].tolist()),
        confidence=None if confidence is None else confidence[:, 0],
        pose_age=None if pose_age is None else pose_age[:, 0],
        stop=stops[0] if stops else None,
    )


def _known(columns: dict[str, Array], *names: str) -> Array | None:
    """These columns side by side, or None unless some row has a number in all of them."""
    if not all(name in columns for name in names):
        return None
    values = np.column_stack([columns[name] for name in names])
    return values if np.isfinite(values).all(axis=1).any() else None


def _label_numbers(labels: list[str]) -> np.ndarray:
    """A number for each row's label. An empty cell means the one above, as in a merged column."""
    known: dict[str, int] = {}
    numbers = np.zeros(len(labels), int)
    for row, label in enumerate(labels):
        numbers[row] = known.setdefault(label, len(known)) if label else numbers[row - 1]
    return numbers


def _split_into_episodes(rows: Array) -> list[Array]:
    ordered = _in_order(rows)
    return np.split(ordered, _episode_starts(ordered))


def _with_sightings(parts: list[Array], sightings: Array) -> tuple[list[Array], Array]:
    """Merge by time the rows that hold only the object's pose into the episodes' rows, which all hold the rod.

    Returns the episodes, and the lines of the sightings at whose time the rod is not known.
    """
    clocks = [np.maximum.accumulate(part[:, _TIME]) for part in parts]
    starts = np.array([clock[0] for clock in clocks])
    ends = np.array([clock[-1] for clock in clocks])
    order = np.argsort(starts)
    if (ends[order][:-1] < starts[order][1:]).all():
        middles = (ends[order][:-1] + starts[order][1:]) / 2
        owners = order[np.searchsorted(middles, sightings[:, _TIME])]
    else:
        owners = _neighbours_episodes(parts, sightings)

    merged = []
    lost = []
    for part, clock, own in zip(parts, clocks, _grouped(sightings, owners, len(parts)), strict=True):
        own = own[np.argsort(own[:, _TIME], kind="stable")]
        period = np.median(np.diff(clock)) if len(clock) > 1 else 0.0
        padded = np.r_[clock[0] - period, clock, clock[-1] + period]
        gaps = np.r_[np.inf, np.diff(padded), np.inf][np.searchsorted(padded, own[:, _TIME], side="right")]
        is_known = gaps <= longest_gap(period)
        lost.append(own[~is_known, _LINE])
        own = own[is_known]
        own[:, _ROD] = RodPath.through(clock, part[:, _ROD]).at(own[:, _TIME])
        merged.append(np.insert(part, np.searchsorted(clock, own[:, _TIME], side="right"), own, axis=0))
    return merged, np.concatenate(lost)


def _neighbours_episodes(parts: list[Array], sightings: Array) -> np.ndarray:
    """Where the clock starts again, a sighting goes with the row above or below it, whichever is nearer in time."""
    rows = np.concatenate(parts)
    episodes = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    in_file = np.argsort(rows[:, _LINE])
    below = np.searchsorted(rows[in_file, _LINE], sightings[:, _LINE])
    neighbours = in_file[np.clip([below - 1, below], 0, len(rows) - 1)]
    nearer = np.abs(rows[neighbours, _TIME] - sightings[:, _TIME]).argmin(axis=0)
    return episodes[np.choose(nearer, neighbours)]


def _grouped(rows: Array, groups: np.ndarray, count: int) -> list[Array]:
    """The rows of each group, from 0 to `count`, in their order."""
    order = np.argsort(groups, kind="stable")
    return np.split(rows[order], np.searchsorted(groups[order], np.arange(1, count)))


def _read_columns(path: Path, optional: tuple[str, ...], note: str | None) -> Table:
    """With the `EXTRAS`, if they can be read. The centre of mass can be learned without them."""
    try:
        return read_table(path, REQUIRED, "episode", (*optional, *EXTRAS), note)
    except InputError as error:
        problem = f"The force is not used, nor is pose_age. Mend or empty the cell: {error}"
    table = read_table(path, REQUIRED, "episode", optional, note)
    table.warnings.append(problem)
    return table


def read_log(path: Path, size: float, in_full: bool = False) -> Log:
    """Read a push log of an object whose radius of gyration is `size` [m]. `in_full` adds the `OPTIONAL` columns."""
    table = _read_columns(path, OPTIONAL if in_full else (), "stop" if in_full else None)
    reasons = {"": 0}
    stops = [reasons.setdefault(note.lower(), len(reasons)) for note in table.notes]
    rows = np.column_stack([*table.numbers.values(), stops, table.lines])
    labels = _label_numbers(table.labels)
    has_time = np.isfinite(rows[:, _TIME])
    if not (has_time & _has_all(rows, _ROD)).any():
        raise InputError(f"{path} has no row with t, pusher_x and pusher_y. Give a log of at least one push.")
    is_usable = has_time & (_has_all(rows, _ROD) | _has_all(rows, _POSE))
    has_part_of_pose = np.isfinite(rows[:, _POSE]).any(axis=1) & ~_has_all(rows, _POSE)
    warnings = list(table.warnings)
    warnings += left_out(path, table.lines[~has_time].tolist(), "they have no t")
    warnings += left_out(path, table.lines[has_time & ~is_usable].tolist(), "they have neither a pose nor the pusher")
    if (partial := table.lines[is_usable & has_part_of_pose]).size:
        warnings.append(f"{len(partial):,} pose(s) of {path} lack a part and are not used, first in line {partial[0]}.")
    rows = rows[is_usable]
    rows[:, _TIME] = in_seconds(rows[:, _TIME])
    require_metres(path, rows[:, _POSITION], rows[:, _ROD])

    parts = []
    unplaced = []
    for group in _grouped(rows, labels[is_usable], labels.max() + 1):
        has_rod = _has_all(group, _ROD)
        own_parts = _split_into_episodes(group[has_rod]) if has_rod.any() else []
        lost = group[~has_rod, _LINE]
        if own_parts and len(lost):
            own_parts, lost = _with_sightings(own_parts, group[~has_rod])
        parts += own_parts
        unplaced += lost.astype(int).tolist()
    warnings += left_out(path, unplaced, "the pusher is not known at their time")

    optional_names = [name for name in table.numbers if name not in REQUIRED]
    episodes = [_episode(part, optional_names, list(reasons)) for part in parts]
    require_radians(path, episodes, size)
    return Log(path, episodes, [*warnings, *clock_warnings(path, episodes)], table.is_cut)
