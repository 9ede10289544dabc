import math

import numpy as np
import pytest

from phys2real import Belief
from phys2real.estimation.prior import over_equal_yaws
from phys2real.objects.model import flat_object

PRIOR = Belief((0.03, 0.045), (0.004, 0.01))
CENTRE = complex(0.02, 0.01)


def polygon(sides):
    return CENTRE + 0.07 * np.exp(1j * math.tau * np.arange(sides) / sides)


@pytest.mark.parametrize(
    ("corners", "turns"),
    [
        (CENTRE + np.array([3 + 8j, -3 + 8j, -3 - 8j, 3 - 8j]) / 100, 2),
        (polygon(3), 3),
        (polygon(4), 4),
        (polygon(50), 360),
    ],
)
def test_a_prior_over_equal_yaws_has_the_moments_of_its_samples_turned_at_random(corners, turns):
    random = np.random.default_rng(0)
    samples = random.normal(PRIOR.mean, PRIOR.sigma, (100_000, 2)) @ (1, 1j)
    turned = CENTRE + (samples - CENTRE) * np.exp(1j * math.tau * random.integers(turns, size=len(samples)) / turns)
    found = over_equal_yaws(PRIOR, flat_object("thing", [(z.real, z.imag) for z in corners.tolist()], 0.04, 0.3))
    assert found.mean == pytest.approx((turned.real.mean(), turned.imag.mean()), abs=5e-4)
    assert found.sigma == pytest.approx((turned.real.std(), turned.imag.std()), rel=0.02)


def test_an_outline_without_symmetry_keeps_its_prior(tblock):
    assert over_equal_yaws(PRIOR, tblock) == PRIOR
