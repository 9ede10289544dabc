"""The record of one trial, whether it was simulated, deployed or logged by another lab, and its timing."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.poses import Pose

TOUCHED = "touched"
TOPPLED = "toppled"
FELL = "fell"
DIVERGED = "solver"
"""The causes of failure that end a simulated trial early. `evaluation.outcomes.CAUSES` describes each."""
TOPPLING_TILT = math.radians(45)
"""An object that has tilted this far from the way it rested has toppled [rad]."""
MAX_OBJECTS = 16
"""The most objects on one table."""
NO_OBJECT = -1
"""The value of `Episode.pushed` while no object is being pushed."""


class Ending(NamedTuple):
    """The time [s] at which an episode was stopped, and the name of the stop."""

    time: float
    reason: str


class ObjectTrack(NamedTuple):
    """The poses of one object among several, with a row for each of an episode's."""

    name: str
    pose: Array
    """(n, 3): its pose as it was tracked, and NaN where it was not seen."""
    true_pose: Array | None = None
    """(n, 3): where it really was, which only a simulator knows."""


@dataclass(frozen=True)
class Episode:
    """One trial, as arrays with a row for each of n moments, in order of time. What was not recorded is None.

    Poses and points are in the robot's base frame, and the centre of mass (CoM) is in the object's frame.

    With several objects, `objects` holds them all. `pose`, `true_pose`, the goals and the beliefs are then those of
    the one that is being pushed in each row, and NaN while there is none.
    """

    t: Array
    """(n,): the time [s]."""
    pose: Array
    """(n, 3): the object's pose as it was tracked, and NaN where it was not seen."""
    rod: Array
    """(n, 2): the centre of the pusher."""
    target: Array | None = None
    """(n, 2): the policy's latest target for the pusher."""
    latency: Array | None = None
    """(n,): how long the policy took to choose that target [s]."""
    force: Array | None = None
    """(n, 2): the force on the pusher; or (n, 1), if only its magnitude is known [N]."""
    goal: Pose | None = None
    """The goal, as the tracker would report it."""
    earlier_goals: tuple[tuple[int, Pose], ...] = ()
    """For each goal before `goal`: the last row in which it applied, and the goal itself."""
    stop: Ending | None = None
    belief: Array | None = None
    """(n, mean | sigma, x | y): the belief about the CoM that the policy was given [m]."""
    ensemble: Array | None = None
    """(n, mean | sigma, x | y): the adaptation ensemble's own estimate of the CoM [m]."""
    doubt: Array | None = None
    """(n,): the probability that the prior is wrong."""
    confidence: Array | None = None
    """(n,): the tracker's confidence in the pose, from 0 to 1."""
    pose_age: Array | None = None
    """(n,): the pose's age, as the tracker states it [s]."""
    true_pose: Array | None = None
    """(n, 3): where the object really was, which only a simulator knows."""
    true_com: Array | None = None
    """(2,): where the CoM really was."""
    obstacles: tuple[tuple[Point, ...], ...] = ()
    """The corners of each obstacle on the table."""
    pusher_height: Array | None = None
    """(n,): the height of the pusher's tip above the table [m]. If it is None, the pusher never lifts."""
    objects: tuple[ObjectTrack, ...] = ()
    """Every object on the table, if the episode names them."""
    pushed: np.ndarray | None = None
    """(n,): the index in `objects` of the one that is being pushed or approached, or `NO_OBJECT`."""

    @property
    def seen(self) -> np.ndarray:
        """The indices of the rows in which the object was seen."""
        return np.flatnonzero(np.isfinite(self.pose).all(axis=1))

    def between(self, first: int, end: int) -> "Episode":
        """The rows from `first` up to `end`, as an episode with the goals and the stop that fall within them."""
        if (first, end) == (0, len(self.t)):
            return self

        def cut(values: Array | None) -> Array | None:
            return None if values is None else values[first:end]

        later_goals = [goal for last, goal in self.earlier_goals if last >= end - 1]
        is_stopped = self.stop is not None and (end == len(self.t) or self.stop.time < self.t[end])
        return replace(
            self,
            **{name: cut(getattr(self, name)) for name in _ROW_FIELDS},  # type: ignore[arg-type]
            objects=tuple(ObjectTrack(each.name, each.pose[first:end], cut(each.true_pose)) for each in self.objects),
            goal=later_goals[0] if later_goals else self.goal,
            earlier_goals=tuple((last - first, goal) for last, goal in self.earlier_goals if first <= last < end - 1),
            stop=self.stop if is_stopped else None,
        )


