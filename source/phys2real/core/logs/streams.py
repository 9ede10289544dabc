"""Merging a log's streams by time, where each has rows of its own, as in a ROS bag exported to CSV.

The rows that hold the pusher's position make up the episodes, and every other row is a message. A pose or a target
keeps its exact time: it gets a row of its own, with the pusher interpolated. A force is averaged into the nearest row,
and any other value is copied there.
"""

from collections.abc import Sequence

import numpy as np

from phys2real.core.episode import Episode, RodPath, longest_gap, rod_leaps
from phys2real.geometry.arrays import Array

REQUIRED = ("t", "object_x", "object_y", "object_yaw", "pusher_x", "pusher_y")

# The columns of a log's rows, as one array: REQUIRED, the optional ones that the log has, the stop and the line.
TIME = 0
POSITION = slice(1, 3)
YAW = 3
POSE = slice(1, 4)
ROD = slice(4, 6)
OTHERS = slice(len(REQUIRED), -2)
STOP = -2
"""It holds an index into the log's reasons for stopping, and NaN in a row that has none."""
LINE = -1

_SAME_TIME = 1e-6
"""Two rows within this time of each other are simultaneous [s]."""


def has_all(rows: Array, columns: slice | Sequence[int]) -> np.ndarray:
    """Whether (n,) each row has a number in all of these columns. False if there are no columns."""
    is_known = np.isfinite(rows[:, columns])
    return is_known.all(axis=1) & is_known.any(axis=1)


def grouped(rows: Array, groups: np.ndarray, count: int) -> list[Array]:
    """Split rows by group, keeping their order.

    Args:
        rows: (n, columns): the rows.
        groups: (n,): the index of each row's group.
        count: The number of groups. Some may be empty.
    """
    order = np.argsort(groups, kind="stable")
    return np.split(rows[order], np.searchsorted(groups[order], np.arange(1, count)))


def _clock(rows: Array) -> Array:
    return np.maximum.accumulate(rows[:, TIME])


def _period(clock: Array) -> float:
    return float(np.median(np.diff(clock))) if len(clock) > 1 else 0.0


def _nearest(clock: Array, times: Array) -> np.ndarray:
    """The index into a rising `clock` that is nearest to each of the `times`."""
    return np.searchsorted((clock[:-1] + clock[1:]) / 2, times)


def _is_within(clock: Array, times: Array) -> np.ndarray:
    """Whether each of the `times` is covered by this clock's rows: not far outside them, nor where rows are missing."""
    period = _period(clock)
    padded = np.r_[clock[0] - period, clock, clock[-1] + period]
    gaps = np.r_[np.inf, np.diff(padded), np.inf][np.searchsorted(padded, times + _SAME_TIME)]
    return gaps <= longest_gap(period)


def _neighbours_episodes(parts: list[Array], messages: Array) -> np.ndarray:
    """The episode of each message where episodes overlap in time: that of the nearer of its neighbours in the file."""
    rows = np.concatenate(parts)
    episodes = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    in_file = np.argsort(rows[:, LINE])
    below = np.searchsorted(rows[in_file, LINE], messages[:, LINE])
    neighbours = in_file[np.clip([below - 1, below], 0, len(rows) - 1)]
    nearer = np.abs(rows[neighbours, TIME] - messages[:, TIME]).argmin(axis=0)
    return episodes[np.choose(nearer, neighbours)]


def _inserted(part: Array, messages: Array) -> Array:
    """The episode's rows with the messages among them, each with the pusher's position at its time."""
    clock = _clock(part)
    places = np.searchsorted(clock, messages[:, TIME], side="right")
    messages = messages.copy()
    messages[:, ROD] = RodPath.through(clock, part[:, ROD]).at(messages[:, TIME])
    # Interpolating across a leap of the pusher would make it pass for a push.
    in_leap = np.pad(rod_leaps(Episode(clock, part[:, POSE], part[:, ROD])), 1)[places]
    messages[in_leap, ROD] = part[places[in_leap] - 1, ROD]
    return np.insert(part, places, messages, axis=0)


def _set_nearest_rows(part: Array, messages: Array, column: int) -> None:
    """Put each message's value into the row that is nearest in time. Of several for one row, the last counts."""
    part[_nearest(_clock(part), messages[:, TIME]), column] = messages[:, column]


def _average_into_rows(part: Array, messages: Array, column: int) -> None:
    """Give each row the mean of the messages that it is the nearest row to."""
    rows = _nearest(_clock(part), messages[:, TIME])
    counts = np.bincount(rows, minlength=len(part))
    np.divide(np.bincount(rows, messages[:, column], len(part)), counts, out=part[:, column], where=counts > 0)


