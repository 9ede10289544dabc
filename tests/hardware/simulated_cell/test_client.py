"""Scoring a rehearsal by the ground truth, with a made-up simulator."""

from types import SimpleNamespace

import pytest

from phys2real.hardware.records import DeploymentFolder, TrialRecord
from phys2real.hardware.simulated_cell.client import GroundTruthScorer
from phys2real.hardware.simulated_cell.setups import CellTruth, ObjectTruth
from phys2real.task.settings import Tolerances

GOAL = (0.5, -0.2, 0.0)


@pytest.mark.parametrize(
    ("pose", "mishaps", "stop", "is_success", "remark"),
    [
        (GOAL, {}, "settled", True, ""),
        ((0.55, -0.2, 0.0), {}, "settled", False, ""),
        (GOAL, {}, "force", False, ""),
        (GOAL, {"has_touched"}, "settled", False, "saw a touch"),
        (GOAL, {"has_fallen"}, "settled", False, "over the table's edge"),
    ],
)
def test_the_truth_overrules_a_tracker_that_reports_success(tblock, tmp_path, pose, mishaps, stop, is_success, remark):
    objects = {"tblock": ObjectTruth(pose, has_fallen="has_fallen" in mishaps)}
    truth = CellTruth(objects, (0.5, 0.0, 0.003), 1, fault_at=None, moved_at=0.0, has_touched="has_touched" in mishaps)
    scorer = GroundTruthScorer(SimpleNamespace(truth=lambda: truth), tblock, is_known=True)
    scorer.begin(GOAL, true_com=(0.0, 0.04))
    deployment = SimpleNamespace(goals=(GOAL,), goal_yaw="exact", tolerances=Tolerances())
    tracked = TrialRecord(number=1, started="", stop=stop, detail="", success=True)
    trial = scorer.score(tracked, deployment, DeploymentFolder(tmp_path))
    assert (trial.success, trial.true_end) == (is_success, pytest.approx(pose))
    assert remark in trial.detail
