import math
import shutil

import pytest

from phys2real import InputError
from phys2real.objects.model import find_object
from phys2real.runs.objects import open_objects
from phys2real.runs.run import ConfiguredRun
from phys2real.task.file import TaskFile, changed
from phys2real.task.goals import Region
from phys2real.task.protocol import StandardTrial

BLOCK = "[[objects]]\nname = 'tblock'\nstart = [0.5, 0.2, 0]\ngoal = [0.5, -0.2, 0]\n"
HAMMER = "[[objects]]\nobject = 'hammer'\nstart = [0.5, -0.2, 1.57]\n"


@pytest.fixture
def opened(tmp_path):
    def open_text(text, run=None):
        (tmp_path / "task.toml").write_text(text)
        configured = (run or ConfiguredRun.open("any")).with_task(tmp_path / "task.toml")
        return configured, open_objects(configured)

    return open_text


def test_each_listed_object_is_opened_with_its_start_and_goal(opened, tmp_path):
    shutil.copytree(find_object("hammer"), tmp_path / "things" / "mallet")
    mallet = "[[objects]]\nobject = 'things/mallet/'\nstart = [0.3, 0.6]\nregion = [[0, 0], [0, 1], [1, 1]]\n"
    run, runs = opened(f"{BLOCK}{HAMMER}{mallet}prior = 'p.json'\n")
    assert {name: each.obj.name for name, each in runs.items()} == {
        "tblock": "tblock",
        "hammer": "hammer",
        "mallet": "hammer",
    }
    assert runs["mallet"].object_folder == tmp_path / "things" / "mallet"
    assert run.protocol.objects[2].prior == str(tmp_path / "p.json")
    assert run.protocol.object_goals == {"tblock": (0.5, -0.2, 0.0), "mallet": Region([(1, 1), (0, 1), (0, 0)])}
    starts = run.protocol.object_starts(2)
    assert starts == {"tblock": (0.5, 0.2, 0.0), "hammer": (0.5, -0.2, 1.57), "mallet": (0.3, 0.6, math.pi / 2)}


def test_objects_may_touch_at_the_start(opened):
    assert len(opened(BLOCK + "[[objects]]\nobject = 'tblock'\nname = 'b'\nstart = [0.7, 0.2, 0]")[1]) == 2


def test_the_list_replaces_the_runs_own_trial_and_is_not_stored(opened):
    run, _ = opened(BLOCK, ConfiguredRun.open("any").with_protocol(trial=StandardTrial(layout="gate", seconds=90)))
    assert run.protocol.trial == StandardTrial(seconds=90)
    assert changed(run.task, {"rate": 2}).protocol == run.protocol
    assert TaskFile.model_validate(run.task.model_dump()).protocol.objects == ()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (BLOCK + BLOCK, "two are called tblock"),
        (BLOCK + HAMMER.replace("-0.2", "0.25"), "starts of tblock and hammer .* overlap. Move"),
        (BLOCK + HAMMER.replace("-0.2, 1.57", "-0.02"), "at some of the yaws"),
        (BLOCK + HAMMER.replace("-0.2, 1.57", "0.22"), "overlap. Move them apart; they may touch"),
        (BLOCK + HAMMER.replace("hammer", "mug"), "lists mug .* not an object's folder"),
        ("".join(BLOCK.replace("tblock", f"b{n}") for n in range(17)), "17 are listed; list at most 16"),
        (BLOCK + HAMMER.replace("hammer", "~no-such-user/" + "x" * 300 + "/mug"), "not an object's folder"),
        ("table = [[0, -1], [1, -1], [1, 0], [0, 0]]\n" + BLOCK, "start of tblock .* is not on the table"),
        (BLOCK + "[[obstacles]]\npolygon = [[0.5, 0.2], [0.6, 0.2], [0.6, 0.3]]", "start of tblock .* an obstacle"),
        ("trial.start = [0.5, 0]\n" + BLOCK, "leave out trial.start"),
        ("trial.layout = 'gate'\n" + BLOCK, "leave out trial.layout"),
        (BLOCK.replace("[[objects]]", "[objects]"), r"head each one with \[\[objects\]\]"),
        (BLOCK + "region = [[0, 0], [1, 0], [1, 1]]", "both a goal and a region"),
        (HAMMER + "region = [[0, 0], [100, 0], [100, 100]]", "in metres"),
        (HAMMER, "none of the .* has a goal"),
        (BLOCK.replace("0.5, 0.2", "500, 200"), "start of tblock .* give metres"),
        (BLOCK.replace("-0.2, 0", "-0.2, 90"), "goal of tblock .* give radians"),
        (BLOCK.replace("start", "strat"), "strat: there is no such key"),
        (BLOCK.replace("'tblock'", '"a\\nb"'), "on one line"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(opened, text, complaint):
    with pytest.raises(InputError, match=complaint):
        opened(text)


def test_an_object_cannot_be_given_as_well(opened):
    with pytest.raises(InputError, match="leave out --object"):
        open_objects(opened(BLOCK)[0], "hammer")


def test_a_run_of_one_object_refuses_another(opened):
    with pytest.raises(InputError, match="Use the run `any`"):
        opened(BLOCK + HAMMER, ConfiguredRun.open("tblock"))
