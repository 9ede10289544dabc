"""Estimating an object's mass times its friction on the table, from the force on the pusher.

Mass and table friction cancel out of quasi-static motion, but their product sets the force:

    force = μ m g * friction(twist) + bias(position, heading)

`friction` is the force on the limit surface for the object's measured twist, scaled to 1 for a straight slide. The bias
is there because an arm's own estimate of force is off by about 2 N, depending on its posture and its direction of
travel. It is a smooth field over the table, fitted for each episode. The moments when the pusher is clear of the object
determine it best, so a log should include some.

The force should be in the robot's base frame, with either sign. That is checked against the direction of sliding. A
sensor that is mounted turned, or has an axis reversed, shows as one constant angle, and is corrected. One that turns
with the tool shows as an angle that keeps changing, and gives no weight. The check is weak if the sliding force is no
larger than the bias. A log with only the force's magnitude serves too, less well.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.constants import g as GRAVITY
from scipy.optimize import OptimizeResult, least_squares
from scipy.spatial.distance import cdist

from phys2real.core.episode import Episode
from phys2real.estimation.pushes import proximity_in_chunks
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, rotate, to_base_frame, to_object_frame
from phys2real.objects.feet import Mechanics
from phys2real.objects.model import PushObject

_FORCE_NOISE = 0.15
"""The noise in the mean force of a window [N]."""
ALIKE_WINDOWS = 2
"""The number of consecutive windows whose errors are correlated, and which count as one measurement."""


class ForceWindows(NamedTuple):
    """Means over the n windows of an episode in which the object surely slid, or the pusher was surely clear of it."""

    force: Array
    """(n, 2): the measured force; or (n, 1), its magnitude [N]."""
    friction: Array
    """(n, 2): the force that the object's motion takes, as a share of the force for a straight slide."""
    friction_error: Array
    """(n,): the standard deviation of `friction`. It is zero where the pusher is clear of the object."""
    bias_terms: Array
    """(n, k): basis functions for the sensor's bias on each axis [N]. Their weights have a standard normal prior."""

    @property
    def is_vector(self) -> bool:
        return self.force.shape[1] == 2

    @property
    def slides(self) -> np.ndarray:
        """(n,): whether the object slid."""
        return self.friction_error > 0

    def errors(self, sliding_force: float) -> Array:
        """The standard deviation (n,) of the modelled force, if a straight slide takes `sliding_force` [N]."""
        return np.hypot(_FORCE_NOISE, sliding_force * self.friction_error)


def scatter_of(residuals: Array) -> float:
    """A robust standard deviation of residuals about zero, from their median absolute value."""
    return float(1.48 * np.median(np.abs(residuals)))


def fit_force(windows: ForceWindows, errors: Array, start: Array | None = None) -> OptimizeResult:
    """Fit the model by robust least squares. A magnitude also has a vertical bias.

    Args:
        windows: The episode, with its force in the base frame and of either sign.
        errors: (n,): the likely error of the force in each window [N].
        start: The unknowns `x` of an earlier fit, to begin from.

    Returns:
        SciPy's result. `x[0]` is the signed force for sliding straight [N], and the rest weigh the `bias_terms`.
    """
    terms = windows.bias_terms.shape[1]

    def residuals(values: Array) -> Array:
        force = windows.bias_terms @ values[1:].reshape(terms, -1)
        force[:, :2] += values[0] * windows.friction
        misses = (force if windows.is_vector else length(force)[:, None]) - windows.force
        return np.append(misses / errors[:, None], values[1:])

    if start is None:
        weights = np.full(terms * (3 - windows.is_vector), 0.01)  # the magnitude has no slope at zero
        start = np.append(np.median(length(windows.force)[windows.slides]), weights)
    return least_squares(residuals, start, loss="soft_l1", max_nfev=40)


LEAST_TURN = math.radians(15)
"""A smaller rotation of the force is not corrected. It may be model error, and it changes the weight by under 4%."""
_LEAST_GAIN = ALIKE_WINDOWS * 2.0**2 / 2
"""Another frame is accepted only if it lowers the cost by this much, which is two standard deviations."""
_COST_OF_A_DIRECTION = 0.1
_COST_FACTOR = 1.3
"""How much fitting the force's direction as well as its size may raise the cost: a sum for each window, and a factor.
"""
_MOST_SCATTER = math.radians(15)
"""A force that is within this angle of the modelled friction is always accepted as being in the base frame."""
_MOST_SCATTER_IF_CORRECTED = math.radians(10)
"""The same for a corrected frame. It is stricter, since a sensor in another frame may well turn with the tool."""


class ForceFrame(NamedTuple):
    """The frame of a logged force, relative to the robot's base frame."""

    turn: float = 0.0
    """The force's anticlockwise rotation, after any mirroring is undone, and modulo 180° [rad]."""
    is_mirrored: bool = False
    """Whether one axis is reversed, or the two are swapped."""
    is_fixed: bool = True
    """False if no constant frame explains the force."""

    def to_base(self, windows: ForceWindows) -> ForceWindows:
        """The windows with their force in the base frame, up to its sign. A magnitude is the same in any frame."""
        if not windows.is_vector:
            return windows
        unmirrored = windows.force * (1, -1 if self.is_mirrored else 1)
        return windows._replace(force=rotate(unmirrored, np.array(-self.turn)))


