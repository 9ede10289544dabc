"""Keeping the rod still once the object is at its goal, however noisy the tracker."""

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Tolerance, length, wrap

ENTERING_SHARE = 0.7
LEAVING_SHARE = 0.85
"""The hold begins when one pose is within the first share of the tolerance, and ends when their mean is surely beyond
the second."""
AVERAGED_POSES = 8
SURE_SIGMAS = 2.5
_FAR = 4.0
"""One pose that is this many tolerances away ends the hold by itself."""
_DISPLACED = 0.004
"""A rod that is this far from its place [m] stays where it now is, since the way back may lead through the object."""


class Hold:
    """A latch for each table. While it is set, the rod's target stays where the rod is."""

    def __init__(self, tolerance: Tolerance, tables: int) -> None:
        self._tolerance = np.array(tolerance)
        self._is_set = np.zeros(tables, bool)
        self._place = np.zeros((tables, 2))
        self._errors = np.full((AVERAGED_POSES, tables, 3), np.nan)
        """The latest pose errors since it set, oldest first, and NaN before that."""

    def release(self, tables: np.ndarray) -> None:
        """End the hold on the tables in this mask (n,), as when their goals change."""
        self._is_set &= ~tables

    def apply(self, target: Array, rod: Array, pose: Array, goal: Array) -> Array:
        """The targets (n, 2), but for the tables whose object, at `pose` (n, 3), is at its `goal` (n, 3)."""
        error = pose - goal
        error[:, 2] = wrap(error[:, 2])
        self._errors = np.concatenate([self._errors[1:], error[None]])
        self._is_set &= _is_within(error, _FAR * self._tolerance) & ~self._has_strayed()
        self._errors[:, ~self._is_set] = np.nan

        sets_now = ~self._is_set & _is_within(error, ENTERING_SHARE * self._tolerance)
        is_placed_anew = sets_now | (length(rod - self._place) > _DISPLACED)
        self._place[is_placed_anew] = rod[is_placed_anew]
        self._is_set |= sets_now
        return np.where(self._is_set[:, None], self._place, target)

    def _has_strayed(self) -> np.ndarray:
        """Whether the mean error is beyond the tolerance by more than the poses' scatter explains. It takes two."""
        count = np.isfinite(self._errors[..., :1]).sum(axis=0)
        mean = np.nansum(self._errors, axis=0) / count
        squares = np.nansum((self._errors - mean) ** 2, axis=0)
        sigma = np.sqrt(squares / (count * np.maximum(count - 1, 1)))
        distance, angle = LEAVING_SHARE * self._tolerance
        allowed = distance + SURE_SIGMAS * sigma[:, :2].mean(axis=1), angle + SURE_SIGMAS * sigma[:, 2]
        return (count[:, 0] > 1) & ~_is_within(mean, allowed)


def _is_within(error: Array, tolerance: Array | tuple[Array, Array]) -> np.ndarray:
    distance, angle = tolerance
    return (length(error[:, :2]) <= distance) & (np.abs(error[:, 2]) <= angle)
