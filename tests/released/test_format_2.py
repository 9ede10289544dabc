"""What users stored with format 2 opens whole, and gives what it gave then.

How an object is taken around obstacles is free to change, so the targets are those on a free table.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

from phys2real import Controller
from phys2real.commands.main import main
from phys2real.hardware.cell import read_cell
from phys2real.objects.model import load_object
from phys2real.runs.run import Run
from phys2real.viewer.replays import read_replays

STORED = Path(__file__).with_name("format-2")
TARGETS = json.loads((STORED / "targets.json").read_text())
QUICK = ["--no-verify", "--episodes", "1", "--json"]
FINE_TUNE = ["--finetune-iterations", "1", "--student-iterations", "1", "--num-envs", "16", *QUICK]
DRY_RUN = ["--robot", "sim", "--dry-run", "--json"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def printed(capfd, *arguments):
    status = main(arguments)
    output = capfd.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


def stored_json(path):
    return json.loads((STORED / path).read_text())


def assert_holds(opened, stored, where):
    """Every stored value is in what was opened, which may have gained keys since."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version"}:
            is_renamed = key == "rod" and isinstance(stored[key], dict)  # a cell's or a calibration's pusher
            assert_holds(opened["pusher" if is_renamed else key], stored[key], f"{where}.{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(opened, stored, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert opened == stored, where


def assert_same_targets(run, method, tolerance):
    stored = TARGETS[run][method]
    controller = Controller.load(run, stored["prior"], method, object=stored["object"])
    controller.reset(stored["goal"])
    for step in stored["steps"]:
        assert controller.step(step[:3], step[3:5]) == pytest.approx(step[5:7], abs=tolerance)
        assert controller.belief.mean == pytest.approx(step[7:], abs=tolerance)


@pytest.mark.parametrize("run", sorted(TARGETS))
@pytest.mark.parametrize("method", ["vlm", "dr", "rma", "fused"])
def test_a_run_gives_the_same_targets(run, method):
    assert_same_targets(run, method, 1e-4)


@pytest.mark.parametrize("run", sorted(TARGETS))
def test_the_filter_learns_the_same_centre_of_mass_from_the_same_pushes(run):
    """The filter may improve, so its estimate need only end much nearer to the released one than the prior is."""
    stored = TARGETS[run]["filter"]
    controller = Controller.load(run, stored["prior"], "filter", object=stored["object"])
    controller.reset(stored["goal"])
    targets = [controller.step(step[:3], step[3:5]) for step in stored["steps"]]
    assert targets[0] == pytest.approx(stored["steps"][0][5:7], abs=1e-4)
    released = np.array(stored["steps"][-1][7:])
    assert np.linalg.norm(controller.belief.mean - released) < np.linalg.norm(controller.prior.mean - released) / 3


@pytest.mark.parametrize("run", ["general-run", "tuned-run", "unfinished-run", "unfinished-general-run"])
def test_a_run_keeps_its_task_and_its_phases(run):
    assert_holds(Run.open(run, finished=False).info.model_dump(mode="json"), stored_json(f"{run}/run.json"), run)


@pytest.mark.parametrize("folder", ["plate", "seen"])
def test_an_object_keeps_its_shape(folder):
    assert_holds(load_object(folder).model_dump(mode="json"), stored_json(f"{folder}/object.json"), folder)


def test_a_cell_file_and_a_task_file_keep_their_values():
    cell, task = (tomllib.loads(Path(name).read_text()) for name in ("cell.toml", "task.toml"))
    assert_holds(read_cell(Path("cell.toml")).model_dump(mode="json"), cell, "cell")
    assert_holds(Run.open("general-run").configured().with_task("task.toml").task.model_dump(mode="json"), task, "task")


@pytest.mark.parametrize(
    ("folder", "successes", "obstacles"),
    [
        ("deployment", [True], 0),
        ("deployment-obstacles", [True], 2),
        ("deployment-depth", [False], 0),
        ("evaluation", [True] * 4, 1),
    ],
)
def test_stored_trials_are_replayed_whole(folder, successes, obstacles):
    trials = read_replays(Path(folder)).trials
    assert [trial.success for trial in trials] == successes
    for trial in trials:
        assert len(trial.scenery.obstacles) == obstacles
        assert len(trial.episode().t) == len(trial.log.read_text().splitlines()) - 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["tuned-run", "--scenarios", "top"],
        ["general-run", "--object", "seen"],
        ["general-run", "--object", "plate", "--task", "task.toml"],
    ],
    ids=["object frame", "an object from the camera", "among obstacles"],
)
def test_a_run_is_evaluated(capfd, arguments):
    found = printed(capfd, "eval", *arguments, "--methods", "fused", "--episodes", "8", "--json")
    (result,) = found["results"]
    assert result["successes"] >= 7