def _sample_at_rows(part: Array, messages: Array, column: int) -> None:
    """Give each row that lacks the value that of the nearest message, unless their stream had stopped by then."""
    clock = messages[:, TIME]
    nearest = _nearest(clock, part[:, TIME])
    is_filled = np.isnan(part[:, column]) & (np.abs(clock[nearest] - part[:, TIME]) <= _period(clock) + _SAME_TIME)
    part[is_filled, column] = messages[nearest[is_filled], column]


class StreamMerger:
    """Merges the messages of one log, which are its rows without the pusher, into its episodes."""

    def __init__(self, rows: Array, names: Sequence[str]) -> None:
        """`rows` (n, columns) are all of the log's, and `names` are those of the columns before `STOP`."""

        def columns(*prefixes: str) -> list[int]:
            return [column for column, name in enumerate(names) if name.startswith(prefixes)]

        self._target = columns("target_")
        self._goal = columns("goal_")
        self._force = columns("force")
        self._sampled = columns("latency", "pose_age", "confidence", "pusher_height", "pusher_z")
        # A yaw is a stream of its own only if it never shares a row with the position.
        self._is_yaw_apart = (
            not has_all(rows, POSE).any() and has_all(rows, POSITION).any() and has_all(rows, [YAW]).any()
        )
        if self._is_yaw_apart:
            self._sampled.append(YAW)

    def _is_detection(self, rows: Array) -> np.ndarray:
        return has_all(rows, POSITION if self._is_yaw_apart else POSE)

    def is_useful(self, rows: Array) -> np.ndarray:
        """Whether (n,) each row holds anything that is read."""
        others = [*self._goal, *self._force, *self._sampled, STOP]
        has_other = np.isfinite(rows[:, others]).any(axis=1)
        return has_all(rows, ROD) | self._is_detection(rows) | has_all(rows, self._target) | has_other

    def has_part_of_pose(self, rows: Array) -> np.ndarray:
        """Whether (n,) each row has an incomplete pose."""
        is_whole = self._is_detection(rows) | (self._is_yaw_apart & has_all(rows, [YAW]))
        return np.isfinite(rows[:, POSE]).any(axis=1) & ~is_whole

    def merge(self, parts: list[Array], messages: Array) -> tuple[list[Array], Array]:
        """Merge `messages` into `parts`, which are the rows of each episode that hold the pusher.

        Returns the episodes' rows, and the lines of the messages at whose time the pusher is not known.
        """
        by_episode = grouped(messages, self._owners(parts, messages), len(parts))
        merged, lost = zip(*map(self._merge_episode, parts, by_episode), strict=True)
        return list(merged), np.concatenate(lost)

    def _owners(self, parts: list[Array], messages: Array) -> np.ndarray:
        """The index of each message's episode.

        Between two episodes, a goal belongs to the next, a stop to the last, and anything else to the nearer.
        """
        starts, ends = np.transpose([_clock(part)[[0, -1]] for part in parts])
        order = np.argsort(starts)
        pause_starts, pause_ends = ends[order][:-1], starts[order][1:]
        if (pause_starts >= pause_ends).any():
            return _neighbours_episodes(parts, messages)
        t = messages[:, TIME]
        places = np.searchsorted((pause_starts + pause_ends) / 2, t)
        is_event = ~self._is_detection(messages)
        places = np.where(is_event & has_all(messages, self._goal), np.searchsorted(pause_starts, t), places)
        places = np.where(is_event & has_all(messages, [STOP]), np.searchsorted(pause_ends, t), places)
        return order[places]

    def _merge_episode(self, part: Array, messages: Array) -> tuple[Array, Array]:
        messages = messages[np.argsort(messages[:, TIME], kind="stable")]
        clock = _clock(part)
        t = messages[:, TIME]
        is_placed = _is_within(clock, t)
        has_no_row = np.abs(clock[_nearest(clock, t)] - t) > _SAME_TIME
        gets_row = is_placed & (self._is_detection(messages) | (has_all(messages, self._target) & has_no_row))
        part = _inserted(part, messages[gets_row])

        events = [*self._goal, STOP]  # these may come long before or after the pusher's rows
        for columns, chosen, put in (
            (events, ~gets_row, _set_nearest_rows),
            (self._target, is_placed & ~gets_row, _set_nearest_rows),
            (self._force, is_placed & ~gets_row, _average_into_rows),
            (self._sampled, is_placed & ~gets_row, _sample_at_rows),
        ):
            for column in columns:
                if len(stream := messages[chosen & np.isfinite(messages[:, column])]):
                    put(part, stream, column)
        is_used = is_placed | (~self._is_detection(messages) & np.isfinite(messages[:, events]).any(axis=1))
        return part, messages[~is_used, LINE]
