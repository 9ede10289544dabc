"""A run that has trained also finishes: its final evaluation runs, or else the task is refused beforehand."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from phys2real import Controller, InputError
from phys2real.commands.main import main
from phys2real.runs.run import SHIPPED_RUNS, Run
from phys2real.task.presets import GENERAL

STORED = Path(__file__).parents[1] / "released/format-2"
BRIEFLY = ["--finetune-iterations", "1", "--student-iterations", "1", "--num-envs", "16"]
EVALUATION = ["--no-verify", "--episodes", "1", "--json"]
BLOCK = "[[obstacles]]\npolygon = [[0.66, -0.03], [0.72, -0.03], [0.72, 0.03], [0.66, 0.03]]\n"


@pytest.fixture(autouse=True)
def short_trials(in_empty_folder):
    Path("short.toml").write_text("[trial]\nseconds = 1\n")


def printed(capfd, *arguments):
    status = main(list(map(str, arguments)))
    output = capfd.readouterr()
    assert status == 0, output.err
    return output.out


def worlds(text):
    return [pairing["world"] for pairing in json.loads(text)["comparison"]]


def wall_with_gate(width):
    """Across the standard trial's way."""
    spans = [(0.1, 0.53 - width / 2), (0.53 + width / 2, 0.9)]
    return "".join(
        f"[[obstacles]]\npolygon = [[{a}, -0.01], [{b}, -0.01], [{b}, 0.01], [{a}, 0.01]]\n" for a, b in spans
    )


@pytest.mark.slow
def test_the_next_step_after_fitting_with_any_is_taken_and_a_release_that_failed_there_is_resumed(capfd):
    fitted = printed(capfd, "fit", "any", STORED / "deployment", "--object", "tblock", "--out", "twin.json")
    command = shlex.split(fitted.partition("Next step: phys2real ")[2])
    assert worlds(printed(capfd, *command, "--task", "short.toml", *BRIEFLY, *EVALUATION)) == ["twin", "default"]
    kept = json.loads(Path("NEW_RUN/parent/run.json").read_text())["graphs"]
    assert kept.keys() == {path.stem for path in Path("NEW_RUN/parent").glob("*.onnx")}

    # The release listed all of the parent's graphs, kept one, and stopped before it had finished.
    shutil.copyfile(SHIPPED_RUNS / "any/run.json", "NEW_RUN/parent/run.json")
    Path("NEW_RUN/parent/policy-obstacles.onnx").unlink()
    Path("NEW_RUN/.unfinished").touch()
    assert worlds(printed(capfd, *command, "--task", "short.toml", *BRIEFLY, *EVALUATION)) == ["twin", "default"]


@pytest.mark.slow
def test_runs_are_compared_among_obstacles_though_a_logged_failure_began_where_one_stands(capfd):
    twin = json.loads((STORED / "twin.json").read_text())
    twin["failures"] = [{"start": [0.64, 0.0, 0.0], "goal": [0.5, -0.2, 0.0], "rod": [0.5, 0.2]}]
    Path("twin.json").write_text(json.dumps(twin))
    Path("task.toml").write_text(f"[trial]\nseconds = 1\n{BLOCK}")
    options = ["--from", "any", "--twin", "twin.json", "--task", "task.toml", *BRIEFLY, *EVALUATION]
    assert worlds(printed(capfd, "train", "tblock", *options)) == ["twin", "twin, logged failures", "default"]

    fitted = Run.open("runs/tblock")
    assert (fitted.settings.preset, fitted.settings.variety, fitted.obj.name) == (GENERAL, None, "tblock")
    with pytest.raises(InputError, match="tblock alone"):
        Controller.load("runs/tblock", object="hammer")


@pytest.mark.parametrize(
    "task",
    [wall_with_gate(0.03), "table = [[0.2, -0.15], [0.8, -0.15], [0.8, 0.5], [0.2, 0.5]]"],
    ids=["a gate that is too narrow", "a goal beyond the table's edge"],
)
def test_a_task_with_no_route_is_refused_before_anything_is_trained(capfd, tiny, task):
    Path("task.toml").write_text(task)
    assert main(["train", "tblock", "--task", "task.toml", "--out", "run", *tiny]) == 2
    assert "final evaluation cannot run with tblock" in capfd.readouterr().err
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_for_any_object_is_tried_on_the_built_in_objects_that_its_task_suits(capfd):
    """The hammer is 33 cm long, so at some of its yaws it would start on the block. The T-block would not."""
    block = "[[obstacles]]\npolygon = [[0.47, 0.36], [0.53, 0.36], [0.53, 0.42], [0.47, 0.42]]\n"
    Path("task.toml").write_text(f"[trial]\nseconds = 1\n{block}")
    options = ["--from", "any", "--task", "task.toml", *BRIEFLY, *EVALUATION]
    found = json.loads(printed(capfd, "train", "any", *options))
    assert {result["object"] for result in found["results"]} == {"tblock"}
