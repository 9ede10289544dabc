"""Reading one object's moves from a folder in which the arm has arranged several."""

import pytest

import phys2real
from phys2real import InputError
from phys2real.evaluation.logged_trials import arranged_logs, open_setup, read_attempts
from phys2real.hardware.records import DeploymentFolder
from phys2real.objects.model import copy_object, find_object

PUSHED = ("block", "mallet", "block")


@pytest.fixture
def folder(released, tmp_path):
    """The released deployment's trial, repeated as a move of each of `PUSHED`. The last one ended before any push."""
    old, new = DeploymentFolder(released / "deployment"), DeploymentFolder(tmp_path / "logs")
    deployment = old.deployment().model_copy(update={"object": "", "outline": (), "objects": PUSHED[:2]})
    new.create(deployment)
    for name, obj in zip(PUSHED, ("tblock", "hammer"), strict=False):
        copy_object(find_object(obj), new.object_copy(deployment, name))
    header, *rows = old.log(1).read_text().splitlines()
    for number, name in enumerate(PUSHED, start=1):
        new.write_trial(old.trials()[0].model_copy(update={"number": number, "pushed": name, "success": number < 3}))
        new.log(number).write_text(
            f"{header},object_name\n" + "".join(f"{row},{name}\n" for row in rows) * (number < 3)
        )
    return new.path


def test_the_name_chooses_the_object_and_its_moves(folder):
    for paths in ([folder], sorted(folder.iterdir())):
        setup = open_setup("any", logs=paths, logged_name="block")
        attempts, _ = read_attempts(paths, setup, logged_name="block")
        assert setup.obj.name == "tblock"
        assert [(each.name, each.episode is not None) for each in attempts] == [
            ("trial-001", True),
            ("trial-003", False),
        ]
    assert open_setup("any", logs=[folder], logged_name="mallet").obj.name == "hammer"
    assert [log.name for log in arranged_logs(folder)] == ["trial-001.csv", "trial-002.csv"]


@pytest.mark.parametrize(
    ("run", "name", "complaint"),
    [
        ("any", None, "block and mallet. Choose one of them with --name"),
        ("tblock", None, "none of them is called tblock"),
        ("tblock", "mallet", "the outline of mallet is not that of tblock"),
    ],
)
def test_an_unclear_or_wrong_choice_is_refused(folder, run, name, complaint):
    with pytest.raises(InputError, match=complaint):
        read_attempts([folder], open_setup(run, logs=[folder], logged_name=name), logged_name=name)


def test_an_evaluations_logs_are_read_with_its_pusher(tmp_path):
    (tmp_path / "task.toml").write_text('pusher.kind = "foot"')
    options = {"object": "tblock", "task": tmp_path / "task.toml", "scenarios": ["random"], "episodes": 1, "seconds": 2}
    folder = phys2real.evaluate("any", methods=["dr"], record=True, out=tmp_path / "one", **options).folder
    for paths in ([folder], list(folder.glob("logs/*")), list(folder.glob("logs/*/*.csv"))):
        setup = open_setup("any", logs=paths)
        assert (setup.obj.name, setup.pusher_radius) == ("tblock", 0.03)

    (folder / "logs/random-filter").mkdir()
    with pytest.raises(InputError, match=r"2 scenarios or methods\. Give one folder, as in .*random-dr"):
        open_setup("any", logs=[folder])
    (folder / "logs").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="with --record"):
        open_setup("any", logs=[folder])
