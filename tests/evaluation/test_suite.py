import json

import numpy as np
import pytest

import phys2real
from phys2real import InputError
from phys2real.commands.main import main
from phys2real.evaluation.suite import SUITE, SUITE_VERSION, suite_grid
from phys2real.runs.run import ConfiguredRun

FINGERPRINTS = {1: 494.4316}
"""For each version, the sum of all that its first trials are made of."""


def test_the_tasks_change_only_with_the_version(tmp_path):
    total = 0.0
    for experiment in suite_grid(ConfiguredRun.open("any"), ["dr"], 1, 0, tmp_path):
        (evaluation,) = experiment.evaluations()
        run = evaluation.run
        trials, (layout,) = evaluation.trials
        parts = [*vars(trials).values(), run.obj.outline, experiment.seconds, run.settings.tolerances.success]
        total += sum(np.abs(np.asarray(part)).sum() for part in (*parts, *(each.polygon for each in layout)))
    assert total == pytest.approx(FINGERPRINTS[SUITE_VERSION], abs=1e-3)


def test_a_run_of_one_object_is_scored_where_it_can_push_and_paired_with_dr(tmp_path, capfd):
    arguments = ["eval", "tblock", "--suite", "--methods", "dr", "vlm", "--episodes", "6", "--out", str(tmp_path / "s")]
    assert main(arguments) == 0
    assert "not trained to push: hammer; unseen shapes;" in " ".join(capfd.readouterr().out.split())
    rows = json.loads((tmp_path / "s/results.json").read_text())["suite"]
    assert len(rows) == 2 * len(SUITE)
    scored = {row["task"]: row for row in rows if row["result"] and row["method"] == "vlm"}
    assert list(scored) == ["T, weight at top", "T, weight at bottom", "fine placement"]
    assert scored["T, weight at top"]["result"]["successes"] > scored["fine placement"]["result"]["successes"]
    assert all(row["against"]["method"] == "dr" for row in scored.values())
    assert (tmp_path / "s/report.html").read_text().count("<img") == 1


@pytest.mark.parametrize("option", [{"seconds": 5}, {"object": "tblock"}, {"engine": "isaaclab"}, {"episodes": 0}])
def test_what_would_change_the_suite_is_refused(option):
    with pytest.raises(InputError, match=f"--{next(iter(option))}"):
        phys2real.evaluate("any", suite=True, **option)
