import json
import shutil
from pathlib import Path

import pytest

from phys2real import InputError
from phys2real.evaluation.logged_trials import open_setup


@pytest.fixture
def deployed(released, tmp_path):
    """A copy of the released deployment, whose cell has a rod of the given radius."""

    def copy(radius):
        folder = Path(shutil.copytree(released / "deployment", tmp_path / f"rod-{radius}"))
        content = json.loads((folder / "deployment.json").read_text())
        content["cell"]["rod"]["radius"] = radius
        (folder / "deployment.json").write_text(json.dumps(content))
        return folder

    return copy


def test_the_radius_is_the_given_one_or_the_deployments_or_the_runs(deployed, run_copy):
    content = json.loads((run_copy / "run.json").read_text())
    content["settings"]["pusher"] = {"radius": 0.007}
    (run_copy / "run.json").write_text(json.dumps(content))
    folder = deployed(0.005)

    def radius(given, *logs):
        return open_setup(str(run_copy), given, logs).pusher_radius

    assert radius(0.002, folder) == 0.002
    assert radius(None, folder) == 0.005
    assert radius(None, Path("other.csv"), folder / "trial-001.csv") == 0.005
    assert radius(None, Path("other.csv")) == 0.007


def test_the_commands_take_the_deployments_rod(cli, deployed):
    folder = deployed(0.012)
    assert cli("fit", "tblock", folder, "--out", "twin.json")["pusher_radius"] == 0.012
    assert any("given as 12 mm" in text for text in cli("identify", "tblock", folder / "trial-001.csv")["warnings"])


@pytest.mark.parametrize("command", ["identify", "diagnose", "fit"])
def test_logs_of_different_rods_are_refused(cli, deployed, command):
    logs = [deployed(radius) / "trial-001.csv" for radius in (0.005, 0.01)]
    message = cli(command, "tblock", *logs, "--out", "out", status=2)
    assert "different radii: 5 mm in" in message
    assert "and 10 mm in" in message
    assert not Path("out").exists()


def test_a_speed_that_was_asked_for_is_no_gap_in_the_control_loop(cli):
    def control_gaps(*arguments):
        measurements = cli("diagnose", "any", "--object", "tblock", *arguments)["measurements"]
        return [each["name"] for each in measurements if each["gap"] == "control" and each["is_out"]]

    options = ["--object", "tblock", "--methods", "filter", "--scenarios", "top", "--episodes", 3, "--seconds", 8]
    cli("eval", "any", *options, "--record", "--speed", 0.25, "--out", "quick")
    (quick,) = json.loads(Path("quick/results.json").read_text())["evaluations"]
    assert (quick["speed"], quick["rate"]) == (0.25, 10)
    assert control_gaps("quick") == []

    shutil.copytree("quick/logs/top-filter", "bare")
    assert "control period" in control_gaps("bare")
    assert control_gaps("bare", "--speed", 0.25) == []

    cli("eval", "any", *options, "--record", "--out", "slow")
    assert "logs of one pace" in cli("diagnose", "any", "quick", "slow", status=2)


def test_a_deployment_gives_its_pace_unless_it_is_too_old_to_record_it(deployed):
    folder = deployed(0.01)
    assert open_setup("tblock", None, [folder]).pace == (0.1, 2.5)
    content = json.loads((folder / "deployment.json").read_text())
    (folder / "deployment.json").write_text(json.dumps(content | {"speed": 0.25, "period": 0.1}))
    assert open_setup("tblock", None, [folder]).pace == (0.25, 10)


def test_the_run_any_blames_the_object_for_another_outline(cli, deployed):
    assert "as --object" in cli("diagnose", "any", deployed(0.01), "--object", "hammer", status=2)


@pytest.mark.parametrize(
    "logs",
    [
        "deployment-obstacles",
        "deployment-obstacles/trial-001.csv",
        "evaluation/logs/random-dr",
        "evaluation/logs/random-filter/trial-0002.csv",
    ],
)
def test_a_run_for_any_object_takes_the_object_from_the_logs_folder(checkout, logs):
    path = checkout / "tests/released/format-2" / logs
    assert open_setup("any", logs=[path]).obj.name == "plate"
    assert open_setup("any", logs=[path], pushed="hammer").obj.name == "hammer"


def test_logs_of_two_objects_or_of_no_stated_object_are_refused(checkout, tmp_path):
    stored = checkout / "tests/released/format-2"
    with pytest.raises(InputError, match="different objects"):
        open_setup("any", logs=[stored / "deployment", stored / "deployment-obstacles"])
    with pytest.raises(InputError, match="--object"):
        open_setup("any", logs=[Path(shutil.copy(stored / "deployment/trial-001.csv", tmp_path))])
