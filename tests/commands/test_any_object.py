"""`train`, `eval` and `deploy` with a run that takes any object."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from phys2real import Controller, deploy, evaluate
from phys2real.commands.main import main
from phys2real.geometry.poses import polar, within
from phys2real.objects.folder import write_prism_folder
from phys2real.objects.model import find_object, flat_object
from phys2real.runs.run import Run

GOALS = (0.5, 0.05, 0.3), (0.56, 0.15, -0.3)
TWO_GOALS = f"[trial]\nstart = [0.5, 0.15, 0.0]\ngoal = {list(GOALS[0])}\nthen = [{list(GOALS[1])}]\nseconds = 20\n"


def prism(name, outline):
    Path(name).mkdir()
    write_prism_folder(Path(name), flat_object(name, outline, 0.03, 0.2))
    return name


def task_file(text):
    Path("task.toml").write_text(text)
    return "task.toml"


@pytest.mark.slow
def test_unseen_objects_are_pushed_from_anywhere_to_anywhere_and_pooled():
    hook = prism(
        "hook",
        [
            (-0.05, -0.09),
            (0.05, -0.09),
            (0.05, -0.02),
            (0.03, -0.02),
            (0.03, -0.07),
            (-0.03, -0.07),
            (-0.03, 0.09),
            (-0.05, 0.09),
        ],
    )
    disc = prism("disc", polar(0.06, np.linspace(0, 2 * np.pi, 40, endpoint=False)).tolist())
    found = evaluate("any", object=[hook, disc], methods="fused", episodes=12, task=task_file("trial.random = true"))
    (pooled,) = found.findings.over_objects
    assert pooled.result.episodes == 24 and pooled.result.success_rate >= 0.8
    assert [result["object"] for result in found.to_json()["results"]] == ["hook", "disc"]
    with (found.folder / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sum(int(row["fine"]) for row in rows) == pooled.result.fine_successes
    assert len({row["goal_x"] for row in rows}) == 12 and "Pushing 2 objects" in found.report.read_text()


@pytest.mark.slow
def test_a_trial_succeeds_only_if_every_goal_is_met():
    options = {"object": "tblock", "methods": "dr", "episodes": 6, "scenarios": "top"}
    (evaluation,) = evaluate("any", task=task_file(TWO_GOALS), **options).findings.evaluations
    example = evaluation.episodes["top", "dr"][evaluation.example]
    assert evaluation.results[0].success_rate >= 0.8 and example.t[-1] == pytest.approx(40)
    assert all(within(example.true_pose[row], goal, (0.03, 0.35)) for row, goal in zip((50, 100), GOALS, strict=True))

    too_far = "[trial]\nstart = [0.5, 0.3, 0.0]\ngoal = [0.5, -0.3, 0.0]\nthen = [[0.5, -0.3, 0.0]]\nseconds = 6\n"
    (evaluation,) = evaluate("any", task=task_file(too_far), **options | {"seconds": None}).findings.evaluations
    assert evaluation.results[0].successes == 0 and 6 <= evaluation.results[0].time <= 12


@pytest.mark.slow
def test_beside_a_run_of_one_object_it_takes_that_object():
    (pairing,) = evaluate(["any", "hammer"], methods="dr", episodes=4, seconds=2).findings.pairings
    assert (pairing.object, pairing.pairing.old.episodes, pairing.pairing.new.episodes) == ("hammer", 4, 4)


@pytest.mark.slow
def test_generated_shapes_train_into_a_run_with_policies_among_obstacles(brief):
    among = ["--obstacle-iterations", "1"]
    assert main(["train", "any", *brief, "--episodes", "1", *among]) == 0
    assert {"policy-obstacles", "dr-obstacles"} < Run.open("runs/any").info.graphs.keys()
    assert Run.open("runs/any").info.command.startswith("phys2real train any ")


@pytest.mark.long
def test_several_objects_train_into_one_run_that_keeps_them(capfd, caplog, tiny):
    shutil.copytree(find_object("tblock"), "copy")
    options = [*tiny, "--task", task_file("trial.seconds = 1"), "--out", "both", "--json"]
    assert main(["train", "copy", "hammer", "tblock", *options]) == 0
    assert {result["object"] for result in json.loads(capfd.readouterr().out)["results"]} == {"tblock", "hammer"}
    shutil.rmtree("copy")
    assert [folder.name for folder in Run.open("both").trained_folders] == ["tblock-1", "hammer", "tblock-3"]
    assert len(evaluate("both", methods="dr", episodes=1).findings.evaluations) == 3
    Controller.load("both", method="dr", object=[(0, 0), (0.1, 0), (0, 0.1)])
    assert "and not on outline" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "any"], "--object"),
        (["deploy", "any", "--robot", "sim"], "--object"),
        (["eval", "tblock", "--object", "hammer"], "tblock alone"),
        (["deploy", "tblock", "--object", "hammer", "--robot", "sim"], "tblock alone"),
        (["eval", "any", "--object", "hammer", "--task", "task.toml"], "too small for hammer"),
        (["eval", "any", "--object", "hammer", "tblock", "--sweep"], "one object"),
        (["train", "tblock", "hammer", "--num-envs", "1"], "Raise --num-envs"),
        (["train", "tblock", "--obstacle-iterations", "5"], "--from any"),
        (["train", "any", "tblock"], "goes alone"),
        (["train", "any", "--from", "tblock"], "only ever push tblock"),
        (["train", "tblock", "hammer", "--twin", "twin.json"], "one object"),
        (["diagnose", "any", "task.toml"], "--object"),
        (["eval", "any", "--object", "task.toml"], "phys2real import"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(capfd, arguments, message):
    task_file("[workspace]\ninner = 0.4\nouter = 0.68")
    assert main(arguments) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line and [path.name for path in Path().iterdir()] == ["task.toml"]


@pytest.mark.slow
def test_a_rehearsal_goes_through_its_goals_with_a_thin_rod_inside_a_polygon():
    wedge = prism("wedge", [(-0.05, -0.06), (0.05, -0.06), (0.02, 0.06), (-0.03, 0.06)])
    polygon = "[workspace]\npolygon = [[0.3, -0.1], [0.75, -0.1], [0.75, 0.35], [0.3, 0.35]]\n"
    goals = [0.5, 0.08, 0.0], [0.5, 0.01, 0.0]
    in_turn = f"[trial]\nstart = [0.5, 0.15, 0.0]\ngoal = {goals[0]}\nthen = [{goals[1]}]\nseconds = 10\n"
    result = deploy("any", "sim", object=wedge, task=task_file(f"{in_turn}{polygon}[pusher]\nradius = 0.005"))
    (trial,) = result.trials
    assert (trial.success, trial.goals_met) == (True, 2) and within(trial.end, goals[1], (0.03, 0.35))
    log = np.genfromtxt(result.folder / "trial-001.csv", delimiter=",", names=True)
    last_of_first = np.flatnonzero(log["goal_y"] == goals[0][1])[-1]
    assert within([log[f"object_{part}"][last_of_first] for part in ("x", "y", "yaw")], goals[0], (0.03, 0.35))
    assert log["command_y"].min() >= -0.1 and log["command_y"].max() <= 0.35
    assert log["com_sigma_y"][last_of_first + 25] < log["prior_sigma_y"][last_of_first]
