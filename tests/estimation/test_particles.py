import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from phys2real.estimation.particles import ParticleSet, moments


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.5, 2.0]))
def test_linear_measurements_give_the_kalman_posterior_and_evidence(seed, noise):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(12, 3))
    values = rows @ random.normal(size=3).clip(-2, 2) + random.normal(0, noise, 12)
    particles = ParticleSet(2, 4096, 3)
    for row, value in zip(rows, values, strict=True):
        particles.update(np.array([1]), lambda _, samples: stats.norm.logpdf(row @ samples, value, noise))  # noqa: B023

    exact = np.linalg.inv(np.eye(3) + rows.T @ rows / noise**2)
    mean, covariance = moments(particles.samples[1], particles.weights[1])
    assert (np.abs(mean[:, 0] - exact @ rows.T @ values / noise**2) < 0.4 * np.sqrt(exact.diagonal())).all()
    assert np.sqrt(covariance.diagonal()) == pytest.approx(np.sqrt(exact.diagonal()), rel=0.2)
    evidence = stats.multivariate_normal.logpdf(values, cov=rows @ rows.T + noise**2 * np.eye(12))
    assert particles.evidence[1] == pytest.approx(evidence, abs=0.7)
    assert particles.evidence[0] == 0 and np.array_equal(particles.samples[0], ParticleSet(1, 4096, 3).samples[0])


def test_a_likelihood_that_leaves_one_sample_does_not_break_the_set():
    particles = ParticleSet(1, 256, 3)
    for _ in range(5):
        particles.update(np.array([0]), lambda _, samples: -1e9 * np.square(samples - 1).sum(axis=1))
    assert np.isfinite(particles.samples).all() and particles.weights.sum() == pytest.approx(1)


def test_a_bent_ridge_stays_sharp_and_in_place():
    """Only z = x² - 1 is learned, again and again, so x must keep the spread that the exact posterior has."""
    particles = ParticleSet(1, 4096, 3)
    sharpness = 0.02
    for _ in range(40):
        particles.update(np.array([0]), lambda _, at: -((at[:, 2] - at[:, 0] ** 2 + 1) ** 2) / (80 * sharpness**2))
    x, _, z = particles.samples[0]
    weights = particles.weights[0]
    grid = np.linspace(-4, 4, 801)
    exact = stats.norm.pdf(grid) * stats.norm.pdf(grid**2 - 1)
    assert weights @ x**2 == pytest.approx(exact @ grid**2 / exact.sum(), rel=0.15)
    assert np.sqrt(weights @ (z - x**2 + 1) ** 2) == pytest.approx(sharpness, rel=0.2)
