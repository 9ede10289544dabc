"""What users stored with format 1 opens whole, and gives what it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from phys2real import Controller
from phys2real.commands.main import main

TARGETS = json.loads((Path(__file__).with_name("format-1") / "targets.json").read_text())
QUICK = ["--no-verify", "--episodes", "2", "--json"]
FINE_TUNE = ["--finetune-iterations", "1", "--student-iterations", "1", "--num-envs", "16", *QUICK]


@pytest.fixture(autouse=True)
def in_a_copy(released, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(released, tmp_path / "stored"))


def printed(capfd, *arguments):
    status = main(arguments)
    output = capfd.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


def assert_same_targets(run, method, tolerance):
    controller = Controller.load(run, "prior.json", method)
    controller.reset(TARGETS[method]["goal"])
    for step in TARGETS[method]["steps"]:
        assert controller.step(step[:3], step[3:5]) == pytest.approx(step[5:7], abs=tolerance)
        assert controller.belief.mean == pytest.approx(step[7:], abs=tolerance)


@pytest.mark.parametrize("method", sorted(TARGETS.keys() - {"filter"}))
def test_a_run_gives_the_same_targets(method):
    assert_same_targets("finished-run", method, 1e-4)


def test_the_filter_gives_the_same_targets_until_it_learns_and_then_leaves_the_prior_the_same_way():
    """The released filter knew nothing of feet, so its estimates differ. The eighth step has the first contact."""
    controller = Controller.load("finished-run", "prior.json", "filter")
    controller.reset(TARGETS["filter"]["goal"])
    for number, step in enumerate(TARGETS["filter"]["steps"]):
        target = controller.step(step[:3], step[3:5])
        if number < 7:
            assert target == pytest.approx(step[5:7], abs=1e-4)
    assert controller.belief.mean[0] == pytest.approx(step[7], abs=0.004)
    assert max(controller.belief.mean[1], step[8]) < controller.prior.mean[1] - 0.02


@pytest.mark.slow
def test_graphs_that_are_made_again_from_its_checkpoints_give_the_same_targets(capfd):
    printed(capfd, "train", "tblock", "--out", "finished-run", "--resume", *QUICK)
    for method in ("vlm", "dr", "fused"):
        assert_same_targets("finished-run", method, 2e-4)


def test_a_run_is_evaluated(capfd):
    found = printed(capfd, "eval", "finished-run", "--methods", "fused", "--episodes", "16", "--json")
    assert [result["successes"] >= 15 for result in found["results"]] == [True, True]


@pytest.mark.slow
def test_an_unfinished_run_carries_on_from_its_checkpoints(capfd):
    teacher = Path("unfinished-run/checkpoints/teacher.pt").read_bytes()
    printed(capfd, "train", "wedge", "--out", "unfinished-run", "--resume", *QUICK)
    assert Path("unfinished-run/checkpoints/teacher.pt").read_bytes() == teacher
    assert torch.load("unfinished-run/checkpoints/teacher-noise.pt")["iter"] == 2
    assert Controller.load("unfinished-run", method="rma").period == 0.4


@pytest.mark.slow
def test_a_run_is_fine_tuned_in_a_twin_and_its_graphs_take_the_released_inputs(capfd):
    options = ["--from", "finished-run", "--twin", "twin.json", "--out", "tuned"]
    found = printed(capfd, "train", "tblock", *options, *FINE_TUNE)
    assert [pairing["world"] for pairing in found["comparison"]] == ["twin", "default"]
    assert sum(result["successes"] for result in found["results"]) >= 18  # of 24: it kept what it had learned

    shapes = {"frame": (3, 7), "frames": (3, 25, 7), "goal": (3, 3), "com": (3, 2)}
    for graph, names in {"policy": ["frame", "goal", "com"], "dr": ["frame", "goal"], "estimator": ["frames"]}.items():
        session = onnxruntime.InferenceSession(f"tuned/{graph}.onnx")
        assert [each.name for each in session.get_inputs()] == names
        outputs = session.run(None, {name: np.full(shapes[name], 0.4, np.float32) for name in names})
        assert np.isfinite(outputs).all() and outputs[0].shape == (3, 2)


def test_a_deployment_is_identified_diagnosed_and_fitted_as_before(capfd):
    prior, twin = (json.loads(Path(name).read_text()) for name in ("prior.json", "twin.json"))
    found = printed(capfd, "identify", "tblock", "deployment/trial-001.csv", "--json")
    assert found["com"]["mean"] == pytest.approx(prior["mean"], abs=max(prior["sigma"]))
    assert printed(capfd, "diagnose", "finished-run", "deployment", "--json")["gap"] == "control"
    fitted = printed(capfd, "fit", "finished-run", "deployment", "--out", "again.json", "--json")
    assert fitted["pose_latency"] == pytest.approx(twin["pose_latency"], abs=0.005)


def test_a_calibration_and_a_prior_are_deployed(capfd):
    options = ["--robot", "sim", "--calibration", "calibration.json", "--prior", "prior.json", "--dry-run", "--json"]
    found = printed(capfd, "deploy", "finished-run", *options)
    assert {check["status"] for check in found["checks"]} == {"ok"}
    assert 0 < np.linalg.norm(np.subtract(found["target"], found["landing"])) <= 0.04
