"""An object's mass times the table's friction, from the force on the rod.

An arm's estimate of that force is off by some newtons, in a way that changes with its posture and its direction of
travel. So the bias is fitted too, for each episode, from the moments with and without contact. A force
that is not in the base frame is turned into it first.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.constants import g as GRAVITY
from scipy.spatial.distance import cdist

from phys2real.core.episode import Episode
from phys2real.estimation.force_frame import ForceFrame, find_force_frame
from phys2real.estimation.force_model import ALIKE_WINDOWS, Windows, fit_force, scatter_of
from phys2real.estimation.hypotheses import Model
from phys2real.estimation.pushes import proximity_in_chunks
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, rotate, to_base_frame, to_object_frame
from phys2real.sim.feet import Mechanics

WINDOW = 0.2
"""Forces and motions are averaged over this long [s]."""
LEAST_WINDOWS = 8
"""An episode must have this many in which the object slides."""
MOST_WINDOWS = 400
MOST_EPISODES = 40
"""No more are used."""
LEAST_ERROR = 0.05
"""The share that stays uncertain: the rod also presses the object down or lifts it, and the feet are not exact."""
SURE_SHARE = 0.2
"""With a larger sigma than this share, the force does not tell."""
_SLIDING_SPEED = 0.025
"""An object surely slid throughout a window if it was this fast in it, and half as fast on both sides [m/s]."""
_CLEAR = 0.004
"""A rod that is this far from the outline feels nothing [m]."""
_BIAS = 2.0
_BIAS_REACH = 0.2
_BIAS_TERMS = 12
"""The bias is a smooth field of about this size [N], over this length [m], and is made of so many shapes."""
_JOINT_FRICTION = 0.5
"""The part of the bias that follows the rod's heading [N]."""
_FRICTION_ERRORS = (0.1, 0.3)
"""The error in the force that the feet give, as a share of that for sliding: in a straight slide, and in a spin."""


class Weighing(NamedTuple):
    """Mass times the coefficient of friction [kg]."""

    mean: float
    sigma: float
    frame: ForceFrame
    """The frame that the force was found to be in. Unless that `is_fixed`, the mean is not to be trusted."""

    @property
    def is_sure(self) -> bool:
        return self.sigma < SURE_SHARE * self.mean


def _friction(mechanics: Mechanics, velocity: Array, spin: Array) -> Array:
    """For the velocities (n, 2) of the centre of friction, in the object's frame, and the rates of turn (n,)."""
    *lengths, load = mechanics.feet[0].T
    x, y, patch = mechanics.support_radius[0] * np.array(lengths)
    at_feet = velocity[:, None] + spin[:, None, None] * np.column_stack([-y, x])
    speeds = np.hypot(length(at_feet), spin[:, None] * patch)
    return np.vecmat(load / speeds, at_feet)


def _bias_terms(places: Array, velocities: Array) -> Array:
    """The main shapes (n, k) of a Gaussian process over the rod's places (n, 2), and the rod's headings."""
    covariance = _BIAS**2 * (1 + np.exp(-cdist(places, places, "sqeuclidean") / (2 * _BIAS_REACH**2)))
    variances, shapes = np.linalg.eigh(covariance)
    field = (shapes * np.sqrt(variances.clip(min=0)))[:, -_BIAS_TERMS:]
    return np.hstack([field, _JOINT_FRICTION * velocities / length(velocities).clip(min=0.02)[:, None]])


def _window_means(t: Array, values: Array, edges: Array) -> Array:
    """The mean (windows, k) of those `values` (n, k) that are known, between each two `edges`, or else NaN."""
    is_known = np.isfinite(values).all(axis=1)
    bounds = np.searchsorted(t[is_known], edges + 1e-6)
    sums = np.diff(np.pad(values[is_known], ((1, 0), (0, 0))).cumsum(axis=0)[bounds], axis=0)
    counts = np.diff(bounds)[:, None]
    return np.where(counts > 0, sums / counts.clip(min=1), np.nan)


