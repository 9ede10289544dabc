"""An episode as two streams, each on its own clock: sightings of the object, and the rod's path."""

from dataclasses import dataclass, replace

import numpy as np

from phys2real.episodes.episode import Episode
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import motion_between
from phys2real.twin.subject import Subject

SPACING = 0.14
"""Sightings are thinned to this, so that a slow push moves the object farther than the tracker's noise does [s]."""
_OLD_COURSE = 0.04
"""A rod holds its course for about this long after it is told to turn [s]."""
_SPARSE_SLACK = 0.007
_WAYPOINTS = 9


@dataclass(frozen=True)
class Track:
    t: Array
    pose: Array
    """(n, 3): one for each of `t`."""
    is_whole: np.ndarray
    """(n - 1,): whether the tracker followed the object from each sighting to the next."""
    rod_t: Array
    rod: Array
    slack: float
    """How far the rod may have strayed from that path between two rows [m]."""

    @classmethod
    def of(cls, episode: Episode, rows: np.ndarray, breaks: Array) -> "Track":
        """From the sightings in `rows`. `breaks` are the times at which the tracker was at fault."""
        clock = steady_clock(episode)
        kept = list(rows[:1])
        for row in rows[1:]:
            if clock[row] - clock[kept[-1]] >= SPACING:
                kept.append(row)
        t, rod_t, rod, slack = clock[kept], clock, episode.rod, 0.0
        if len(clock) > 2 and np.median(seconds := np.diff(clock)) > 4 * _OLD_COURSE:
            held = np.minimum(_OLD_COURSE, seconds[1:] / 2)
            corners = rod[1:-1] + np.diff(rod, axis=0)[:-1] * (held / seconds[:-1].clip(min=_OLD_COURSE))[:, None]
            places, slack = np.arange(2, len(clock)), _SPARSE_SLACK
            rod_t, rod = np.insert(clock, places, clock[1:-1] + held), np.insert(rod, places, corners, axis=0)
        is_whole = np.diff(np.searchsorted(np.sort(breaks), t, side="right")) == 0
        return cls(t, episode.pose[kept], is_whole, rod_t, rod, slack)

    def broken_at(self, intervals: np.ndarray) -> "Track":
        return replace(self, is_whole=self.is_whole & ~intervals)

    def sightings(self, first: int, end: int) -> "Track":
        return replace(self, t=self.t[first:end], pose=self.pose[first:end], is_whole=self.is_whole[first : end - 1])

    def rod_at(self, times: Array) -> Array:
        return np.stack([np.interp(times, self.rod_t, axis) for axis in self.rod.T], axis=-1)

    @property
    def motions(self) -> Array:
        """(n - 1, 3): from each sighting to the next."""
        return motion_between(self.pose[:-1], self.pose[1:])

    def motion_over(self, spans: np.ndarray) -> Array:
        """(k, 3), for pairs (k, 2) of sightings."""
        return motion_between(self.pose[spans[:, 0]], self.pose[spans[:, 1]])

    @property
    def paths(self) -> Array:
        """(n - 1, waypoints, 2): the rod's, between the same."""
        return self.rod_at(np.linspace(self.t[:-1], self.t[1:], _WAYPOINTS, axis=1))

    def clearances(self, subject: Subject) -> Array:
        """(n - 1, before | after): how near the rod came to the object, as that lay at either end of each interval."""
        paths = self.paths
        return np.column_stack(
            [subject.gap_at(ends[:, None], paths).min(1) for ends in (self.pose[:-1], self.pose[1:])]
        )


def holes(episode: Episode) -> np.ndarray:
    """The rows after which others seem to be missing."""
    seconds = np.diff(episode.t)
    return np.flatnonzero(seconds > 0.5 + 3 * np.median(seconds)) if len(seconds) else np.zeros(0, int)


def steady_clock(episode: Episode) -> Array:
    """Seconds since the first row. A timestamp that is out of order is replaced."""
    clock = np.minimum.accumulate(episode.t[::-1])[::-1]
    return clock - clock[0]
