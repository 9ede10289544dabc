"""A Bayesian filter over the centre of mass (CoM), with the planar engine as its likelihood.

The particles follow the pushes alone. The prior is multiplied in only when the belief is read, so it counts once, and
the pushes can be set against it. There is one set of particles for each model of the engine's error, and their
evidence decides between them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial.distance import cdist

from phys2real.cores import map_on_cores
from phys2real.episodes.pushes import Pushes
from phys2real.estimation.likelihood import PYRAMID_SUPPORT, Hypotheses, Likelihood
from phys2real.estimation.particles import BANDWIDTH, SHRINKAGE, Indices, ParticleSet, moments
from phys2real.geometry.arrays import Array

SAMPLES = 1024
PRIOR_IS_RIGHT = 0.85
"""The probability, before any push, that the prior is as good as it claims."""
PRIOR_IS_TOO_SURE = 0.12
"""The probability that its sigma should be `TOO_SURE` times as large."""
PRIOR_IS_WILD = 0.03
"""The probability that it says nothing, so that the CoM could be anywhere over the support."""
TOO_SURE = 2.5
TRUST = 0.7
"""The power of each push's likelihood. Errors last for several pushes, so each tells less than if it stood alone."""
ROUGH_BIAS = 0.7
"""The error in the CoM that no number of pushes averages out, in support radii times the table's roughness."""
PYRAMID_BIAS = 0.02
"""That error where friction is a pyramid, in radii of gyration."""
LATE_BIAS = 0.55
"""A further such error, as a share of the rod's travel during the latency. Late poses are often smoothed ones."""
LEAST_SIGMA = 0.025
"""The floor of sigma, in radii of gyration. The bias recurs in every trial, so a handed-on belief must allow for it."""
_GIVEN_UP = 12.0
"""The pyramid's particles are no longer updated once their log evidence is this far behind."""
_TABLES_AT_ONCE = 8


class _LogNormal(NamedTuple):
    median: float
    factor: float
    """One sigma multiplies the value by this."""


# The priors of the `Hypotheses` after the CoM, in their order. The support's radius is in radii of gyration.
_ANY_TABLE_PRIORS = {
    "support_radius": _LogNormal(1.0, 1.4),
    "rod_friction": _LogNormal(0.4, 1.8),
    "noise": _LogNormal(0.001, 2.2),
    "latency": _LogNormal(0.05, 2.7),
    "roughness": _LogNormal(0.08, 2.5),
}
_PYRAMID_PRIORS = {
    "support_radius": _LogNormal(PYRAMID_SUPPORT, 1.0),
    "rod_friction": _LogNormal(0.46, 1.4),
    "noise": _LogNormal(0.0009, 1.8),
    "latency": _LogNormal(0.02, 2.0),
    "roughness": _LogNormal(0.0, 1.0),
}


class _Mixture(NamedTuple):
    """For each table, Gaussians over the CoM that share one covariance."""

    weights: Array
    """(tables, n)"""
    centres: Array
    """(tables, 2, n)"""
    covariance: Array
    """(tables, 2, 2)"""

    def times_gaussian(self, mean: Array, sigma: Array, probability: float) -> "_Mixture":
        """The product with a prior of this `mean` and `sigma` (tables, 2), which holds with this `probability`."""
        precision = np.linalg.inv(self.covariance + np.square(sigma)[..., None] * np.eye(2))
        innovation = mean[..., None] - self.centres
        pull = precision @ innovation
        root_determinant = np.sqrt(np.linalg.det(precision))[:, None]
        density = np.exp(-0.5 * (innovation * pull).sum(axis=1)) * root_determinant / (2 * np.pi)
        return _Mixture(
            weights=self.weights * probability * density,
            centres=self.centres + self.covariance @ pull,
            covariance=self.covariance - self.covariance @ precision @ self.covariance,
        )


