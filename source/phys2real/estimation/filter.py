"""The Bayesian filter over the centre of mass (CoM), which the methods `filter` and `probe` and `identify` use.

`GaussianSum` learns from the pushes alone. The user's prior is multiplied in only when the belief is read, so it counts
once however many updates there were, and the pushes can be tested against it.

That prior is made robust by mixing three cases: it is right as stated, its sigma is too small, or it says nothing. The
posterior probability of the last two is `ComFilter.doubt`. So the pushes overrule a prior that they contradict, and the
first push may widen the belief.

The adaptation ensemble's estimate is not fused in, because it comes from the same pushes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_normal

from phys2real.core.belief import Belief
from phys2real.core.episode import Episode
from phys2real.estimation.gaussian_sum import MODEL_ERRORS, FilterBudget, GaussianSum
from phys2real.estimation.push_model import COM, PushModel, PushParameters
from phys2real.estimation.pushes import Pushes
from phys2real.estimation.weighing import Weighing, weigh
from phys2real.geometry.arrays import Array
from phys2real.geometry.outlines import is_inside_convex
from phys2real.geometry.poses import polar
from phys2real.objects.feet import Mechanics
from phys2real.sim.kernel import try_paths

PRIOR_IS_RIGHT = 0.85
"""The probability, before any push, that the prior's sigma is right."""
PRIOR_IS_TOO_SURE = 0.12
"""The probability that the prior's sigma should be `TOO_SURE` times as large."""
PRIOR_IS_WILD = 0.03
"""The probability that the prior says nothing, so that the CoM is uniform over the support."""
TOO_SURE = 2.5
_OFF_THE_SUPPORT = 1e-3
"""The prior density of a CoM outside the support's hull, relative to one inside."""
_MOST_FLATTENING = 3.0


def _spiral(count: int) -> Array:
    """Quadrature points (count, 2) on a Fibonacci spiral, with the mean and covariance of a standard normal."""
    ranks = np.arange(count) + 0.5
    points = polar(np.sqrt(-2 * np.log(ranks / count)), ranks * np.pi * (3 - np.sqrt(5)))
    points -= points.mean(axis=0)
    return points @ np.linalg.inv(np.linalg.cholesky(points.T @ points / count)).T


_POINTS = _spiral(48)


class ComMixture(NamedTuple):
    """A mixture of n Gaussians over the CoM, in the object's frame [m]."""

    log_weights: Array
    """(n,)"""
    means: Array
    """(n, 2)"""
    covariances: Array
    """(n, 2, 2)"""

    def times_gaussian(self, mean: Array, sigma: Array, probability: float) -> "ComMixture":
        """Multiply each Gaussian by a prior. This is a Kalman update with the prior as the measurement.

        Args:
            mean: (2,): the prior's mean [m].
            sigma: (2,): its standard deviation on each axis [m].
            probability: The prior's weight in the mixture of cases.
        """
        variance = np.diag(np.square(sigma))
        precisions = np.linalg.inv(self.covariances + variance)
        innovations = mean - self.means
        pulls = np.matvec(precisions, innovations)
        log_density = (np.linalg.slogdet(precisions).logabsdet - np.vecdot(innovations, pulls)) / 2 - np.log(2 * np.pi)
        return ComMixture(
            log_weights=self.log_weights + np.log(probability) + log_density,
            means=self.means + np.matvec(self.covariances, pulls),
            covariances=self.covariances @ precisions @ variance,
        )