_ROW_FIELDS = (
    *("t", "pose", "rod", "target", "latency", "force", "belief", "ensemble", "doubt", "confidence", "pose_age"),
    *("true_pose", "pusher_height", "pushed"),
)


def step_lengths(path: Array) -> Array:
    """The distance (n - 1,) from each point of a path (n, 2) to the next."""
    return np.linalg.norm(np.diff(path, axis=0), axis=1)


_LEAST_LEAP = 0.003
"""The shortest move between two rows that can be a leap [m]."""
_LEAP_FACTOR = 4
"""A leap is this many times as long as the pusher's usual move, and as its moves just before and after."""
_TURN_DELAY = 0.04
"""After a new target, the pusher keeps its old direction for about this long [s]."""
_SPARSE_PERIOD = 4 * _TURN_DELAY
"""A log whose rows are farther apart than this is sparse: each row is taken for one control step [s]."""


def monotonic_clock(episode: Episode) -> Array:
    """The time (n,) since the first row [s]. A timestamp that is out of order is replaced by a later row's."""
    clock = np.minimum.accumulate(episode.t[::-1])[::-1]
    return clock - clock[0]


def longest_gap(period: float) -> float:
    """In a log with this usual period, rows that are farther apart than this have rows missing between them [s]."""
    return 0.5 + 3 * period


def rows_before_holes(episode: Episode) -> np.ndarray:
    """The indices of the rows after which others seem to be missing."""
    seconds = np.diff(episode.t)
    if len(seconds) == 0:
        return np.zeros(0, int)
    return np.flatnonzero(seconds > longest_gap(float(np.median(seconds))))


def rod_leaps(episode: Episode) -> np.ndarray:
    """Whether (n - 1,) the pusher jumps from each row to the next, because rows are missing or it was lifted away."""
    steps = step_lengths(episode.rod)
    moves = steps[steps > 0.0001]
    usual = np.percentile(moves, 90) if len(moves) else 0.0
    padded = np.pad(steps, 1)
    neighbours = np.maximum(padded[:-2], padded[2:])
    return steps > np.maximum(_LEAST_LEAP, _LEAP_FACTOR * neighbours.clip(min=usual))


@dataclass(frozen=True)
class RodPath:
    """The pusher's centre in the robot's base frame, as a piecewise linear function of time."""

    t: Array
    """(n,): the time of each point [s]."""
    points: Array
    """(n, 2) [m]."""
    is_sparse: bool = False
    """Whether the log was too sparse to show the pusher's turns. Every second point is then inferred."""

    @classmethod
    def through(cls, t: Array, points: Array) -> "RodPath":
        """The path through logged `points` (n, 2) at times `t` (n,). In a sparse log, it adds the overshoot."""
        periods = np.diff(t)
        if len(t) <= 2 or np.median(periods) <= _SPARSE_PERIOD:
            return cls(t, points)
        delays = np.minimum(_TURN_DELAY, periods[1:] / 2)
        last_moves = np.diff(points, axis=0)[:-1]
        corners = points[1:-1] + last_moves * (delays / periods[:-1].clip(min=_TURN_DELAY))[:, None]
        places = np.arange(2, len(t))
        return cls(np.insert(t, places, t[1:-1] + delays), np.insert(points, places, corners, axis=0), is_sparse=True)

    def at(self, times: Array) -> Array:
        """The pusher's positions (..., 2) at `times` (...). It rests before the first point and after the last."""
        return np.stack([np.interp(times, self.t, axis) for axis in self.points.T], axis=-1)
