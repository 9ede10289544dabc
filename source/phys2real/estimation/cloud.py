"""Weighted samples of a few fixed parameters, for many tables at once.

The samples start as a standard normal. When their weights grow uneven they are drawn anew and jittered, keeping their
mean and covariance (Liu and West). A sharp likelihood is taken in by parts, so that it never leaves only a few.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from phys2real.geometry.arrays import Array

type Rows = np.ndarray
"""Indices."""

KERNEL = 0.33
"""The jitter's size, in the samples' own deviations."""
_LEAST_SHARE, _REDRAW_SHARE = 0.15, 0.3
"""Of effective samples."""
_PARTS = np.array([1.0, 0.5, 0.25, 0.1], np.float32)
_MAX_ROUNDS = 3
_DRAWS = 16


@cache
def _normal_draws(count: int, dimensions: int) -> Array:
    """(_DRAWS, dimensions, count), with exactly no mean and unit covariance. Fixed, so the filter needs no seed."""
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


def _fit_bend(samples: Array, weights: Array) -> Callable[[Array], Array]:
    """How the other dimensions curve with the first two. Jitter that ignored it would blur a bent ridge to one side."""
    mean, covariance = moments(samples[:, :2], weights)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance + 1e-7 * np.eye(2))).astype(np.float32)

    def terms(points: Array) -> Array:
        x, y = (whiten @ (points[:, :2] - mean)).clip(-4, 4).swapaxes(0, 1)
        return np.stack([x * x - 1, y * y - 1, x * y, x, y, np.ones_like(x)], axis=1)

    weighted = (known := terms(samples)) * weights[:, None]
    fit = np.linalg.solve(weighted @ known.mT + 0.02 * np.eye(6, dtype=np.float32), weighted @ samples[:, 2:].mT)
    return lambda points: fit[:, :3].mT @ terms(points)[:, :3]


class Cloud:
    def __init__(self, tables: int, count: int, dimensions: int) -> None:
        self._draws = _normal_draws(count, dimensions)
        self.samples = np.repeat(self._draws[:1], tables, axis=0)
        """(tables, dimensions, count)"""
        self.weights = np.full((tables, count), 1 / count, np.float32)
        self.evidence = np.zeros(tables)
        """The log probability of all that was taken in."""
        self._redraws = np.zeros(tables, int)

    def update(self, tables: Rows, log_likelihood: Callable[[Rows, Array], Array]) -> None:
        """`log_likelihood` takes places in `tables` and those tables' samples, and gives (places, count)."""
        places, left = np.arange(len(tables)), np.ones(len(tables), np.float32)
        for rounds_left in reversed(range(_MAX_ROUNDS)):
            ids, each = tables[places], np.arange(len(places))
            logs = log_likelihood(places, self.samples[ids]) * left[:, None]
            best = logs.max(axis=1, keepdims=True)
            tried = self.weights[ids] * np.exp(np.maximum(_PARTS[:, None, None] * (logs - best), -40))
            is_gentle = _effective_share(tried) >= _LEAST_SHARE
            is_gentle[-1 if rounds_left else 0] = True
            choice = is_gentle.argmax(axis=0)
            weights, part = tried[choice, each], _PARTS[choice]
            self.evidence[ids] += np.log(weights.sum(axis=1)) + part * best[:, 0]
            self.weights[ids] = weights / weights.sum(axis=1, keepdims=True)
            self._redraw(ids[(part < 1) | (_effective_share(weights) < _REDRAW_SHARE)])
            if not len(places := places[part < 1]):
                return
            left = (left * (1 - part))[part < 1]

    def _redraw(self, ids: Rows) -> None:
        if not len(ids):
            return
        samples, weights, (dimensions, count) = self.samples[ids], self.weights[ids], self.samples.shape[1:]
        bend = _fit_bend(samples, weights)
        samples[:, 2:] -= bend(samples)
        mean, covariance = moments(samples, weights)
        marks = (np.arange(count) + 0.5) / count
        parents = np.array([np.searchsorted(row, marks) for row in weights.cumsum(axis=1)]).clip(max=count - 1)
        self._redraws[ids] += 1
        root = np.linalg.cholesky(
            covariance.astype(float) * (1 + 1e-3 * np.eye(dimensions)) + 1e-8 * np.eye(dimensions)
        )
        jitter = root.astype(np.float32) @ self._draws[self._redraws[ids] % _DRAWS]
        kept = np.take_along_axis(samples, parents[:, None], axis=2) - mean
        samples = mean + (1 - KERNEL**2) ** 0.5 * kept + KERNEL * jitter
        samples[:, 2:] += bend(samples)
        self.samples[ids] = samples
        self.weights[ids] = 1 / count
