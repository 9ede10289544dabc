"""The distribution of the centre of mass (CoM): what the pushes say, times a prior that may be wrong.

A Bayesian filter over the centre of mass (CoM), with the planar engine as its likelihood.

Its bank follows the pushes alone. The prior is multiplied in only when the belief is read, so it counts once, and the
pushes can be set against it.

How much a push that is yet to be made would tell of the centre of mass (CoM).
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


class ComMixture(NamedTuple):
    """Gaussians over the CoM, in the object's frame [m]."""

    log_weights: Array
    """(n,)"""
    means: Array
    """(n, 2)"""
    covariances: Array
    """(n, 2, 2)"""

    def times_gaussian(self, mean: Array, sigma: Array, probability: float) -> "ComMixture":
        """The product with a prior of this `mean` and `sigma` (2,), which holds with this `probability`."""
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
    """A mixture, with the model's own prior divided out and cut to the support. Its first third trusts the prior."""

    model: PushModel
    mixture: ComMixture

    @classmethod
    def of(cls, model: PushModel, learned: ComMixture, prior: Belief) -> "ComPosterior":
        """`learned` is what the pushes say under the model's own prior."""
        mean = np.array(prior.mean)
        sigma = np.clip(prior.sigma, 1e-6, 10.0)
        parts = (
            learned.times_gaussian(mean, sigma, PRIOR_IS_RIGHT),
            learned.times_gaussian(mean, TOO_SURE * sigma, PRIOR_IS_TOO_SURE),
            learned._replace(log_weights=learned.log_weights + np.log(PRIOR_IS_WILD / model.hull_area)),
        )
        return cls(model, ComMixture(*map(np.concatenate, zip(*parts, strict=True))))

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


ONLINE_BUDGET = FilterBudget(members=16, kept=40, revisited=5, rounds=1)
OFFLINE_BUDGET = FilterBudget(members=24, kept=96, revisited=96, rounds=3)
LEAST_BIAS = 0.02
"""The error in the CoM that no number of pushes averages out, in radii of gyration."""
ROUGH_BIAS = 0.8
"""A further such error, as a multiple of that radius and of the share by which the model misses a push."""
LEAST_SIGMA = 0.025
"""The floor of sigma, in radii of gyration. The bias recurs in every trial, so a handed-on belief must allow for it."""
_MOST_AT_ONCE = 64


class ComFilter:
    """The belief about the CoM on one table."""

    rough_bias = ROUGH_BIAS
    """The filter's benchmark varies this, to fit it with each file of real pushes left out."""

    def __init__(self, model: PushModel, prior: Belief, effort: FilterBudget = ONLINE_BUDGET) -> None:
        self.bank = GaussianSum(model, effort)
        self.prior = prior
        self.belief = prior
        self.doubt = 1 - PRIOR_IS_RIGHT
        """The probability that the prior is wrong. Above `CONTRADICTION`, the pushes are said to contradict it."""
        self.pushes = 0
        """How many pushes were taken in."""
        self._total_slack = 0.0

    @property
    def next_batch(self) -> int:
        """How many pushes `update` should be given at most. A wide belief cannot take many: they would mislead it."""
        return min(max(self.pushes // 2, 1), _MOST_AT_ONCE)

    def update(self, pushes: Pushes) -> None:
        """Take in informative pushes, and read the belief."""
        self.bank.take_in(pushes)
        self.pushes += len(pushes)
        self._total_slack += float(pushes.slack.sum())
        self.read()

    def read(self) -> None:
        """Bring `belief` and `doubt` up to date."""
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
        roughness = bank.variances[:, MODEL_ERRORS].sum(axis=1)
        slack = self._total_slack / max(self.pushes, 1)
        squared_bias = model.obj.gyration_radius**2 * (LEAST_BIAS**2 + self.rough_bias**2 * roughness) + slack**2
        covariances = model.com_scale @ bank.guesses.covariance[:, COM, COM] @ model.com_scale.T
        return ComMixture(
            log_weights=np.log(bank.weights + 1e-300),
            means=model.middle + bank.guesses.mean[:, COM] @ model.com_scale.T,
            covariances=covariances + squared_bias[:, None, None] * np.eye(2),
        )

    def likeliest(self) -> PushParameters:
        """The one row that explains the pushes best."""
        best = [self.bank.weights.argmax()]
        mean, _, stances = self.bank.guesses
        return self.bank.model.hypotheses(mean[best], stances[best])

    def weigh(self, episodes: Sequence[Episode]) -> Weighing | None:
        """What the force in these episodes says, if their poses are as late as those that the filter took in."""
        likeliest = self.likeliest()
        return weigh(episodes, self.bank.model, likeliest.mechanics, likeliest.latency.item())

    def draws(self, count: int) -> Mechanics:
        """An even number of rows of mechanics, drawn from what the pushes say. They are the same at every call."""
        mean, covariance, stances = self.bank.guesses
        quantiles = (np.arange(count // 2) + 0.5) / (count // 2)
        members = np.searchsorted(self.bank.weights.cumsum(), quantiles).repeat(2)
        normal = np.random.default_rng(0).normal(size=(count // 2, 1, mean.shape[1]))
        opposites = np.hstack([normal, -normal]).reshape(count, -1)
        vectors = mean[members] + np.matvec(np.linalg.cholesky(covariance)[members], opposites)
        return self.bank.model.hypotheses(vectors, stances[members]).mechanics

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
    """The filter after all these informative pushes. `show` is told how many are done."""
    found = ComFilter(model, prior, OFFLINE_BUDGET)
    while found.pushes < len(pushes):
        found.update(pushes.rows(slice(found.pushes, found.pushes + found.next_batch)))
        show(found.pushes)
    return found


_DRAWS = 96


class ProbeForecast(NamedTuple):
    """What is expected of each of n pushes."""

    gain: Array
    """(n,): by how much it lowers the CoM's variance, summed over both axes [m²]."""
    motions: Array
    """(n, draws, 3): the ways in which it may move the object."""


def forecast(estimator: ComFilter, paths: Array) -> ProbeForecast:
    """Try paths (n, waypoints, 2) of the object's frame on draws from the belief, and regress the CoM on the motion."""
    bank = estimator.bank
    model = bank.model
    draws = estimator.draws(_DRAWS)
    motions = try_paths(model.outline, model.rod_radius, paths, draws)

    in_metres = motions * model.to_metres
    mean = in_metres.mean(axis=1, keepdims=True)
    deviations = in_metres - mean
    position_noise, yaw_noise, varying, any_way = bank.weights @ bank.variances
    error = position_noise + yaw_noise + (varying + any_way) * np.square(mean).sum(axis=-1, keepdims=True)
    scatter = deviations.mT @ deviations / _DRAWS + error * np.eye(3)
    with_com = deviations.mT @ (draws.com - draws.com.mean(axis=0)) / _DRAWS
    explained = (with_com * np.linalg.solve(scatter, with_com)).sum(axis=(1, 2))
    return ProbeForecast(explained, motions)
