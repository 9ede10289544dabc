"""Finding the frame of a logged force, from the directions in which the object slid.

The force that slides an object points along the friction under it, which the poses give. A sensor that is mounted
turned, or has an axis reversed, shows as one constant angle between the two. One that turns with the tool shows as an
angle that keeps changing. A sensor's bias turns the force too, so each frame is judged by its whole least-squares cost,
with the bias fitted. Either sign of the force is as good as the other, so angles count modulo 180°.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from phys2real.estimation.force_model import ALIKE_WINDOWS, Windows, fit_force, scatter_of
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length, rotate

LEAST_TURN = math.radians(15)
"""A smaller angle is let be. It may be the model's own error, and it changes the weight by less than 4%."""
_LEAST_GAIN = ALIKE_WINDOWS * 2.0**2 / 2
"""Another frame is believed only if it lowers the cost by this much, which is two standard deviations."""
_COST_OF_A_DIRECTION = 0.1
_COST_FACTOR = 1.3
"""Fitting the force's direction as well as its size may add so much to the cost for each window with sliding, and,
as a noisy sensor errs in both, multiply it by this."""
_MOST_SCATTER = math.radians(15)
"""Forces that stray from the friction by less than this are never refused in the base frame."""
_MOST_SCATTER_IF_CORRECTED = math.radians(10)
"""Another frame must fit as well as this. A sensor that is not in the base frame may well turn with the tool."""


class ForceFrame(NamedTuple):
    """How a log's force differs from one in the base frame."""

    turn: float = 0.0
    """It points this far anticlockwise from the friction, after any mirroring is undone [rad]."""
    is_mirrored: bool = False
    """Whether one axis is reversed, or the two are swapped."""
    is_fixed: bool = True
    """False if no one frame explains it."""

    def to_base(self, windows: Windows) -> Windows:
        """The windows with their force in the base frame, up to its sign. A magnitude is the same in any frame."""
        if not windows.is_vector:
            return windows
        unmirrored = windows.force * (1, -1 if self.is_mirrored else 1)
        return windows._replace(force=rotate(unmirrored, np.array(-self.turn)))


class _FreeFit(NamedTuple):
    """One episode's force, fitted with no assumption about its direction."""

    unbiased: Windows
    """The episode with the fitted bias taken off its force."""
    errors: Array
    """The likely error of the force in each window [N]."""
    cost: float


def _fit_freely(windows: Windows) -> _FreeFit:
    """Fit the bias to the force where the rod is clear, and to the force's size alone where the object slides."""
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
    groups = np.split(fit.fun[: 1 - len(values)], [len(friction)])  # with sliding, and with the rod clear
    errors = windows.errors(fit.x[0]) * max(1.0, *(scatter_of(group) for group in groups if len(group)))
    fit = least_squares(residuals, fit.x, loss="soft_l1", args=(errors,), max_nfev=40)
    return _FreeFit(windows._replace(force=unbiased(fit.x)), errors, fit.cost)


def _best_turned_frame(fits: Sequence[_FreeFit], is_mirrored: bool) -> ForceFrame:
    """The frame of this handedness whose angle lines the forces up best with the friction."""
    unmirror = ForceFrame(is_mirrored=is_mirrored).to_base
    products = [_relative_to_friction(unmirror(fit.unbiased)).sum() for fit in fits]
    # Squaring doubles the angle, so that episodes with opposite signs agree.
    return ForceFrame(float(np.angle(np.square(products).sum())) / 2, is_mirrored)


def _relative_to_friction(windows: Windows) -> np.ndarray:
    """Each window's force as a complex number whose angle is that from the friction. It is 0 where the rod is clear."""
    return (windows.force @ (1, 1j)) * (windows.friction @ (1, -1j))


def _scatter(episodes: Iterable[Windows]) -> float:
    """The typical angle between the forces and the friction, with the sign that suits each episode [rad]."""
    forces = list(map(_relative_to_friction, episodes))
    along = sum(abs(force.real.sum()) for force in forces)
    return math.acos(min(along / (sum(np.abs(force).sum() for force in forces) + 1e-12), 1.0))


def find_force_frame(episodes: Sequence[Windows]) -> ForceFrame:
    """The frame that the forces of some episodes are in. It is the base frame unless they clearly deny that."""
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

    # A force of the wrong size raises the cost too, as when the rod stops within a window. So a force is refused only
    # if its direction scatters, both with the fitted bias and without it.
    usual_cost = sum(_COST_FACTOR * fit.cost + _COST_OF_A_DIRECTION * fit.unbiased.slides.sum() for fit in fits)
    scatter = min(_scatter(map(best.to_base, each)) for each in (episodes, [fit.unbiased for fit in fits]))
    if best == base:
        is_fixed = scatter < _MOST_SCATTER or costs[base] < usual_cost + _LEAST_GAIN
    else:
        is_fixed = scatter < _MOST_SCATTER_IF_CORRECTED
    return best if is_fixed else ForceFrame(is_fixed=False)