@dataclass(frozen=True)
class ComPosterior:
    """The posterior over the CoM, given the pushes and the user's prior.

    `mixture` has three equal parts, one for each case of the prior, and the first is the case that it is right. It
    still includes the push model's own wide prior, which `summary` and `density` replace by a uniform one over the
    support.
    """

    model: PushModel
    mixture: ComMixture

    @classmethod
    def of(cls, model: PushModel, marginal: ComMixture, prior: Belief) -> "ComPosterior":
        """Combine what the pushes say with the user's prior.

        Args:
            model: The push model, which knows the object's support.
            marginal: The CoM given the pushes, under the model's own prior.
            prior: The user's prior.
        """
        mean = np.array(prior.mean)
        sigma = np.clip(prior.sigma, 1e-6, 10.0)
        parts = (
            marginal.times_gaussian(mean, sigma, PRIOR_IS_RIGHT),
            marginal.times_gaussian(mean, TOO_SURE * sigma, PRIOR_IS_TOO_SURE),
            marginal._replace(log_weights=marginal.log_weights + np.log(PRIOR_IS_WILD / model.hull_area)),
        )
        return cls(model, ComMixture(*map(np.concatenate, zip(*parts, strict=True))))

    def _flattening(self, points: Array) -> Array:
        """Importance weights (...) at points (..., 2), from the model's Gaussian prior to a uniform one."""
        sigmas = (points - self.model.middle) @ np.linalg.inv(self.model.com_scale).T
        is_supported = is_inside_convex(self.model.hull, points)
        factors = np.exp(np.minimum(np.vecdot(sigmas, sigmas) / 2, _MOST_FLATTENING))
        return np.where(is_supported, factors, _OFF_THE_SUPPORT)

    def _samples(self) -> tuple[Array, Array]:
        """Quadrature points (Gaussians, k, 2), and their unnormalised weights (Gaussians, k)."""
        log_weights, means, covariances = self.mixture
        points = means[:, None] + _POINTS @ np.linalg.cholesky(covariances).mT
        return points, softmax(log_weights)[:, None] * self._flattening(points) / len(_POINTS)

    def summary(self) -> tuple[Array, Array, float]:
        """The CoM's mean (2,) and standard deviation (2,) [m], and the probability that the prior is wrong."""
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


ONLINE_BUDGET = FilterBudget(components=16, window=40, relinearised=5, rounds=1)
"""The budget inside the control loop."""
OFFLINE_BUDGET = FilterBudget(components=24, window=96, relinearised=96, rounds=3)
"""The budget for logs."""
LEAST_BIAS = 0.02
"""The systematic error of the CoM, which no number of pushes averages out, in radii of gyration."""
ROUGH_BIAS = 0.8
"""A further systematic error, in radii of gyration for each unit of the push model's relative error.

It is the one number that is fitted to real pushes.
"""
LEAST_SIGMA = 0.025
"""The floor of sigma, in radii of gyration.

The systematic error recurs in every trial, so a belief that becomes the next trial's prior must keep allowing for it.
"""
_MOST_AT_ONCE = 64


