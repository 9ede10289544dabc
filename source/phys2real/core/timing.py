"""An episode's clock, and where the rod was at any time on it."""

from dataclasses import dataclass

import numpy as np

from phys2real.core.episode import Episode
from phys2real.geometry.arrays import Array

_TURN_DELAY = 0.04
"""A rod holds its course for about this long after it is told to turn [s]."""
_SPARSE_PERIOD = 4 * _TURN_DELAY
"""In a log whose rows are farther apart than this, each row is taken for a control step [s]."""


def steady_clock(episode: Episode) -> Array:
    """The seconds (n,) since the first row. A timestamp that is out of order is replaced by a later row's."""
    clock = np.minimum.accumulate(episode.t[::-1])[::-1]
    return clock - clock[0]


def longest_gap(period: float) -> float:
    """In a log with this usual period, rows that are farther apart than this have lost others between them [s]."""
    return 0.5 + 3 * period


def rows_before_holes(episode: Episode) -> np.ndarray:
    """The indices of the rows after which others seem to be missing."""
    seconds = np.diff(episode.t)
    if len(seconds) == 0:
        return np.zeros(0, int)
    return np.flatnonzero(seconds > longest_gap(float(np.median(seconds))))


@dataclass(frozen=True)
class RodPath:
    """The rod's centre in the base frame, as a function of time that is linear between its points."""

    t: Array
    """(n,): the time of each point [s]."""
    points: Array
    """(n, 2) [m]."""
    is_sparse: bool = False
    """Whether the log was too sparse to show the rod's turns, so that every second point is a guess."""

    @classmethod
    def through(cls, t: Array, points: Array) -> "RodPath":
        """The path through logged points. In a sparse log, the rod overshoots each one a little before it turns."""
        periods = np.diff(t)
        if len(t) <= 2 or np.median(periods) <= _SPARSE_PERIOD:
            return cls(t, points)
        delays = np.minimum(_TURN_DELAY, periods[1:] / 2)
        last_moves = np.diff(points, axis=0)[:-1]
        corners = points[1:-1] + last_moves * (delays / periods[:-1].clip(min=_TURN_DELAY))[:, None]
        places = np.arange(2, len(t))
        return cls(np.insert(t, places, t[1:-1] + delays), np.insert(points, places, corners, axis=0), is_sparse=True)

    def at(self, times: Array) -> Array:
        """The rod's positions (..., 2) at `times` (...). It rests before the first point and after the last."""
        return np.stack([np.interp(times, self.t, axis) for axis in self.points.T], axis=-1)