def _windows(episode: Episode, model: Model, mechanics: Mechanics, latency: float) -> Windows | None:
    """The windows in which the object surely slid, or the rod was surely clear of it."""
    seen = episode.seen
    if episode.force is None or len(seen) <= LEAST_WINDOWS:
        return None
    t = np.maximum.accumulate(episode.t)
    period = max(WINDOW, float(np.median(np.diff(t[seen]))))
    edges = t[0] + period * np.arange(min(int((t[-1] - t[0]) / period), len(t)) + 1)
    if len(edges) <= LEAST_WINDOWS:
        return None
    force = _window_means(t, episode.force, edges)
    is_known = np.isfinite(np.hstack([force, _window_means(t, episode.pose, edges)])).all(axis=1)
    x, y, yaw = episode.pose[seen].T
    pose = np.column_stack([np.interp(edges + latency, t[seen], part) for part in (x, y, np.unwrap(yaw))])
    rod = np.column_stack([np.interp(edges, t, part) for part in episode.rod.T])

    velocity = np.diff(to_base_frame(mechanics.com[0], pose), axis=0) / period
    spin = np.diff(pose[:, 2]) / period
    speed = np.hypot(length(velocity), model.obj.gyration_radius * spin)
    around = np.pad(speed, 1, "edge")
    slides = is_known & (speed > _SLIDING_SPEED) & (np.minimum(around[:-2], around[2:]) > _SLIDING_SPEED / 2)
    gaps = proximity_in_chunks(model.obj.outline, to_object_frame(rod, pose)).distance - model.rod_radius
    is_clear = is_known & (np.minimum(gaps[:-1], gaps[1:]) > _CLEAR) & (speed < _SLIDING_SPEED)
    if np.count_nonzero(slides) < LEAST_WINDOWS:
        return None
    used = np.sort(np.r_[np.flatnonzero(slides)[:MOST_WINDOWS], np.flatnonzero(is_clear)[:MOST_WINDOWS]])

    heading = (pose[1:, 2] + pose[:-1, 2]) / 2
    friction = rotate(_friction(mechanics, rotate(velocity, -heading), spin), heading)
    friction_error = np.interp(model.obj.gyration_radius * np.abs(spin) / speed, (0, 1), _FRICTION_ERRORS)
    bias_terms = _bias_terms((rod[1:] + rod[:-1])[used] / 2, np.diff(rod, axis=0)[used] / period)
    return Windows(force[used], (friction * slides[:, None])[used], (friction_error * slides)[used], bias_terms)


def _weigh_episode(windows: Windows) -> tuple[float, float]:
    """The mean and sigma of mass times friction [kg]. The force's sign is not relied on."""
    fit = fit_force(windows, windows.errors(float(np.median(length(windows.force)[windows.slides]))))
    fit = fit_force(windows, windows.errors(fit.x[0]), fit.x)
    scatter = max(scatter_of(fit.fun[: windows.force.size]), 0.6)
    sigma = scatter * np.sqrt(ALIKE_WINDOWS * np.linalg.pinv(fit.jac.T @ fit.jac)[0, 0])
    return abs(fit.x[0]) / GRAVITY, sigma / GRAVITY


def weigh(episodes: Sequence[Episode], model: Model, mechanics: Mechanics, latency: float) -> Weighing | None:
    """None if no episode has the force during enough sliding. `mechanics` has one row. Poses are `latency` late [s]."""
    usable = (windows for each in episodes if (windows := _windows(each, model, mechanics, latency)) is not None)
    used = list(itertools.islice(usable, MOST_EPISODES))
    if not used:
        return None
    frame = find_force_frame(used)
    means, sigmas = np.transpose([_weigh_episode(frame.to_base(windows)) for windows in used])
    weights = 1 / (sigmas**2 + (LEAST_ERROR * np.median(means)) ** 2 + 1e-12)
    mean = np.average(means, weights=weights)
    own_sigma = np.sqrt(weights**2 @ sigmas**2) / weights.sum()
    disagreement = np.sqrt(np.average(np.square(means - mean), weights=weights) / len(means))
    return Weighing(float(mean), float(np.hypot(max(own_sigma, disagreement), LEAST_ERROR * mean)), frame)