class _FreeFit(NamedTuple):
    """One episode's force, fitted with no assumption about its direction."""

    unbiased: ForceWindows
    """The episode with the fitted bias taken off its force."""
    errors: Array
    """The standard deviation of the force in each window [N]."""
    cost: float


def _fit_freely(windows: ForceWindows) -> _FreeFit:
    """Fit the bias to the force where the pusher is clear, and to the force's size alone where the object slides."""
    slides = windows.slides
    friction = windows.friction[slides]

    def unbiased(values: Array) -> Array:
        return windows.force - windows.bias_terms @ values[1:].reshape(-1, 2)

    def residuals(values: Array, errors: Array) -> Array:
        force = unbiased(values)
        size_misses = (length(force[slides]) - values[0] * length(friction)) / errors[slides]
        return np.concatenate([size_misses, (force / errors[:, None])[~slides].ravel(), values[1:]])

    values = np.append(np.median(length(windows.force[slides])), np.zeros(2 * windows.bias_terms.shape[1]))
    errors = windows.errors(values[0])
    fit = least_squares(residuals, values, loss="soft_l1", args=(errors,), max_nfev=40)
    # A noisy sensor fits no frame well, so its errors are taken to be as large as this fit finds them.
    groups = np.split(fit.fun[: 1 - len(values)], [len(friction)])  # with sliding, and with the pusher clear
    errors = windows.errors(fit.x[0]) * max(1.0, *(scatter_of(group) for group in groups if len(group)))
    fit = least_squares(residuals, fit.x, loss="soft_l1", args=(errors,), max_nfev=40)
    return _FreeFit(windows._replace(force=unbiased(fit.x)), errors, fit.cost)


def _best_turned_frame(fits: Sequence[_FreeFit], is_mirrored: bool) -> ForceFrame:
    """The frame of this handedness whose angle lines the forces up best with the friction."""
    unmirror = ForceFrame(is_mirrored=is_mirrored).to_base
    products = [_relative_to_friction(unmirror(fit.unbiased)).sum() for fit in fits]
    # Squaring doubles the angle, so that episodes with opposite signs agree.
    return ForceFrame(float(np.angle(np.square(products).sum())) / 2, is_mirrored)


def _relative_to_friction(windows: ForceWindows) -> np.ndarray:
    """Each window's force as a complex number whose angle is that from the friction. It is 0 out of contact."""
    return (windows.force @ (1, 1j)) * (windows.friction @ (1, -1j))


def _scatter(episodes: Iterable[ForceWindows]) -> float:
    """The typical angle between the forces and the friction, with the sign that suits each episode [rad]."""
    forces = list(map(_relative_to_friction, episodes))
    along = sum(abs(force.real.sum()) for force in forces)
    return math.acos(min(along / (sum(np.abs(force).sum() for force in forces) + 1e-12), 1.0))


def find_force_frame(episodes: Sequence[ForceWindows]) -> ForceFrame:
    """Find the frame that the episodes' forces are in. It is the base frame unless another fits clearly better.

    The bias rotates the force too, so each frame is judged by its whole least-squares cost with the bias fitted.
    """
    episodes = [windows for windows in episodes if windows.is_vector]
    fits = list(map(_fit_freely, episodes))
    base, turned, mirrored = ForceFrame(), _best_turned_frame(fits, False), _best_turned_frame(fits, True)
    costs = {
        frame: sum(fit_force(frame.to_base(each), fit.errors).cost for each, fit in zip(episodes, fits, strict=True))
        for frame in (base, turned, mirrored)
    }
    best = base
    if costs[mirrored] < min(costs[base], costs[turned]) - _LEAST_GAIN:
        best = mirrored
    elif costs[turned] < costs[base] - _LEAST_GAIN and abs(turned.turn) > LEAST_TURN:
        best = turned

    # A force of the wrong size raises the cost too, as when the pusher stops within a window. So a force is refused
    # only if its direction scatters, both with the fitted bias and without it.
    usual_cost = sum(_COST_FACTOR * fit.cost + _COST_OF_A_DIRECTION * fit.unbiased.slides.sum() for fit in fits)
    scatter = min(_scatter(map(best.to_base, each)) for each in (episodes, [fit.unbiased for fit in fits]))
    if best == base:
        is_fixed = scatter < _MOST_SCATTER or costs[base] < usual_cost + _LEAST_GAIN
    else:
        is_fixed = scatter < _MOST_SCATTER_IF_CORRECTED
    return best if is_fixed else ForceFrame(is_fixed=False)


