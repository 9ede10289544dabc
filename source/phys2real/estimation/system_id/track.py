"""An episode as two streams that can be shifted against each other: sightings of the object, and the rod's path."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phys2real.core.episode import Episode
from phys2real.core.timing import RodPath, steady_clock
from phys2real.estimation.cutting import cut_into_pushes
from phys2real.estimation.pushes import Segments
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import motion_between

SPACING = 0.14
"""Sightings are thinned to this, so that a slow push moves the object farther than the tracker's noise does [s]."""
_WAYPOINTS = 9


def _seen_only_in(episode: Episode, rows: np.ndarray | slice) -> Episode:
    pose = np.full_like(episode.pose, np.nan)
    pose[rows] = episode.pose[rows]
    return replace(episode, pose=pose)


@dataclass(frozen=True)
class Track:
    """An episode, with what is known of its tracker. An interval lasts from one of the k sightings to the next."""

    episode: Episode
    """Its clock is steady and starts at zero, and its stale poses are left out."""
    rod: RodPath
    rows: np.ndarray
    """(k,): the episode's rows that count as sightings, at least `SPACING` apart."""
    faults: np.ndarray
    """(n - 1,): whether the tracker was at fault between each of the episode's rows and the next."""
    latency: Array
    """(n,): how much earlier than its row each pose was true [s]."""

    @classmethod
    def of(cls, episode: Episode, fresh_rows: np.ndarray, fault_times: Array) -> "Track":
        """The track of the poses in `fresh_rows`. `fault_times` are in seconds from the first row."""
        clock = steady_clock(episode)
        kept = list(fresh_rows[:1])
        for row in fresh_rows[1:]:
            if clock[row] - clock[kept[-1]] >= SPACING:
                kept.append(row)
        faults_so_far = np.searchsorted(np.sort(fault_times), clock, side="right")
        return cls(
            episode=_seen_only_in(Episode(clock, episode.pose, episode.rod, force=episode.force), fresh_rows),
            rod=RodPath.through(clock, episode.rod),
            rows=np.array(kept, int),
            faults=np.diff(faults_so_far) > 0,
            latency=np.zeros(len(clock)),
        )

    def corrected(self, latency: Array | float, offset: Array) -> "Track":
        """The track with this much more latency [s] allowed for, and a calibration offset taken off its poses."""
        episode = replace(self.episode, pose=without_offset(self.episode.pose, offset))
        return replace(self, episode=episode, latency=self.latency + latency)

    def with_faults_in(self, intervals: np.ndarray) -> "Track":
        """The track with further faults, throughout the intervals of a mask (k - 1,)."""
        faults = self.faults.copy()
        for index in np.flatnonzero(intervals):
            faults[self.rows[index] : self.rows[index + 1]] = True
        return replace(self, faults=faults)

    def excerpt(self, first: int, end: int) -> "Track":
        """The track of the sightings from `first` up to `end`, which is left out."""
        rows = self.rows[first:end]
        return replace(self, episode=_seen_only_in(self.episode, slice(rows[0], rows[-1] + 1)), rows=rows)

    def segments(self, latency_left: float = 0.0) -> Segments:
        """The episode's pushes, with poses that are still `latency_left` [s] late."""
        return cut_into_pushes(self.episode, self.faults, self.latency - latency_left)

    def time_of(self, rows: np.ndarray) -> Array:
        """When the poses in these rows of the episode were true, on the rod's clock [s]."""
        return self.episode.t[rows] - self.latency[rows]

    @cached_property
    def t(self) -> Array:
        """(k,): the time of each sighting [s]."""
        return self.time_of(self.rows)

    @cached_property
    def pose(self) -> Array:
        """(k, 3): the object's pose at each sighting."""
        return self.episode.pose[self.rows]

    @cached_property
    def is_followed(self) -> np.ndarray:
        """(k - 1,): whether the tracker followed the object through each interval without a fault."""
        faults_so_far = np.concatenate([[0], np.cumsum(self.faults)])
        return np.diff(faults_so_far[self.rows]) == 0

    @property
    def motions(self) -> Array:
        """(k - 1, 3): the object's motion in each interval."""
        return motion_between(self.pose[:-1], self.pose[1:])

    @property
    def paths(self) -> Array:
        """(k - 1, waypoints, 2): the rod's path in each interval."""
        return self.rod.at(np.linspace(self.t[:-1], self.t[1:], _WAYPOINTS, axis=1))

    def clearances(self, setup: TrainingSetup) -> tuple[Array, Array]:
        """How near (k - 1,) the rod came in each interval to where the object lay before it, and after it [m]."""
        paths = self.paths
        before = setup.gap_at(self.pose[:-1, None], paths).min(axis=1)
        after = setup.gap_at(self.pose[1:, None], paths).min(axis=1)
        return before, after
