"""Turning push logs into demonstrations: the object's pose, the pusher and its target at each control step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Tolerance, within

LEAST_DEMONSTRATIONS = 10
MAX_STEPS = 2_000_000
"""The most control steps in all the demonstrations together."""
LEAST_MOTION: Tolerance = (0.01, 0.1)
"""An episode in which the object stays this near its start demonstrates nothing [m, rad]."""
_AT_REST: Tolerance = (0.004, 0.04)
_STEPS_AT_REST = 8
"""An episode is cut this many steps after the object has come to rest for good."""


class Demonstration(NamedTuple):
    """One episode. Each array has a row for each control step, and is in the robot's base frame [m, rad]."""

    pose: Array
    """The object's pose (n, 3)."""
    rod: Array
    """The pusher's position (n, 2)."""
    target: Array
    """The target (n, 2) to which the pusher was then sent."""


def demonstrations_of(episodes: Sequence[Episode], period: float) -> list[Demonstration]:
    """Resample the episodes in which the object moves, at one step every `period` [s]. Too few raise `InputError`."""
    if sum(episode.t[-1] - episode.t[0] for episode in episodes) / period > MAX_STEPS:
        raise InputError(f"The logs last more than {MAX_STEPS:,} control steps. Give fewer.")
    found = [_at_steps(episode, period) for episode in episodes if len(episode.seen) > 1]
    moving = [_until_at_rest(each) for each in found if not within(each.pose, each.pose[0], LEAST_MOTION).all()]
    if len(moving) >= LEAST_DEMONSTRATIONS:
        return moving
    counted = f"The logs hold {len(episodes)} episode(s)"
    if len(moving) < len(episodes):
        counted += f", and the object moves in {f'only {len(moving)}' if moving else 'none'} of them"
    raise InputError(f"{counted}. Give at least {LEAST_DEMONSTRATIONS} that reach a goal; 100 is usual.")


def _at_steps(episode: Episode, period: float) -> Demonstration:
    """Resample an episode. Where it has no targets, the pusher's position one period later is used instead."""
    seen = episode.seen
    t = np.arange(episode.t[seen[0]], episode.t[seen[-1]] + period / 100, period)
    poses = np.column_stack([episode.pose[seen, :2], np.unwrap(episode.pose[seen, 2])])
    target = _interpolated(t + period, episode.t, episode.rod)
    if episode.target is not None:
        # If the log's rate is above the policy's, the new target has been logged a tenth of a period later.
        logged = episode.target[np.searchsorted(episode.t, t + period / 10, side="right") - 1]
        target = np.where(np.isfinite(logged), logged, target)
    return Demonstration(_interpolated(t, episode.t[seen], poses), _interpolated(t, episode.t, episode.rod), target)


def _interpolated(at: Array, t: Array, values: Array) -> Array:
    return np.column_stack([np.interp(at, t, column) for column in values.T])


def _until_at_rest(demonstration: Demonstration) -> Demonstration:
    last_away = np.flatnonzero(~within(demonstration.pose, demonstration.pose[-1], _AT_REST)).max(initial=0)
    return Demonstration(*(values[: last_away + 1 + _STEPS_AT_REST] for values in demonstration))
