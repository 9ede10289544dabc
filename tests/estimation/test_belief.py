import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from phys2real import Belief, InputError
from phys2real.core.belief import fuse
from phys2real.estimation.prior import read_prior

PRIOR = {"mean": [0, 0.04], "sigma": [0.005, 0.014]}
means = st.floats(-0.2, 0.2)


@given(means, st.floats(0.01, 0.1), means, st.floats(0.01, 0.1))
def test_fusion_is_the_product_of_the_two_densities(mean_a, sigma_a, mean_b, sigma_b):
    grid = np.linspace(-1, 1, 4001)
    density = stats.norm.pdf(grid, mean_a, sigma_a) * stats.norm.pdf(grid, mean_b, sigma_b)
    mean = np.average(grid, weights=density)
    sigma = np.sqrt(np.average((grid - mean) ** 2, weights=density))
    assert fuse(mean_a, sigma_a, mean_b, sigma_b) == pytest.approx((mean, sigma), abs=1e-7)


@given(means, st.floats(1e-299, 1e299), means, st.floats(1e-3, 1.0))
def test_fusion_stays_between_its_inputs_at_any_confidence(mean_a, sigma_a, mean_b, sigma_b):
    mean, sigma = fuse(mean_a, sigma_a, mean_b, sigma_b)
    assert min(mean_a, mean_b) - 1e-12 <= mean <= max(mean_a, mean_b) + 1e-12
    assert 0 < sigma <= min(sigma_a, sigma_b) * (1 + 1e-12)


@pytest.mark.parametrize("sigma", [(0, 1), (1, -1), (np.nan, 1), (np.inf, 1), (1,), 0.01, "12", ("1", "2"), (True, 1)])
def test_a_bad_sigma_is_refused(sigma):
    with pytest.raises(InputError, match="sigma must be"):
        Belief(mean=(0, 0), sigma=sigma)


def test_a_belief_prints_no_negative_zero():
    assert str(Belief((-1e-5, -0.02), (0.005, 0.01))) == "x +0.0 ± 0.5 cm, y -2.0 ± 1.0 cm"


def test_lists_and_arrays_make_the_same_belief():
    assert Belief(np.array([0, 0.5], dtype=np.float32), [np.float32(0.25), 1]) == Belief((0.0, 0.5), (0.25, 1.0))


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(PRIOR).encode("utf-8-sig"),
        json.dumps(PRIOR).encode("utf-16"),
        json.dumps(PRIOR, indent=2).replace("\n", "\r\n\r\n").encode(),
        json.dumps({"Sigma": PRIOR["sigma"], "MEAN": PRIOR["mean"], "note": "steel head"}).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "letter case"],
)
def test_a_prior_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "prior.json").write_bytes(content)
    assert read_prior(tmp_path / "prior.json") == Belief(**PRIOR)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mean": [0, 0]}', "'sigma' once, not 0"),
        ('{"mean": [0, 0], "Mean": [1, 1], "sigma": [1, 1]}', "'mean' once, not 2"),
        ('{"mean": [0,0, 0,4], "sigma": [1, 1]}', "mean must be 2 finite numbers"),
        ('{"mean": [0, NaN], "sigma": [1, 1]}', "mean must be 2 finite numbers"),
        ("", "as JSON"),
    ],
)
def test_an_unclear_prior_names_the_cause(tmp_path, text, cause):
    (tmp_path / "prior.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_prior(tmp_path / "prior.json")