WINDOW = 0.2
"""The length of a window, over which forces and motions are averaged [s]."""
LEAST_WINDOWS = 8
"""An episode is used only if the object slides in this many windows."""
MOST_WINDOWS = 400
MOST_EPISODES = 40
"""The most windows of each kind in an episode, and the most episodes, that are used."""
LEAST_ERROR = 0.05
"""The result's systematic error, as a share. The pusher also presses the object down or lifts it, and the feet are
inexact.
"""
SURE_SHARE = 0.2
"""A result whose sigma is more than this share of it is not reported."""
_SLIDING_SPEED = 0.025
"""The object slid throughout a window if it was this fast in it, and half as fast in both neighbours [m/s]."""
_CLEAR = 0.004
"""The pusher is clear of the object at this distance from the outline [m]."""
_BIAS = 2.0
_BIAS_REACH = 0.2
_BIAS_TERMS = 12
"""The Gaussian process prior on the bias: its standard deviation [N], length scale [m] and number of basis functions.
"""
_JOINT_FRICTION = 0.5
"""The prior on the part of the bias that follows the pusher's heading, which joint friction causes [N]."""
_FRICTION_ERRORS = (0.1, 0.3)
"""`ForceWindows.friction_error` in a straight slide, and in a pure spin."""


class Weighing(NamedTuple):
    """Mass times the coefficient of friction [kg]."""

    mean: float
    sigma: float
    frame: ForceFrame
    """The frame that the force was found to be in. The mean is valid only if that frame `is_fixed`."""

    @property
    def is_sure(self) -> bool:
        return self.sigma < SURE_SHARE * self.mean


def _friction(mechanics: Mechanics, velocity: Array, spin: Array) -> Array:
    """`ForceWindows.friction` for the centre of friction's velocities (n, 2) and spins (n,), in the object's frame."""
    *lengths, load = mechanics.feet[0].T
    x, y, patch = mechanics.support_radius[0] * np.array(lengths)
    at_feet = velocity[:, None] + spin[:, None, None] * np.column_stack([-y, x])
    speeds = np.hypot(length(at_feet), spin[:, None] * patch)
    return np.vecmat(load / speeds, at_feet)


def _bias_terms(places: Array, velocities: Array) -> Array:
    """Basis functions (n, k): the leading eigenfunctions of the prior at the pusher's positions, and its heading."""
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


def _force_windows(
    episode: Episode, obj: PushObject, pusher_radius: float, mechanics: Mechanics, latency: float
) -> ForceWindows | None:
    """The windows in which the object surely slid, or the pusher was surely clear of it."""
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
    speed = np.hypot(length(velocity), obj.gyration_radius * spin)
    around = np.pad(speed, 1, "edge")
    slides = is_known & (speed > _SLIDING_SPEED) & (np.minimum(around[:-2], around[2:]) > _SLIDING_SPEED / 2)
    gaps = proximity_in_chunks(obj.outline, to_object_frame(rod, pose)).distance - pusher_radius
    is_clear = is_known & (np.minimum(gaps[:-1], gaps[1:]) > _CLEAR) & (speed < _SLIDING_SPEED)
    if np.count_nonzero(slides) < LEAST_WINDOWS:
        return None
    used = np.sort(np.r_[np.flatnonzero(slides)[:MOST_WINDOWS], np.flatnonzero(is_clear)[:MOST_WINDOWS]])

    heading = (pose[1:, 2] + pose[:-1, 2]) / 2
    friction = rotate(_friction(mechanics, rotate(velocity, -heading), spin), heading)
    friction_error = np.interp(obj.gyration_radius * np.abs(spin) / speed, (0, 1), _FRICTION_ERRORS)
    bias_terms = _bias_terms((rod[1:] + rod[:-1])[used] / 2, np.diff(rod, axis=0)[used] / period)
    return ForceWindows(force[used], (friction * slides[:, None])[used], (friction_error * slides)[used], bias_terms)


def _weigh_episode(windows: ForceWindows) -> tuple[float, float]:
    """The mean and sigma of mass times friction in one episode [kg]. The force may have either sign."""
    fit = fit_force(windows, windows.errors(float(np.median(length(windows.force)[windows.slides]))))
    fit = fit_force(windows, windows.errors(fit.x[0]), fit.x)
    scatter = max(scatter_of(fit.fun[: windows.force.size]), 0.6)
    sigma = scatter * np.sqrt(ALIKE_WINDOWS * np.linalg.pinv(fit.jac.T @ fit.jac)[0, 0])
    return abs(fit.x[0]) / GRAVITY, sigma / GRAVITY


def weigh(
    episodes: Sequence[Episode], obj: PushObject, pusher_radius: float, mechanics: Mechanics, latency: float
) -> Weighing | None:
    """Estimate mass times friction in each episode, and combine the results by inverse-variance weighting.

    Args:
        episodes: Logged trials. Those with no force, or with too little sliding, are skipped.
        obj: The object that was pushed.
        pusher_radius: The pusher's radius [m].
        mechanics: One row, whose centre of mass and feet give the limit surface.
        latency: The pose latency [s].

    Returns:
        The estimate, or None if no episode could be used.
    """
    usable = (
        windows
        for each in episodes
        if (windows := _force_windows(each, obj, pusher_radius, mechanics, latency)) is not None
    )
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
