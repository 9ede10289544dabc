"""The filter against plain MuJoCo. These seeds are not the benchmark's, and nothing is tuned on them."""

import numpy as np
import pytest
from benchmarks.tables.score import in_mujoco
from benchmarks.tables.shapes import generated


@pytest.mark.slow
def test_on_feet_in_plain_mujoco_the_pushes_overrule_a_wrong_prior():
    checks = ("wrong prior",)
    endings = [each for seed in (1, 2, 3) for each in in_mujoco("any", generated(seed), range(2), checks)]
    errors = np.array([each.error for each in endings])
    assert np.median(np.linalg.norm(errors, axis=1)) < 0.015
    assert np.mean(np.abs(errors) < 2 * np.array([each.sigma for each in endings])) > 0.6
    assert sum(each.has_arrived for each in endings) >= 5
