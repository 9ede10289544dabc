"""An object's mass times the table's friction, from the force on the rod.

An arm's estimate of that force is off by some newtons, in a way that changes with its posture and its direction of
travel. So the bias is fitted too, for each episode, from the moments with and without contact.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.constants import g as GRAVITY
from scipy.optimize import least_squares

from phys2real.dynamics.feet import Mechanics
from phys2real.episodes.episode import Episode
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, rotate, to_base_frame, wrap

WINDOW = 0.2
"""Forces and motions are averaged over this long [s]."""
LEAST_WINDOWS = 8
MOST_WINDOWS = 1500
"""Of one episode, no more are used."""
MOST_EPISODES = 40
LEAST_ERROR = 0.05
"""The share that stays uncertain: the rod also presses the object down or lifts it, and the feet are not exact."""
SURE_SHARE = 0.2
"""With a larger sigma than this share, the force does not tell."""
_SLIDING_SPEED = 0.025
_RESTING_SPEED = 0.012
"""Between these two speeds [m/s], it is not clear that the object slid throughout a window."""
_BIAS = 2.0
"""The usual size of the bias [N]. It changes by about as much over `_BIAS_REACH` [m]."""
_BIAS_REACH = 0.15
_FORCE_NOISE = 0.3
_ALIKE_WINDOWS = 4
"""So many windows in a row err alike."""


class Weighing(NamedTuple):
    """Mass times the coefficient of friction [kg]."""

    mean: float
    sigma: float

    @property
    def is_sure(self) -> bool:
        return self.sigma < SURE_SHARE * self.mean


class _Windows(NamedTuple):
    force: Array
    """(n, 2), or its magnitude (n, 1) [N]."""
    friction: Array
    """(n, 2): the force that it takes to move the object so, as a share of that for sliding straight."""
    bias_terms: Array
    """(n, k): the bias on each axis is a sum of these, with weights of about one [N]."""


def _friction(mechanics: Mechanics, velocity: Array, spin: Array) -> Array:
    """For the velocities (n, 2) of the centre of friction, in the object's frame, and the rates of turn (n,)."""
    x, y, patch, load = (mechanics.feet[0] * [*[mechanics.support_radius[0]] * 3, 1]).T
    at_feet = velocity[:, None] + spin[:, None, None] * np.column_stack([-y, x])
    speeds = np.hypot(length(at_feet), spin[:, None] * patch)
    return np.vecmat(load / speeds, at_feet)


def _windows(episode: Episode, mechanics: Mechanics, size: float, latency: float) -> _Windows | None:
    """The windows in which the object surely slid or surely lay still. `size` is its radius of gyration [m]."""
    seen = episode.seen
    if episode.force is None or len(seen) < 2:
        return None
    t = np.maximum.accumulate(episode.t)
    period = max(WINDOW, float(np.median(np.diff(t[seen]))))
    edges = t[0] + period * np.arange(min(int((t[-1] - t[0]) / period), MOST_WINDOWS) + 1)
    has_force = np.isfinite(episode.force).all(axis=1)
    window = np.searchsorted(edges, t[has_force] - 1e-6) - 1
    is_inside = (window >= 0) & (window < len(edges) - 1)
    counts = np.bincount(window[is_inside], minlength=len(edges) - 1)
    sums = [np.bincount(window[is_inside], part[is_inside], len(counts)) for part in episode.force[has_force].T]
    force = np.column_stack(sums) / counts.clip(min=1)[:, None]

    poses = episode.pose[seen]
    poses[:, 2] = np.unwrap(poses[:, 2])
    pose = np.column_stack([np.interp(edges + latency, t[seen], part) for part in poses.T])
    rod = np.column_stack([np.interp(edges, t, part) for part in episode.rod.T])
    yaw = (pose[1:, 2] + pose[:-1, 2]) / 2
    velocity = np.diff(to_base_frame(mechanics.com[0], pose), axis=0) / period
    spin = wrap(np.diff(pose[:, 2])) / period
    speed = np.hypot(length(velocity), size * spin)
    friction = rotate(_friction(mechanics, rotate(velocity, -yaw), spin), yaw)

    around = np.pad(speed, 1, "edge")
    slides = (speed > _SLIDING_SPEED) & (np.minimum(around[:-2], around[2:]) > _RESTING_SPEED)
    rod_velocity = np.diff(rod, axis=0) / period
    # A rod that rests may lean on the object with any force that does not move it.
    is_free = (np.maximum.reduce([around[:-2], speed, around[2:]]) < _RESTING_SPEED) & (length(rod_velocity) > 0.02)
    is_seen = np.diff(np.searchsorted(t[seen], edges + 1e-6)) > 0
    used = (slides | is_free) & is_seen & (counts > 0)
    if np.count_nonzero(used & slides) < LEAST_WINDOWS:
        return None
    x, y = ((rod[1:] + rod[:-1]) / 2 - rod[1:][used].mean(axis=0)).T / _BIAS_REACH
    heading = rod_velocity / length(rod_velocity).clip(min=0.02)[:, None]
    terms = np.column_stack([np.ones_like(x), x, y, x * x / 2, x * y / 2, y * y / 2, heading / 4])
    return _Windows(force[used], (friction * slides[:, None])[used], _BIAS * terms[used])


def _weigh_episode(windows: _Windows) -> Weighing:
    """By robust least squares. The force's sign is not relied on. A magnitude also has a vertical bias."""
    is_vector = windows.force.shape[1] == 2
    terms = windows.bias_terms.shape[1]

    def misses(values: Array) -> Array:
        force = windows.bias_terms @ values[1:].reshape(terms, -1)
        force[:, :2] += values[0] * windows.friction
        return ((force if is_vector else length(force)[:, None]) - windows.force).ravel()

    def residuals(values: Array) -> Array:
        return np.append(misses(values) / _FORCE_NOISE, values[1:])

    first_bias = np.full(terms * (2 if is_vector else 3), 0.01)
    fit = least_squares(residuals, np.append(length(windows.force).max(), first_bias), loss="soft_l1")
    scatter = max(1.48 * np.median(np.abs(misses(fit.x))) / _FORCE_NOISE, 0.3)
    sigma = scatter * np.sqrt(_ALIKE_WINDOWS * np.linalg.pinv(fit.jac.T @ fit.jac)[0, 0])
    return Weighing(abs(fit.x[0]) / GRAVITY, sigma / GRAVITY)


def weigh(episodes: Sequence[Episode], mechanics: Mechanics, size: float, latency: float) -> Weighing | None:
    """None if no episode has the force during enough sliding.

    `mechanics` has one row, `size` is the object's radius of gyration [m], and `latency` the age of a pose [s].
    """
    usable = (windows for each in episodes if (windows := _windows(each, mechanics, size, latency)) is not None)
    found = [_weigh_episode(windows) for windows in itertools.islice(usable, MOST_EPISODES)]
    if not found:
        return None
    means, sigmas = np.transpose(found)
    weights = 1 / (sigmas**2 + (LEAST_ERROR * np.median(means)) ** 2 + 1e-12)
    mean = np.average(means, weights=weights)
    own_sigma = np.sqrt(weights**2 @ sigmas**2) / weights.sum()
    disagreement = np.sqrt(np.average(np.square(means - mean), weights=weights) / len(means))
    return Weighing(float(mean), float(np.hypot(max(own_sigma, disagreement), LEAST_ERROR * mean)))