@dataclass(frozen=True)
class Posterior:
    """The CoM's distribution on each table: a mixture of Gaussians, in groups that share a covariance."""

    weights: Array
    """(tables, groups, n). The last `wrong_groups` take the prior to be wrong."""
    centres: Array
    """(tables, groups, 2, n)"""
    covariances: Array
    """(tables, groups, 2, 2)"""
    wrong_groups: int

    def summary(self) -> tuple[Array, Array, Array]:
        """The mean and sigma (tables, 2), and the probability (tables,) that the prior is wrong."""
        shares = self.weights.sum(axis=-1)
        weights = self.weights[..., None]
        mean = (self.centres @ weights).sum(axis=1)
        between = (np.square(self.centres - mean[:, None]) @ weights).sum(axis=1)[..., 0]
        within = (shares[..., None] * self.covariances.diagonal(axis1=-2, axis2=-1)).sum(axis=1)
        return mean[..., 0], np.sqrt(between + within), shares[:, -self.wrong_groups :].sum(axis=1)

    def density(self, table: int, points: Array) -> Array:
        """One table's probability density (k,) [1/m²] at points (k, 2) of the object's frame."""
        total = np.zeros(len(points))
        for weights, centres, covariance in zip(
            self.weights[table], self.centres[table], self.covariances[table], strict=True
        ):
            whiten = np.linalg.inv(np.linalg.cholesky(covariance))
            for part in np.array_split(np.flatnonzero(weights > 1e-7), 16):
                distances = cdist(points @ whiten.T, (whiten @ centres[:, part]).T, "sqeuclidean")
                total += np.exp(-distances / 2) @ weights[part] * np.linalg.det(whiten) / (2 * np.pi)
        return total