class ComFilter:
    """The belief about the CoM of the object in one environment.

    Args:
        model: The measurement model. Many filters may share one.
        prior: The belief before any push.
        budget: How much computation each update gets.
    """

    rough_bias = ROUGH_BIAS
    """The benchmark `filter` varies this, to fit it by leave-one-out cross-validation on real pushes."""

    def __init__(self, model: PushModel, prior: Belief, budget: FilterBudget = ONLINE_BUDGET) -> None:
        self.bank = GaussianSum(model, budget)
        self.prior = prior
        self.belief = prior
        self.doubt = 1 - PRIOR_IS_RIGHT
        """The probability that the prior is wrong. Above `CONTRADICTION`, the pushes are said to contradict it."""
        self.pushes = 0
        """The number of pushes so far."""
        self._total_slack = 0.0

    @property
    def next_batch(self) -> int:
        """The most pushes that `update` should get at once. While the belief is wide, its linearisation is poor."""
        return min(max(self.pushes // 2, 1), _MOST_AT_ONCE)

    def update(self, pushes: Pushes) -> None:
        """Update the filter, and its `belief`, with informative pushes."""
        self.bank.update(pushes)
        self.pushes += len(pushes)
        self._total_slack += float(pushes.slack.sum())
        self.read()

    def read(self) -> None:
        """Recompute `belief` and `doubt` from the Gaussian sum and the prior."""
        mean, sigma, self.doubt = self.posterior().summary()
        least = np.minimum(self.prior.sigma, LEAST_SIGMA * self.bank.model.obj.gyration_radius)
        self.belief = Belief(mean.tolist(), np.maximum(sigma, least).tolist())

    def posterior(self) -> ComPosterior:
        """The distribution of the CoM, given the pushes and the prior."""
        return ComPosterior.of(self.bank.model, self._com_marginal(), self.prior)

    def from_pushes_alone(self) -> tuple[Array, Array]:
        """The CoM's mean (2,) and standard deviation (2,) [m] without the user's prior."""
        _, means, covariances = self._com_marginal()
        weights = self.bank.weights
        mean = weights @ means
        return mean, np.sqrt(weights @ (np.square(means - mean) + np.diagonal(covariances, axis1=1, axis2=2)))

    def _com_marginal(self) -> ComMixture:
        """The Gaussian sum's marginal over the CoM, widened by the bias that no number of pushes averages out."""
        bank = self.bank
        model = bank.model
        model_variance = bank.variances[:, MODEL_ERRORS].sum(axis=1)
        slack = self._total_slack / max(self.pushes, 1)
        squared_bias = model.obj.gyration_radius**2 * (LEAST_BIAS**2 + self.rough_bias**2 * model_variance) + slack**2
        covariances = model.com_scale @ bank.components.covariance[:, COM, COM] @ model.com_scale.T
        return ComMixture(
            log_weights=np.log(bank.weights + 1e-300),
            means=model.middle + bank.components.mean[:, COM] @ model.com_scale.T,
            covariances=covariances + squared_bias[:, None, None] * np.eye(2),
        )

    def likeliest(self) -> PushParameters:
        """The parameters at the mean of the heaviest component, as one row. Other feet may fit as well."""
        best = [self.bank.weights.argmax()]
        mean, _, stances = self.bank.components
        return self.bank.model.parameters(mean[best], stances[best])

    def weigh(self, episodes: Sequence[Episode]) -> Weighing | None:
        """Estimate mass times friction from the force in these episodes, with the likeliest feet and latency."""
        model = self.bank.model
        likeliest = self.likeliest()
        return weigh(episodes, model.obj, model.pusher_radius, likeliest.mechanics, likeliest.latency.item())

    def draws(self, count: int) -> Mechanics:
        """Sample an even `count` of rows of mechanics, in antithetic pairs, without the user's prior.

        The random numbers are the same at every call.
        """
        mean, covariance, stances = self.bank.components
        quantiles = (np.arange(count // 2) + 0.5) / (count // 2)
        chosen = np.searchsorted(self.bank.weights.cumsum(), quantiles).repeat(2)
        normal = np.random.default_rng(0).normal(size=(count // 2, 1, mean.shape[1]))
        opposites = np.hstack([normal, -normal]).reshape(count, -1)
        vectors = mean[chosen] + np.matvec(np.linalg.cholesky(covariance)[chosen], opposites)
        return self.bank.model.parameters(vectors, stances[chosen]).mechanics

    def contact_parameters(self) -> dict[str, tuple[float, float]]:
        """The median and the sigma of the planar engine's `support_radius` [m], `rod_friction` and `rod_creep`."""
        mechanics = self.draws(512)
        found = {}
        for name in ("support_radius", "rod_friction", "rod_creep"):
            logs = np.log(getattr(mechanics, name))
            median = float(np.exp(logs.mean()))
            found[name] = median, median * float(logs.std())
        return found


def filter_pushes(
    model: PushModel, prior: Belief, pushes: Pushes, show: Callable[[int], None] = lambda done: None
) -> ComFilter:
    """Run a new filter over the pushes of some logs, in growing batches.

    Args:
        model: The measurement model.
        prior: The belief before any push.
        pushes: Informative pushes, best in random order.
        show: Called with the number of pushes that are done.
    """
    found = ComFilter(model, prior, OFFLINE_BUDGET)
    while found.pushes < len(pushes):
        found.update(pushes.rows(slice(found.pushes, found.pushes + found.next_batch)))
        show(found.pushes)
    return found


_DRAWS = 96


class ProbeForecast(NamedTuple):
    """What is expected of each of n candidate pushes."""

    gain: Array
    """(n,): the information gain, as the expected fall in the trace of the CoM's covariance [m²]."""
    motions: Array
    """(n, draws, 3): the object's motion under each sample of the belief."""


def forecast(estimator: ComFilter, paths: Array) -> ProbeForecast:
    """Estimate how much each candidate push would tell about the CoM.

    The paths (n, waypoints, 2), in the object's frame, are simulated on samples of the belief. With C the covariance of
    the motion with the CoM, and S that of the motion plus noise, the gain is trace(Cᵀ S⁻¹ C), as in an ensemble Kalman
    update.
    """
    bank = estimator.bank
    model = bank.model
    draws = estimator.draws(_DRAWS)
    motions = try_paths(model.outline, model.pusher_radius, paths, draws)

    in_metres = motions * model.to_metres
    mean = in_metres.mean(axis=1, keepdims=True)
    deviations = in_metres - mean
    position_noise, yaw_noise, varying, any_way = bank.weights @ bank.variances
    error = position_noise + yaw_noise + (varying + any_way) * np.square(mean).sum(axis=-1, keepdims=True)
    scatter = deviations.mT @ deviations / _DRAWS + error * np.eye(3)
    with_com = deviations.mT @ (draws.com - draws.com.mean(axis=0)) / _DRAWS
    explained = (with_com * np.linalg.solve(scatter, with_com)).sum(axis=(1, 2))
    return ProbeForecast(explained, motions)
