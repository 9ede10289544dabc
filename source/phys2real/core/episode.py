"""One attempt at pushing, whether it was simulated, deployed, or logged by another lab."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.objects.model import Point


class Ending(NamedTuple):
    """When [s] and why an episode was stopped."""

    time: float
    reason: str


@dataclass(frozen=True)
class Episode:
    """Arrays have a row for each moment, in order of time. What the source does not know is None.

    Poses and points are in the robot's base frame, and the centre of mass (CoM) is in the object's.
    """

    t: Array
    """(n,): the time [s]."""
    pose: Array
    """(n, 3): the object's pose as it was tracked, and NaN where it was not seen."""
    rod: Array
    """(n, 2): the centre of the rod."""
    target: Array | None = None
    """(n, 2): where the policy last sent the rod."""
    latency: Array | None = None
    """(n,): how long the policy took to choose that target [s]."""
    force: Array | None = None
    """(n, 2): the force on the rod; or (n, 1), if only its magnitude is known [N]."""
    goal: Pose | None = None
    """The goal, as the tracker would report it."""
    earlier_goals: tuple[tuple[int, Pose], ...] = ()
    """The goals that came before it, each after the last row in which it held."""
    stop: Ending | None = None
    belief: Array | None = None
    """(n, mean | sigma, x | y): the CoM that the policy was told."""
    ensemble: Array | None = None
    """(n, mean | sigma, x | y): the students' own estimate of the CoM."""
    doubt: Array | None = None
    """(n,): the probability that the prior is wrong."""
    confidence: Array | None = None
    """(n,): how sure the tracker was of the pose, from 0 to 1."""
    pose_age: Array | None = None
    """(n,): how long before its row the tracker says that it captured the pose [s]."""
    true_pose: Array | None = None
    """(n, 3): where the object really was, which only a simulator knows."""
    true_com: Array | None = None
    """(2,): where the CoM really was."""
    obstacles: tuple[tuple[Point, ...], ...] = ()
    """The corners of each obstacle on the table."""

    @property
    def seen(self) -> np.ndarray:
        """The indices of the rows in which the object was seen."""
        return np.flatnonzero(np.isfinite(self.pose).all(axis=1))


def step_lengths(path: Array) -> Array:
    """The distance (n - 1,) from each point of a path (n, 2) to the next."""
    return np.linalg.norm(np.diff(path, axis=0), axis=1)
