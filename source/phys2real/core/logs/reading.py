"""Reading a push log into episodes.

Rows that repeat exactly are dropped, and the rest are put in order. A new episode starts where the column `episode`
changes, where the clock starts again, or where the pusher jumps by 15 cm. An optional column that cannot be used costs
only itself, with a warning.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from phys2real.core.episode import Ending, Episode, step_lengths
from phys2real.core.errors import InputError
from phys2real.core.logs.checks import (
    clock_warnings,
    in_seconds,
    require_metres,
    require_radians,
    target_fault,
    without_stray_goals,
    without_stray_targets,
)
from phys2real.core.logs.csv_reading import CsvColumns, left_out, read_columns
from phys2real.core.logs.objects import HEIGHT, NAME_COLUMNS, POSE_COLUMNS, object_tracks
from phys2real.core.logs.streams import (
    LINE,
    OTHERS,
    POSE,
    POSITION,
    REQUIRED,
    ROD,
    STOP,
    TIME,
    StreamMerger,
    grouped,
    has_all,
)
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose

EXTRAS = ("force_x", "force_y", "force", "pose_age", "pusher_z")
"""The optional columns that are always read."""
_OF_THE_SCENE = (HEIGHT, *POSE_COLUMNS)
"""The optional columns without which a log of several objects, or of a pusher that lifts, would be misread."""
_LIFT = (0.03, 1.0)
"""In a log without `pusher_height`, a `pusher_z` that spans a length within this range shows a lift [m]."""
_GLITCH_SHARE = 0.05
"""This share of the rows may have a `pusher_z` that is too low, such as a 0 for a lost reading."""
OPTIONAL = ("target_x", "target_y", "latency", "goal_x", "goal_y", "goal_yaw", "confidence")
"""The optional columns that are read only on request."""
_VECTORS = (("force_x", "force_y"), ("target_x", "target_y"), ("goal_x", "goal_y", "goal_yaw"))
"""The groups of optional columns that are useless unless all are there."""
MAX_LOGS = 2000
"""The most logs that one command takes."""
MAX_JUMP = 0.15
"""A new episode starts if the pusher moves farther than this between two rows [m]."""


@dataclass(frozen=True)
class Log:
    """The episodes in one push log, and what was wrong with it."""

    path: Path
    episodes: list[Episode]
    warnings: list[str]
    is_cut: bool = False
    """Whether its last line was cut short, as by a crash."""
    target_fault: str | None = None
    """Why its targets are not positions of the pusher, with the remedy. The episodes then have no targets."""
    unusable: tuple[str, ...] = ()
    """Which of "target" and "goal" the log has columns for, but no usable values in. A warning says why."""


def require_log_count(count: int) -> None:
    """Refuse no logs at all, or more than `MAX_LOGS`."""
    if not count:
        raise InputError("No push log is given. Name the object or the run first, and then the logs.")
    if count > MAX_LOGS:
        raise InputError(f"Give 1 to {MAX_LOGS:,} push logs, not {count:,}.")


def _in_order(rows: Array) -> Array:
    """The rows without repeats, in their true order.

    Either the rows or their timestamps may be out of order. The true order is the one with the shorter pusher path.
    """
    _, first_occurrences = np.unique(np.nan_to_num(rows[:, :LINE], nan=-1e30), axis=0, return_index=True)
    rows = rows[np.sort(first_occurrences)]
    periods = np.diff(rows[:, TIME])
    if np.sum(periods < 0) > np.sum(periods > 0):
        rows = rows[::-1]
    by_time = rows[np.argsort(rows[:, TIME], kind="stable")]
    return min(by_time, rows, key=lambda ordered: step_lengths(ordered[:, ROD]).sum().round(9))


def _episode_starts(rows: Array) -> np.ndarray:
    """The indices of the rows, after the first, at which the pusher jumps or the clock starts again."""
    # A clock that starts again stays back, which one wrong timestamp does not. So two rows on either side count.
    t = np.pad(rows[:, TIME], 1, "edge")
    before = np.minimum(t[:-3], t[1:-2])
    after = np.maximum(t[2:-1], t[3:])
    return 1 + np.flatnonzero((after < before - 0.5) | (step_lengths(rows[:, ROD]) > MAX_JUMP))


def _episode(rows: Array, optional_names: list[str], reasons: list[str], texts: Sequence[str]) -> Episode:
    stops = [Ending(float(row[TIME]), reasons[int(row[STOP])]) for row in rows[rows[:, STOP] > 0]]
    optional = dict(zip(optional_names, rows[:, OTHERS].T, strict=True))
    goals = _known(optional, "goal_x", "goal_y", "goal_yaw")
    latency = _known(optional, "latency")
    force = _known(optional, "force_x", "force_y")
    confidence = _known(optional, "confidence")
    pose_age = _known(optional, "pose_age")
    objects, pushed = object_tracks(dict(zip(REQUIRED, rows.T, strict=False)) | optional, texts)
    return Episode(
        t=rows[:, TIME],
        pose=rows[:, POSE],
        rod=rows[:, ROD],
        target=_held(_known(optional, "target_x", "target_y")),
        latency=None if latency is None else latency[:, 0],
        force=_known(optional, "force") if force is None else force,
        goal=None if goals is None else tuple(goals[np.isfinite(goals).all(axis=1)][-1].tolist()),
        confidence=None if confidence is None else confidence[:, 0],
        pose_age=None if pose_age is None else pose_age[:, 0],
        stop=stops[0] if stops else None,
        earlier_goals=() if goals is None or pushed is None else _earlier_goals(goals),
        pusher_height=_pusher_height(optional),
        objects=objects,
        pushed=pushed,
    )


def _earlier_goals(goals: Array) -> tuple[tuple[int, Pose], ...]:
    """`Episode.earlier_goals`, from the goal (n, 3) in each row."""
    known = np.flatnonzero(np.isfinite(goals).all(axis=1))
    last_rows = known[:-1][np.diff(goals[known], axis=0).any(axis=1)]
    return tuple((int(row), tuple(goals[row].tolist())) for row in last_rows)


def _pusher_height(columns: dict[str, Array]) -> Array | None:
    """The tip's height (n,) above the table. If only `pusher_z` shows a lift, its lowest level counts as the table."""
    if (height := _known(columns, HEIGHT)) is not None:
        return height[:, 0]
    if (z := _known(columns, "pusher_z")) is None:
        return None
    above_lowest = (z[:, 0] - np.nanquantile(z, _GLITCH_SHARE)).clip(min=0.0)
    return above_lowest if _LIFT[0] < np.nanmax(above_lowest) < _LIFT[1] else None


