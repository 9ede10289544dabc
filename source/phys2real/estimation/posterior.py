"""The distribution of the centre of mass (CoM): what the pushes say, times a prior that may be wrong."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_normal

from phys2real.core.belief import Belief
from phys2real.estimation.hypotheses import Model
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import is_inside_convex
from phys2real.geometry.poses import polar

PRIOR_IS_RIGHT = 0.85
"""The probability, before any push, that the prior is as good as it claims."""
PRIOR_IS_TOO_SURE = 0.12
"""The probability that its sigma should be `TOO_SURE` times as large."""
PRIOR_IS_WILD = 0.03
"""The probability that it says nothing, so that the CoM could be anywhere over the support."""
TOO_SURE = 2.5
_OFF_THE_SUPPORT = 1e-3
"""How much less likely a CoM is beyond the support's hull."""
_MOST_FLATTENING = 3.0


def _spiral(count: int) -> Array:
    """Evenly spread points (count, 2) with the mean and the covariance of a standard normal."""
    ranks = np.arange(count) + 0.5
    points = polar(np.sqrt(-2 * np.log(ranks / count)), ranks * np.pi * (3 - np.sqrt(5)))
    points -= points.mean(axis=0)
    return points @ np.linalg.inv(np.linalg.cholesky(points.T @ points / count)).T


_POINTS = _spiral(48)


class Mixture(NamedTuple):
    """Gaussians over the CoM, in the object's frame [m]."""

    log_weights: Array
    """(n,)"""
    means: Array
    """(n, 2)"""
    covariances: Array
    """(n, 2, 2)"""

    def times_gaussian(self, mean: Array, sigma: Array, probability: float) -> "Mixture":
        """The product with a prior of this `mean` and `sigma` (2,), which holds with this `probability`."""
        variance = np.diag(np.square(sigma))
        precisions = np.linalg.inv(self.covariances + variance)
        innovations = mean - self.means
        pulls = np.matvec(precisions, innovations)
        log_density = (np.linalg.slogdet(precisions).logabsdet - np.vecdot(innovations, pulls)) / 2 - np.log(2 * np.pi)
        return Mixture(
            log_weights=self.log_weights + np.log(probability) + log_density,
            means=self.means + np.matvec(self.covariances, pulls),
            covariances=self.covariances @ precisions @ variance,
        )


@dataclass(frozen=True)
class Posterior:
    """A mixture, with the model's own prior divided out and cut to the support. Its first third trusts the prior."""

    model: Model
    mixture: Mixture

    @classmethod
    def of(cls, model: Model, learned: Mixture, prior: Belief) -> "Posterior":
        """`learned` is what the pushes say under the model's own prior."""
        mean = np.array(prior.mean)
        sigma = np.clip(prior.sigma, 1e-6, 10.0)
        parts = (
            learned.times_gaussian(mean, sigma, PRIOR_IS_RIGHT),
            learned.times_gaussian(mean, TOO_SURE * sigma, PRIOR_IS_TOO_SURE),
            learned._replace(log_weights=learned.log_weights + np.log(PRIOR_IS_WILD / model.hull_area)),
        )
        return cls(model, Mixture(*map(np.concatenate, zip(*parts, strict=True))))

    def _flattening(self, points: Array) -> Array:
        """The factors (...) at points (..., 2) that turn the model's prior into one that is flat over the support."""
        sigmas = (points - self.model.middle) @ np.linalg.inv(self.model.com_scale).T
        is_supported = is_inside_convex(self.model.hull, points)
        factors = np.exp(np.minimum(np.vecdot(sigmas, sigmas) / 2, _MOST_FLATTENING))
        return np.where(is_supported, factors, _OFF_THE_SUPPORT)

    def _samples(self) -> tuple[Array, Array]:
        """Points (Gaussians, k, 2), and their weights (Gaussians, k), which are not normalised."""
        log_weights, means, covariances = self.mixture
        points = means[:, None] + _POINTS @ np.linalg.cholesky(covariances).mT
        return points, softmax(log_weights)[:, None] * self._flattening(points) / len(_POINTS)

    def summary(self) -> tuple[Array, Array, float]:
        """The mean and the sigma (2,), and the probability that the prior is wrong."""
        points, weights = self._samples()
        weights /= weights.sum()
        mean = np.tensordot(weights, points)
        sigma = np.sqrt(np.tensordot(weights, np.square(points - mean)))
        return mean, sigma, float(weights[len(weights) // 3 :].sum())

    def density(self, points: Array) -> Array:
        """The probability density (k,) [1/m²] at points (k, 2)."""
        log_weights, means, covariances = self.mixture
        gaussians = zip(means, covariances, strict=True)
        densities = [multivariate_normal.pdf(points, mean, covariance) for mean, covariance in gaussians]
        _, weights = self._samples()
        return softmax(log_weights) @ densities * self._flattening(points) / weights.sum()
