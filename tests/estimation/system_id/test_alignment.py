"""The tracker's calibration, from logs that have one row for each control step and a latency of their own each."""

from dataclasses import replace

import numpy as np
import pytest

from phys2real.commands.main import main
from phys2real.core.logs.reading import read_log
from phys2real.estimation.system_id.analysis import analyse_tracker
from phys2real.evaluation.logged_trials import open_setup

TRIALS = 24


@pytest.fixture(scope="module")
def offset_errors(tmp_path_factory):
    """The error [m] of the offset that is found in each pair of recorded trials, once their poses are shifted."""
    out = tmp_path_factory.mktemp("recorded") / "evaluation"
    options = ["--object", "hammer", "--methods", "vlm", "--episodes", str(TRIALS), "--seed", "7", "--record"]
    assert main(["eval", "any", *options, "--out", str(out)]) == 0
    setup = open_setup("any", pushed="hammer")
    episodes = [read_log(path, setup.obj.gyration_radius).episodes[0] for path in sorted(out.glob("logs/*/*.csv"))]

    def errors(x, y):
        shifted = [replace(episode, pose=episode.pose + np.array([x, y, 0])) for episode in episodes]
        found = [analyse_tracker(shifted[first : first + 2], setup).alignment.offset for first in range(0, TRIALS, 2)]
        to_metres = (1, 1, 1, 1, setup.obj.gyration_radius)
        return np.linalg.norm((np.array(found) - (x, y, 0, 0, 0)) * to_metres, axis=1)

    return errors


def test_clean_sparse_logs_seldom_show_an_offset(offset_errors):
    assert np.mean(offset_errors(0.0, 0.0) > 0.003) < 0.2


def test_a_true_offset_is_not_explained_away_by_latencies(offset_errors):
    assert np.median(offset_errors(0.008, -0.009)) < 0.006
