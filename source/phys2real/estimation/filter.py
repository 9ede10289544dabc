"""A Bayesian filter over the centre of mass (CoM), with the planar engine as its likelihood.

The samples follow the pushes alone. The prior is multiplied in only when the belief is read, so it counts once, and the
pushes can be set against it. There is one cloud of samples for each model of the engine's error, and their evidence
decides between them.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial.distance import cdist

from phys2real.episodes.pushes import Pushes
from phys2real.estimation.cloud import KERNEL, Cloud, Rows, moments
from phys2real.estimation.likelihood import PYRAMID_SUPPORT, Hypotheses, Likelihood
from phys2real.geometry.arrays import Array

SAMPLES = 1024
PRIOR_IS_RIGHT, PRIOR_IS_TOO_SURE, PRIOR_IS_WILD = 0.85, 0.12, 0.03
"""Before any push. One that is too sure has `TOO_SURE` times its sigma; after a wild one, the CoM could be anywhere."""
TOO_SURE = 2.5
ANY_TABLE = np.array([(1.0, 1.4), (0.4, 1.8), (0.001, 2.2), (0.05, 2.7), (0.08, 2.5)], np.float32)
PYRAMID = np.array([(PYRAMID_SUPPORT, 1.0), (0.46, 1.4), (0.0009, 1.8), (0.02, 2.0), (0.0, 1.0)], np.float32)
"""The median, and the factor of one sigma, of the other `Hypotheses`; the support's is in radii of gyration."""
TRUST = 0.7
"""The power of each push's likelihood. Errors last for several pushes, so each tells less than if it stood alone."""
ROUGH_BIAS, PYRAMID_BIAS = 0.7, 0.02
"""The error in the CoM that no number of pushes averages out: in support radii times roughness; in gyration radii."""
LATE_BIAS = 0.55
"""More of it, in the rod's way during the latency: a late pose is often a smoothed one, which hides turns."""
LEAST_SIGMA = 0.025
"""In radii of gyration. That error comes back in every trial, so a belief that is handed on must not outgrow it."""
_GIVEN_UP = 12.0
"""The pyramid's cloud is no longer updated once its log evidence is this far behind."""
_TABLES_AT_ONCE = 8


