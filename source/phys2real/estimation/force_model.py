"""The force on the rod as the table's friction plus a sensor's bias, and fitting that to one episode."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, least_squares

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import length

_FORCE_NOISE = 0.15
"""The noise in the mean force of a window [N]."""
ALIKE_WINDOWS = 2
"""So many windows in a row err alike."""


class Windows(NamedTuple):
    """The n short stretches of an episode in which the object surely slid, or the rod was surely clear of it."""

    force: Array
    """(n, 2), or its magnitude (n, 1) [N]."""
    friction: Array
    """(n, 2): the force that it takes to move the object so, as a share of that for sliding straight."""
    friction_error: Array
    """(n,): the likely error of that. It is zero where the rod is clear."""
    bias_terms: Array
    """(n, k): the bias on each axis is a sum of these, with weights of about one [N]."""

    @property
    def is_vector(self) -> bool:
        return self.force.shape[1] == 2

    @property
    def slides(self) -> np.ndarray:
        """(n,): whether the object slid."""
        return self.friction_error > 0

    def errors(self, sliding_force: float) -> Array:
        """The likely error (n,) of the modelled force, if sliding straight takes `sliding_force` [N]."""
        return np.hypot(_FORCE_NOISE, sliding_force * self.friction_error)


def scatter_of(residuals: Array) -> float:
    """A robust standard deviation of residuals about zero."""
    return float(1.48 * np.median(np.abs(residuals)))


def fit_force(windows: Windows, errors: Array, start: Array | None = None) -> OptimizeResult:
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