def _known(columns: dict[str, Array], *names: str) -> Array | None:
    """The named columns side by side, or None if no row has a number in all of them."""
    if not all(name in columns for name in names):
        return None
    values = np.column_stack([columns[name] for name in names])
    return values if np.isfinite(values).all(axis=1).any() else None


def _held(target: Array | None) -> Array | None:
    """The targets (n, 2) with each empty row filled from above, since a target holds until the next one."""
    if target is None:
        return None
    return target[np.maximum.accumulate(np.isfinite(target).all(axis=1) * np.arange(len(target)))]


def _moves(episode: Episode) -> list[Episode]:
    """The episode, cut wherever the pusher turns to another object."""
    if episode.pushed is None:
        return [episode]
    changes = (np.flatnonzero(np.diff(episode.pushed)) + 1).tolist()
    return [episode.between(first, end) for first, end in itertools.pairwise([0, *changes, len(episode.t)])]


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


def _read_log_columns(path: Path, optional: tuple[str, ...], note: str | None) -> CsvColumns:
    """Read the columns. If one of the `EXTRAS` has a bad cell, go on without them, since the filter needs none."""
    optional = (*optional, *_OF_THE_SCENE)
    try:
        columns = read_columns(path, REQUIRED, "episode", (*optional, *EXTRAS), note, NAME_COLUMNS)
    except InputError as error:
        columns = read_columns(path, REQUIRED, "episode", optional, note, NAME_COLUMNS)
        columns.warnings.append(f"The force is not used, nor is pose_age. Fix or empty the cell: {error}")
    else:
        columns.warnings.extend(_unread_force(path, columns))
    return columns


def _filled_columns(columns: CsvColumns) -> set[str]:
    return {name for name, values in columns.numbers.items() if np.isfinite(values).any()}


def _unusable(columns: CsvColumns, episodes: list[Episode]) -> tuple[str, ...]:
    """Which of "target" and "goal" the file has a column for, although no episode got a value from it."""
    given = {name.partition("_")[0] for name in (*_filled_columns(columns), *columns.in_unknown_units)}
    lacking = (name for name in ("target", "goal") if all(getattr(episode, name) is None for episode in episodes))
    return tuple(name for name in lacking if name in given)


