"""Threads share no native state that changes: a race there aborts or hangs the process, and raises nothing."""

import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from phys2real import Belief, Beliefs
from phys2real.control.batch import BatchController
from phys2real.core.processes import STDERR, dropped
from phys2real.geometry.outlines import is_inside_convex
from phys2real.runs.run import ConfiguredRun

ENVIRONMENTS = {"filter": 12, "fused": 100}
"""Enough for each method to split its work among threads."""
FIRST_BELIEFS_AT_ONCE = """
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from phys2real import Belief
from phys2real.estimation.filter import ComFilter
from phys2real.estimation.push_model import PushModel
from phys2real.objects.model import flat_object

angles = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
rim = (0.1 * np.column_stack([np.cos(angles), np.sin(angles)])).tolist()
disc = flat_object("disc", rim[::1000], 0.03, 0.3).model_copy(update={"support": rim})
prior = Belief((0.05, 0.0), (0.05, 0.05))
expected = ComFilter(PushModel(disc, 0.01), prior).posterior().summary()[0]
cores = sorted(os.sched_getaffinity(0))
start = threading.Barrier(4)


def mean_of(posterior, thread):
    os.sched_setaffinity(0, [cores[thread % len(cores)]])
    start.wait()
    return posterior.summary()[0]


with ThreadPoolExecutor(start.parties) as pool:
    for _ in range(20):
        posterior = ComFilter(PushModel(disc, 0.01), prior).posterior()
        for mean in pool.map(mean_of, [posterior] * start.parties, range(start.parties)):
            assert np.allclose(mean, expected, rtol=0, atol=1e-9), (mean, expected)
"""


def test_threads_read_the_first_beliefs_of_one_model_at_once():
    """The support's many corners stretch the moment in which GEOS would build an index, so that the threads meet."""
    command = [sys.executable, "-c", FIRST_BELIEFS_AT_ONCE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("method", ["filter", "fused"])
def test_environments_that_share_the_cores_believe_what_they_would_on_one(simulate, monkeypatch, method):
    episodes = simulate("vlm", episodes=ENVIRONMENTS[method], steps=8)
    poses, rods = (np.array([getattr(each, name) for each in episodes], float) for name in ("true_pose", "rod"))
    prior = Belief((0.0, 0.0), (0.03, 0.03))

    def beliefs_on(cores):
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(cores)))
        controller = BatchController(ConfiguredRun.open("tblock"), method)
        controller.reset(np.tile((0.5, -0.2, 0.0), (len(poses), 1)), Beliefs.of(*[prior] * len(poses)))
        for step in range(poses.shape[1]):
            controller.step(poses[:, step], rods[:, step])
        return np.hstack([controller.beliefs.mean, controller.beliefs.sigma])

    alone = beliefs_on(1)
    assert len(np.unique(alone, axis=0)) > len(alone) / 2
    np.testing.assert_allclose(beliefs_on(8), alone, rtol=0, atol=1e-9)


@given(st.integers(0, 2**32), st.integers(3, 200), st.floats(0.01, 1.0))
def test_the_containment_that_threads_share_agrees_with_shapely(seed, count, width):
    random = np.random.default_rng(seed)
    hull = shapely.MultiPoint(random.normal(size=(count, 2)) * (1.0, width) + (3.0, -2.0)).convex_hull
    points = random.normal(size=(10, 30, 2)) * (1.5, 1.5 * width) + (3.0, -2.0)
    expected = shapely.contains_xy(hull, points[..., 0], points[..., 1])
    assert np.array_equal(is_inside_convex(shapely.get_coordinates(hull), points), expected)


def test_standard_error_comes_back_though_two_threads_silence_it_in_overlapping_blocks(capfd, monkeypatch):
    """In the demo, one thread imports an upload while the other starts a filter."""
    monkeypatch.setattr("phys2real.core.processes.DEBUG", False)
    with ExitStack() as second:
        with dropped(STDERR):
            second.enter_context(dropped(STDERR))
        os.write(STDERR, b"noise")
    os.write(STDERR, b"news")
    assert capfd.readouterr().err == "news"