class Filter:
    """The belief about the CoM on each of several tables. Means and sigmas are (tables, 2), in the object's frame."""

    rough_bias = ROUGH_BIAS
    """The filter's benchmark varies this, to fit it with each file of real pushes left out."""

    def __init__(self, likelihood: Likelihood, prior_mean: Array, prior_sigma: Array, samples: int = SAMPLES) -> None:
        tables = len(prior_mean)
        self._likelihood = likelihood
        self._gyration_radius = likelihood.obj.gyration_radius
        self._prior_mean = prior_mean
        self._prior_sigma = prior_sigma
        self.mean = prior_mean.astype(float)
        self.sigma = prior_sigma.astype(float)
        self.doubt = np.full(tables, 1 - PRIOR_IS_RIGHT)
        """The probability that the prior is wrong. Above `CONTRADICTION`, the pushes are said to contradict it."""
        self.pushes = np.zeros(tables, int)
        """How many informative pushes were taken in."""
        self._total_speed = np.zeros(tables)
        self._total_slack = np.zeros(tables)
        self._any_table = ParticleSet(tables, samples, len(Hypotheses._fields))
        self._pyramid = ParticleSet(tables, samples, len(Hypotheses._fields))

        # An object that stands has its CoM over the hull of its support. The samples start a little wider than that.
        self._hull = shapely.Polygon(likelihood.obj.support).convex_hull.buffer(0.002, quad_segs=1)
        shapely.prepare(self._hull)
        low, high = np.reshape(self._hull.bounds, (2, 2))
        self._middle = ((low + high) / 2).astype(np.float32)
        self._spread = (0.33 * (high - low)).astype(np.float32)

    def _hypotheses(self, samples: Array, priors: dict[str, _LogNormal] = _ANY_TABLE_PRIORS) -> Hypotheses:
        """The parameters that samples (tables, dimensions, n) of a standard normal stand for."""
        com = self._middle[:, None] + self._spread[:, None] * samples[:, :2]
        medians, factors = np.array(list(priors.values()), np.float32).T[..., None]
        values = medians * np.exp(np.log(factors) * samples[:, 2:].clip(-3.0, 3.0))
        others = dict(zip(priors, values.swapaxes(0, 1), strict=True))
        others["support_radius"] *= self._gyration_radius
        return Hypotheses(com_x=com[:, 0], com_y=com[:, 1], **others)

    def update(self, tables: Indices, pushes: Pushes) -> None:
        """Take in one push for each of `tables`. Those that are not informative change nothing."""
        informative = np.flatnonzero(pushes.is_informative)

        def take_in(start: int) -> None:
            chosen = informative[start : start + _TABLES_AT_ONCE]
            ids = tables[chosen]
            batch = pushes.rows(chosen)
            self._update_particles(ids, batch)
            self.pushes[ids] += 1
            self._total_speed[ids] += batch.end_speed
            self._total_slack[ids] += batch.slack
            self.read(ids)

        map_on_cores(take_in, range(0, len(informative), _TABLES_AT_ONCE))

    def read(self, ids: Indices) -> None:
        """Bring `mean`, `sigma` and `doubt` up to date for these tables."""
        self.mean[ids], sigma, self.doubt[ids] = self.posterior(ids).summary()
        least = np.minimum(self._prior_sigma[ids], LEAST_SIGMA * self._gyration_radius)
        self.sigma[ids] = np.maximum(sigma, least)

    def _update_particles(self, ids: Indices, pushes: Pushes) -> None:
        is_contending = self._pyramid.evidence[ids] > self._any_table.evidence[ids] - _GIVEN_UP
        contending = np.flatnonzero(is_contending)
        self._pyramid.evidence[ids[~is_contending]] = -np.inf

        def on_any_table(rows: Indices, samples: Array) -> Array:
            return TRUST * self._likelihood.on_any_table(pushes.rows(rows), self._hypotheses(samples))

        def on_a_pyramid(rows: Indices, samples: Array) -> Array:
            hypotheses = self._hypotheses(samples, _PYRAMID_PRIORS)
            return TRUST * self._likelihood.on_a_pyramid(pushes.rows(contending[rows]), hypotheses)

        self._any_table.update(ids, on_any_table)
        if len(contending):
            self._pyramid.update(ids[contending], on_a_pyramid)

    def _bias(self, particles: ParticleSet, ids: Indices, hypotheses: Hypotheses) -> Array:
        """The error (ids,) in the CoM that does not average out [m]."""
        if particles is self._pyramid:
            return np.full(len(ids), PYRAMID_BIAS * self._gyration_radius)
        weights = particles.weights[ids]
        pushes = self.pushes[ids].clip(min=1)
        speed = self._total_speed[ids] / pushes
        from_slack = self._total_slack[ids] / pushes
        from_roughness = self.rough_bias * (weights * hypotheses.roughness * hypotheses.support_radius).sum(axis=1)
        from_latency = LATE_BIAS * speed * (weights * hypotheses.latency).sum(axis=1)
        return np.sqrt(from_roughness**2 + from_slack**2 + from_latency**2)

    def _without_prior(self, particles: ParticleSet, ids: Indices) -> _Mixture:
        """What the pushes alone say of the CoM, under a prior that is flat over the support."""
        samples = particles.samples[ids]
        weights = particles.weights[ids]
        hypotheses = self._hypotheses(samples)
        com = np.stack([hypotheses.com_x, hypotheses.com_y], axis=1)
        mean, covariance = moments(com, weights)
        bias = self._bias(particles, ids, hypotheses)
        # Dividing by the density that the samples started from leaves the pushes' likelihood.
        flattening = np.exp(np.minimum(np.square(samples[:, :2]).sum(axis=1) / 2, 3.0))
        on_support = np.where(shapely.contains_xy(self._hull, hypotheses.com_x, hypotheses.com_y), 1.0, 1e-3)
        return _Mixture(
            weights=weights * flattening * on_support,
            centres=mean + SHRINKAGE * (com - mean),
            covariance=BANDWIDTH**2 * covariance + bias[:, None, None] ** 2 * np.eye(2),
        )

    def posterior(self, ids: Indices) -> Posterior:
        """The distribution of the CoM on these tables, given their pushes and their priors."""
        prior_mean = self._prior_mean[ids]
        prior_sigma = self._prior_sigma[ids].clip(1e-6, 10.0)
        best_evidence = np.maximum(self._any_table.evidence[ids], self._pyramid.evidence[ids])
        if_right = []
        if_wrong = []
        for particles in (self._any_table, self._pyramid):
            share = np.exp(particles.evidence[ids] - best_evidence)
            if share.max() == 0:
                continue
            learned = self._without_prior(particles, ids)
            learned = learned._replace(weights=learned.weights * share[:, None])
            if_right.append(learned.times_gaussian(prior_mean, prior_sigma, PRIOR_IS_RIGHT))
            if_wrong.append(learned._replace(weights=learned.weights * PRIOR_IS_WILD / self._hull.area))
            if_wrong.append(learned.times_gaussian(prior_mean, TOO_SURE * prior_sigma, PRIOR_IS_TOO_SURE))
        weights, centres, covariances = (np.stack(parts, axis=1) for parts in zip(*if_right, *if_wrong, strict=True))
        return Posterior(weights / weights.sum(axis=(1, 2), keepdims=True), centres, covariances, len(if_wrong))

    def contact_parameters(self, table: int) -> dict[str, tuple[float, float]]:
        """The mean and sigma of the planar engine's `support_radius` [m] and `rod_friction` on this table."""
        hypotheses = self._hypotheses(self._any_table.samples[[table]])
        values = np.concatenate([hypotheses.support_radius, hypotheses.rod_friction])
        mean, covariance = moments(values, self._any_table.weights[table])
        means = mean[:, 0].tolist()
        sigmas = np.sqrt(covariance.diagonal()).tolist()
        return {name: (means[row], sigmas[row]) for row, name in enumerate(("support_radius", "rod_friction"))}
