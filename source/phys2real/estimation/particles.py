"""Weighted samples of a few fixed parameters, for many tables at once.

The samples start as a standard normal. When their weights grow uneven they are resampled and jittered, keeping their
mean and covariance (Liu and West). A sharp likelihood is tempered, so that it never leaves only a few.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from phys2real.geometry.arrays import Array

type Indices = np.ndarray

BANDWIDTH = 0.33
"""The size of the jitter, in the samples' own standard deviations."""
SHRINKAGE = (1 - BANDWIDTH**2) ** 0.5
"""Samples are drawn towards their mean by this factor, so that the jitter leaves their covariance as it was."""
_LEAST_EFFECTIVE_SHARE = 0.15
"""A likelihood is tempered until the effective sample size stays above this share of the samples."""
_RESAMPLING_SHARE = 0.3
"""The set is resampled once the effective sample size is below this share of the samples."""
_EXPONENTS = np.array([1.0, 0.5, 0.25, 0.1], np.float32)
"""The powers of a likelihood that tempering tries, in order."""
_MAX_ROUNDS = 3
_DRAWS = 16


@cache
def _normal_draws(count: int, dimensions: int) -> Array:
    """Fixed draws (_DRAWS, dimensions, count) with exactly zero mean and unit covariance. They spare a seed."""
    draws = np.random.default_rng(0).normal(size=(_DRAWS, dimensions, count))
    draws -= draws.mean(axis=-1, keepdims=True)
    return np.linalg.solve(np.linalg.cholesky(draws @ draws.mT / count), draws).astype(np.float32)


def moments(samples: Array, weights: Array) -> tuple[Array, Array]:
    """The mean (..., d, 1) and covariance (..., d, d) of samples (..., d, n) whose weights (..., n) sum to one."""
    mean = samples @ weights[..., None]
    centred = samples - mean
    return mean, (centred * weights[..., None, :]) @ centred.mT


def _effective_share(weights: Array) -> Array:
    return weights.sum(axis=-1) ** 2 / (weights.shape[-1] * (weights**2).sum(axis=-1) + 1e-30)


def _fit_curvature(samples: Array, weights: Array) -> Callable[[Array], Array]:
    """A function that gives the part of the other dimensions that is quadratic in the first two.

    Jitter that ignored it would blur a bent ridge to one side.
    """
    mean, covariance = moments(samples[:, :2], weights)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance + 1e-7 * np.eye(2))).astype(np.float32)
    quadratic = slice(0, 3)

    def basis(points: Array) -> Array:
        x, y = (whiten @ (points[:, :2] - mean)).clip(-4, 4).swapaxes(0, 1)
        return np.stack([x * x - 1, y * y - 1, x * y, x, y, np.ones_like(x)], axis=1)

    design = basis(samples)
    weighted = design * weights[:, None]
    ridge = 0.02 * np.eye(6, dtype=np.float32)
    coefficients = np.linalg.solve(weighted @ design.mT + ridge, weighted @ samples[:, 2:].mT)
    return lambda points: coefficients[:, quadratic].mT @ basis(points)[:, quadratic]


class ParticleSet:
    """For each of `tables`, `count` weighted samples of as many parameters as `dimensions`."""

    def __init__(self, tables: int, count: int, dimensions: int) -> None:
        self._draws = _normal_draws(count, dimensions)
        self.samples = np.repeat(self._draws[:1], tables, axis=0)
        """(tables, dimensions, count)"""
        self.weights = np.full((tables, count), 1 / count, np.float32)
        """(tables, count): each row sums to one."""
        self.evidence = np.zeros(tables)
        """(tables,): the log probability of all that was taken in."""
        self._resamplings = np.zeros(tables, int)

    def update(self, tables: Indices, log_likelihood: Callable[[Indices, Array], Array]) -> None:
        """Take in one measurement for each of `tables`.

        `log_likelihood` takes indices (k,) into `tables` and those tables' samples, and gives (k, count).
        """
        pending = np.arange(len(tables))
        remaining_power = np.ones(len(tables), np.float32)
        for rounds_left in reversed(range(_MAX_ROUNDS)):
            ids = tables[pending]
            logs = log_likelihood(pending, self.samples[ids]) * remaining_power[:, None]
            peak = logs.max(axis=1, keepdims=True)
            tempered = self.weights[ids] * np.exp(np.maximum(_EXPONENTS[:, None, None] * (logs - peak), -40))
            is_allowed = _effective_share(tempered) >= _LEAST_EFFECTIVE_SHARE
            # The least power is always allowed, and the last round must take in all that remains.
            is_allowed[-1 if rounds_left else 0] = True
            choice = is_allowed.argmax(axis=0)
            weights = tempered[choice, np.arange(len(pending))]
            exponent = _EXPONENTS[choice]
            self.evidence[ids] += np.log(weights.sum(axis=1)) + exponent * peak[:, 0]
            self.weights[ids] = weights / weights.sum(axis=1, keepdims=True)

            is_partial = exponent < 1
            self._resample(ids[is_partial | (_effective_share(weights) < _RESAMPLING_SHARE)])
            if not is_partial.any():
                return
            pending = pending[is_partial]
            remaining_power = (remaining_power * (1 - exponent))[is_partial]

    def _resample(self, ids: Indices) -> None:
        """Systematic resampling, and then jitter."""
        if not len(ids):
            return
        samples = self.samples[ids]
        weights = self.weights[ids]
        _, dimensions, count = samples.shape
        curvature = _fit_curvature(samples, weights)
        samples[:, 2:] -= curvature(samples)
        mean, covariance = moments(samples, weights)

        quantiles = (np.arange(count) + 0.5) / count
        parents = np.array([np.searchsorted(row, quantiles) for row in weights.cumsum(axis=1)]).clip(max=count - 1)
        deviations = np.take_along_axis(samples, parents[:, None], axis=2) - mean

        self._resamplings[ids] += 1
        identity = np.eye(dimensions)
        root = np.linalg.cholesky(covariance.astype(float) * (1 + 1e-3 * identity) + 1e-8 * identity)
        jitter = root.astype(np.float32) @ self._draws[self._resamplings[ids] % _DRAWS]
        samples = mean + SHRINKAGE * deviations + BANDWIDTH * jitter
        samples[:, 2:] += curvature(samples)
        self.samples[ids] = samples
        self.weights[ids] = 1 / count