@dataclass(frozen=True)
class Posterior:
    """Of the CoM, for each table: a mixture of Gaussians, which come in groups that share a covariance."""

    weights: Array
    """(tables, groups, n). The last `wrong_groups` take the prior to be wrong."""
    centres: Array
    """(tables, groups, 2, n)"""
    covariances: Array
    """(tables, groups, 2, 2)"""
    wrong_groups: int

    def summary(self) -> tuple[Array, Array, Array]:
        """The mean and sigma (tables, 2), and the probability (tables,) that the prior is wrong."""
        shares, weights = self.weights.sum(axis=-1), self.weights[..., None]
        mean = (self.centres @ weights).sum(axis=1)
        between = (np.square(self.centres - mean[:, None]) @ weights).sum(axis=1)[..., 0]
        within = (shares[..., None] * self.covariances.diagonal(axis1=-2, axis2=-1)).sum(axis=1)
        return mean[..., 0], np.sqrt(between + within), shares[:, -self.wrong_groups :].sum(axis=1)

    def density(self, table: int, points: Array) -> Array:
        """At points (k, 2) [1/m²]."""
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
    """Arrays have one row per table."""

    rough_bias = ROUGH_BIAS
    """`scripts/benchmark.py filter` fits it anew, with each file of real pushes left out."""

    def __init__(self, likelihood: Likelihood, prior_mean: Array, prior_sigma: Array, samples: int = SAMPLES) -> None:
        self._likelihood, self._prior, tables = likelihood, (prior_mean, prior_sigma), len(prior_mean)
        self.mean, self.sigma = prior_mean.astype(float), prior_sigma.astype(float)
        self.doubt = np.full(tables, 1 - PRIOR_IS_RIGHT)
        """The probability that the prior is wrong. Above `CONTRADICTION`, the pushes are said to contradict it."""
        self.pushes = np.zeros(tables, int)
        self._sums = np.zeros((2, tables))
        """Of the pushes' speed and slack."""
        self._rough, self._pyramid = (Cloud(tables, samples, len(Hypotheses._fields)) for _ in range(2))

        # An object that stands has its CoM over the hull of its support. The samples start a little wider than that.
        self._hull = shapely.Polygon(likelihood.obj.support).convex_hull.buffer(0.002, quad_segs=1)
        shapely.prepare(self._hull)
        low, high = np.reshape(self._hull.bounds, (2, 2))
        self._middle, self._spread = np.array([(low + high) / 2, 0.33 * (high - low)], np.float32)

    def _hypotheses(self, samples: Array, ranges: Array = ANY_TABLE) -> Hypotheses:
        com = self._middle[:, None] + self._spread[:, None] * samples[:, :2]
        others = ranges[:, :1] * np.exp(np.log(ranges[:, 1:]) * samples[:, 2:].clip(-3.0, 3.0))
        others[:, 0] *= self._likelihood.obj.gyration_radius
        return Hypotheses(*com.swapaxes(0, 1), *others.swapaxes(0, 1))

    def update(self, tables: Rows, pushes: Pushes) -> None:
        """Take in one push for each of `tables`. Those that are not `is_telling` change nothing."""
        telling = np.flatnonzero(pushes.is_telling)
        for start in range(0, len(telling), _TABLES_AT_ONCE):
            chosen = telling[start : start + _TABLES_AT_ONCE]
            self._take_in(ids := tables[chosen], pushes.rows(chosen))
            self.pushes[ids] += 1
            self._sums[:, ids] += np.linalg.norm(pushes.velocities[chosen, -1], axis=-1), pushes.slack[chosen]
            self.read(ids)

    def read(self, ids: Rows) -> None:
        """Bring `mean`, `sigma` and `doubt` up to date."""
        self.mean[ids], sigma, self.doubt[ids] = self.posterior(ids).summary()
        least = np.minimum(self._prior[1][ids], LEAST_SIGMA * self._likelihood.obj.gyration_radius)
        self.sigma[ids] = np.maximum(sigma, least)

    def _take_in(self, ids: Rows, pushes: Pushes) -> None:
        def on_any_table(places: Rows, samples: Array) -> Array:
            return TRUST * self._likelihood.on_any_table(pushes.rows(places), self._hypotheses(samples))

        def on_a_pyramid(places: Rows, samples: Array) -> Array:
            return TRUST * self._likelihood.on_a_pyramid(
                pushes.rows(running[places]), self._hypotheses(samples, PYRAMID)
            )

        is_running = self._pyramid.evidence[ids] > self._rough.evidence[ids] - _GIVEN_UP
        self._pyramid.evidence[ids[~is_running]] = -np.inf
        self._rough.update(ids, on_any_table)
        if len(running := np.flatnonzero(is_running)):
            self._pyramid.update(ids[running], on_a_pyramid)

    def _without_prior(self, cloud: Cloud, ids: Rows) -> tuple[Array, Array, Array]:
        """Weights (ids, n), centres (ids, 2, n) and their covariance (ids, 2, 2), under a flat prior."""
        samples, weights = cloud.samples[ids], cloud.weights[ids]
        guess = self._hypotheses(samples)
        com = np.stack(guess[:2], axis=1)
        mean, covariance = moments(com, weights)
        if cloud is self._rough:
            bias = self.rough_bias * (weights * guess.roughness * guess.support_radius).sum(axis=1)
            speed, slack = self._sums[:, ids] / self.pushes[ids].clip(min=1)
            bias = np.sqrt(bias**2 + slack**2 + (LATE_BIAS * speed * (weights * guess.latency).sum(axis=1)) ** 2)
        else:
            bias = np.full(len(ids), PYRAMID_BIAS * self._likelihood.obj.gyration_radius)
        # Dividing by the density that the samples started from leaves the pushes' likelihood.
        flat = np.exp(np.minimum(np.square(samples[:, :2]).sum(axis=1) / 2, 3.0))
        inside = np.where(shapely.contains_xy(self._hull, guess.com_x, guess.com_y), 1.0, 1e-3)
        centres = mean + (1 - KERNEL**2) ** 0.5 * (com - mean)
        return weights * flat * inside, centres, KERNEL**2 * covariance + bias[:, None, None] ** 2 * np.eye(2)

    def posterior(self, ids: Rows) -> Posterior:
        prior_mean, prior_sigma = self._prior[0][ids, :, None], self._prior[1][ids].clip(1e-6, 10.0)
        best = np.maximum(self._rough.evidence[ids], self._pyramid.evidence[ids])
        right: list[tuple[Array, Array, Array]] = []
        wrong: list[tuple[Array, Array, Array]] = []
        for cloud in (self._rough, self._pyramid):
            if (share := np.exp(cloud.evidence[ids] - best)).max() == 0:
                continue
            weights, centres, kernel = self._without_prior(cloud, ids)
            weights = weights * share[:, None]
            wrong.append((weights * PRIOR_IS_WILD / self._hull.area, centres, kernel))
            for groups, factor, probability in ((right, 1.0, PRIOR_IS_RIGHT), (wrong, TOO_SURE, PRIOR_IS_TOO_SURE)):
                inverse = np.linalg.inv(kernel + np.square(factor * prior_sigma)[..., None] * np.eye(2))
                pull = inverse @ (offset := prior_mean - centres)
                density = (
                    np.exp(-0.5 * (offset * pull).sum(axis=1)) * np.sqrt(np.linalg.det(inverse))[:, None] / (2 * np.pi)
                )
                groups.append(
                    (weights * probability * density, centres + kernel @ pull, kernel - kernel @ inverse @ kernel)
                )
        weights, centres, covariances = (np.stack(each, axis=1) for each in zip(*right, *wrong, strict=True))
        return Posterior(weights / weights.sum(axis=(1, 2), keepdims=True), centres, covariances, len(wrong))

    def contact_parameters(self, table: int) -> dict[str, tuple[float, float]]:
        """The mean and sigma of the planar engine's parameters that fit this table best."""
        guess, weights = self._hypotheses(self._rough.samples[[table]]), self._rough.weights[table]
        mean, covariance = moments(np.concatenate([guess.support_radius, guess.rod_friction]), weights)
        radius, friction = np.column_stack([mean, np.sqrt(covariance.diagonal())]).tolist()
        return {"support_radius": (radius[0], radius[1]), "rod_friction": (friction[0], friction[1])}