def test_a_method_that_was_learned_from_demonstrations_gives_a_target():
    """It had two gradient steps, so it can only be asked to run."""
    controller = Controller.load("general-run", method="diffusion", object="plate")
    controller.reset((0.5, -0.2, 0.0))
    rod = np.array([0.47, 0.31])
    assert 0 < np.linalg.norm(controller.step((0.5, 0.15, 0.8), rod) - rod) <= 0.0401


@pytest.mark.slow
@pytest.mark.parametrize(("run", "trained_on"), [("tuned-run", "tblock"), ("general-run", "any")])
def test_graphs_that_are_made_again_from_its_checkpoints_give_the_same_targets(capfd, run, trained_on):
    printed(capfd, "train", trained_on, "--out", run, "--resume", *QUICK)
    for method in ("vlm", "dr", "fused"):
        assert_same_targets(run, method, 2e-4)
    assert Run.open(run).info.graphs.keys() == stored_json(f"{run}/run.json")["graphs"].keys()  # `imitate`'s too


@pytest.mark.slow
def test_an_unfinished_run_carries_on_from_its_checkpoints(capfd):
    teacher = Path("unfinished-run/checkpoints/teacher.pt").read_bytes()
    printed(capfd, "train", "plate", "--out", "unfinished-run", "--resume", *QUICK)
    assert Path("unfinished-run/checkpoints/teacher.pt").read_bytes() == teacher
    assert torch.load("unfinished-run/checkpoints/teacher-noise.pt")["iter"] == 2
    assert Controller.load("unfinished-run", method="rma").period == 0.4


@pytest.mark.long
def test_an_unfinished_run_of_several_objects_carries_on_among_obstacles(capfd):
    printed(capfd, "train", "plate", "tblock", "--out", "unfinished-general-run", "--resume", *QUICK)
    assert torch.load("unfinished-general-run/checkpoints/teacher.pt")["iter"] == 2
    graphs = Run.open("unfinished-general-run").info.graphs
    assert graphs.keys() == {"policy", "dr", "estimator", "policy-obstacles", "dr-obstacles"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "obj"), [pytest.param("tuned-run", "tblock", marks=pytest.mark.long), ("general-run", "plate")]
)
def test_a_run_is_fine_tuned_and_keeps_what_it_had_learned(capfd, parent, obj):
    found = printed(capfd, "train", obj, "--from", parent, "--out", "new", *FINE_TUNE)
    assert np.mean([result["success_rate"] for result in found["results"]]) >= 0.6


def test_a_deployment_is_identified_diagnosed_and_fitted_as_before(capfd):
    prior, twin = stored_json("prior.json"), stored_json("twin.json")
    found = printed(capfd, "identify", "tblock", "deployment/trial-001.csv", "--json")
    assert found["com"]["mean"] == pytest.approx(prior["mean"], abs=max(prior["sigma"]))
    assert printed(capfd, "diagnose", "tblock", "deployment", "--json")["gap"] == "control"
    fitted = printed(capfd, "fit", "tblock", "deployment", "--out", "again.json", "--json")
    assert fitted["pose_latency"] == pytest.approx(twin["pose_latency"], abs=0.005)
    assert fitted["marker_x"] == pytest.approx(twin["marker_x"], abs=0.002)


@pytest.mark.parametrize(
    ("logs", "obj", "attempts"),
    [("deployment-obstacles", "plate", 1), ("deployment-depth", "seen", 1), ("evaluation/logs/random-dr", "plate", 2)],
)
def test_logs_of_a_run_for_any_object_are_diagnosed(capfd, logs, obj, attempts):
    assert printed(capfd, "diagnose", "general-run", logs, "--object", obj, "--json")["attempts"] == attempts


@pytest.mark.parametrize(
    "command",
    [
        "tuned-run --prior deployment/belief-001.json",
        "general-run --object plate --calibration calibration.json --cell cell.toml --task task.toml",
        pytest.param(
            "general-run --object seen --tracker depth --calibration calibration-depth.json", marks=pytest.mark.slow
        ),
    ],
    ids=["a prior", "a marker's calibration, among obstacles", "a depth camera's calibration and object"],
)
def test_stored_files_are_deployed(capfd, command):
    found = printed(capfd, "deploy", *command.split(), *DRY_RUN)
    assert {check["status"] for check in found["checks"]} == {"ok"}
    assert 0 < np.linalg.norm(np.subtract(found["target"], found["landing"])) <= 0.0401