def _incomplete_columns(path: Path, columns: CsvColumns) -> Iterator[str]:
    """A warning for each force, target or goal of which the log has some parts and lacks another."""
    filled = _filled_columns(columns)
    for names in _VECTORS:
        lacking = [name for name in names if name not in filled]
        if 0 < len(lacking) < len(names):
            given = " and ".join(name for name in names if name in filled)
            yield f"{path} has no {' or '.join(lacking)}, so its {given} cannot be used."


def _unread_force(path: Path, columns: CsvColumns) -> Iterator[str]:
    """A warning if no force was read, although a heading seems to name one."""
    if any(name.startswith("force") for name in (*columns.numbers, *columns.in_unknown_units)):
        return
    if found := [
        heading for heading in columns.other_headings if re.search(r"(?i)(?<![a-z])force|^f_?[xy][\W_]", heading)
    ]:
        yield (
            f"The column {found[0][:60]!r} of {path} is not used. If the log has the force on the pusher, call its "
            "horizontal parts force_x and force_y, or its magnitude force."
        )


def read_log(path: Path, size: float, in_full: bool = False) -> Log:
    """Read a push log.

    Args:
        path: The CSV file.
        size: The object's radius of gyration [m]. It bounds how fast a push can turn the object, which exposes degrees.
        in_full: Whether to read the `OPTIONAL` columns and `stop` too.

    Raises:
        InputError: The file cannot be parsed, has no usable row, or is in other units than its headings say.
    """
    columns = _read_log_columns(path, OPTIONAL if in_full else (), "stop" if in_full else None)
    reasons = {"": 0}
    stops = [reasons.setdefault(note.lower(), len(reasons)) for note in columns.notes]
    rows = np.column_stack([*columns.numbers.values(), np.where(stops, stops, np.nan), columns.lines])
    labels = _label_numbers(columns.labels)
    has_time = np.isfinite(rows[:, TIME])
    if not (has_time & has_all(rows, ROD)).any():
        raise InputError(f"{path} has no row with t, pusher_x and pusher_y. Give a log of at least one push.")
    streams = StreamMerger(rows, list(columns.numbers))
    is_usable = has_time & streams.is_useful(rows)
    warnings = [*columns.warnings, *_incomplete_columns(path, columns)]
    warnings += left_out(path, columns.lines[~has_time].tolist(), "they have no t")
    warnings += left_out(path, columns.lines[has_time & ~is_usable].tolist(), "they have neither a pose nor the pusher")
    if (partial := columns.lines[is_usable & streams.has_part_of_pose(rows)]).size:
        warnings.append(f"{len(partial):,} pose(s) of {path} lack a part and are not used, first in line {partial[0]}.")
    rows = rows[is_usable]
    rows[:, TIME] = in_seconds(rows[:, TIME])
    require_metres(path, rows[:, POSITION], rows[:, ROD])

    parts = []
    unplaced = []
    for group in grouped(rows, labels[is_usable], labels.max() + 1):
        has_rod = has_all(group, ROD)
        own_parts = _split_into_episodes(group[has_rod]) if has_rod.any() else []
        lost = group[~has_rod, LINE]
        if own_parts and len(lost):
            own_parts, lost = streams.merge(own_parts, group[~has_rod])
        parts += own_parts
        unplaced += lost.astype(int).tolist()
    warnings += left_out(path, unplaced, "the pusher is not known at their time")

    optional_names = [name for name in columns.numbers if name not in REQUIRED]
    episodes = [_episode(part, optional_names, list(reasons), columns.texts) for part in parts]
    require_radians(path, [move for episode in episodes for move in _moves(episode)], size)
    warnings += clock_warnings(path, episodes)
    if fault := target_fault(path, episodes):
        episodes = [replace(episode, target=None) for episode in episodes]
        warnings.append(f"{fault} Until then, they are not used.")
    episodes, stray_targets = without_stray_targets(path, episodes)
    episodes, stray_goals = without_stray_goals(path, episodes)
    warnings += [*stray_targets, *stray_goals]
    return Log(path, episodes, warnings, columns.is_cut, fault, _unusable(columns, episodes))
