import math
import re
import tomllib

import pytest
from pydantic import ValidationError

from phys2real import InputError
from phys2real.task.file import EXAMPLE_TASK, TaskFile, read_task
from phys2real.task.presets import FEATURE_SETS, POLICY_TERMS, REWARD_TERMS
from phys2real.task.settings import TaskSettings, Variety


@pytest.fixture
def read(tmp_path):
    def read_text(text, base=None, encoding="utf-8"):
        (tmp_path / "task.toml").write_text(text, encoding)
        return read_task(tmp_path / "task.toml", base or TaskFile())

    return read_text


def test_the_example_holds_the_defaults_and_every_key_that_users_set():
    assert read_task(EXAMPLE_TASK, TaskFile().with_settings(rate=1, window=3)) == TaskFile()
    keys = tomllib.loads(EXAMPLE_TASK.read_text()).keys()
    assert TaskFile().model_dump().keys() - keys == {
        "correction",
        "focus",
        "frame",
        "max_step",
        "obstacles",
        "table",
        "variety",
    }  # of a twin or of `train any`, or only there as a comment


def test_the_example_names_every_built_in_term():
    assert {*FEATURE_SETS, *POLICY_TERMS, *REWARD_TERMS} <= set(re.findall(r"\w+", EXAMPLE_TASK.read_text()))


def test_the_examples_commented_keys_are_usable(read):
    lines = [
        line.removeprefix("# ") if re.match(r"# (\w+ = |\[)", line) else line
        for line in EXAMPLE_TASK.read_text().splitlines()
        if not line.startswith("speed")  # max_step takes its place
    ]
    first = next(index for index, line in enumerate(lines) if line.startswith("[[objects]]"))
    objects, lines[first : first + 7] = lines[first : first + 7], []
    for left_out in ("goal", "region"):
        (listed,) = read("\n".join(line for line in objects if not line.startswith(left_out))).protocol.objects
        assert getattr(listed, left_out) is None and listed.wanted is not None
    assert read("\n".join(line for line in lines if not line.startswith("then"))).protocol.trial.layout == "clutter"
    task = read("\n".join(line for line in lines if not line.startswith("layout")))
    assert len(task.surroundings.obstacles) == 1
    assert (task.settings.goals.reach, len(task.trial_goals), task.settings.variety) == ((0.40, 0.66), 3, Variety())


def test_a_file_changes_only_its_own_keys(read):
    base = TaskSettings(window=5, pusher={"length": 0.1})
    task = read(
        "rate = 5\n[pusher]\nradius = 0.005\n[rewards]\nsuccess = 0\n'My.Terms:Gentle' = -1", TaskFile(settings=base)
    )
    found = task.settings
    assert (found.window, found.pusher.length, found.pusher.radius, found.max_step) == (5, 0.1, 0.005, 0.02)
    assert found.rewards == base.rewards | {"success": 0, "My.Terms:Gentle": -1}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("workspace.outter = 0.7", "workspace.outter: there is no such key"),
        ("workspace.half_angle = 50", r"1\.5707\)"),
        ("trial.goal = [0.5, -0.2]", 'goal_yaw = "free"'),
    ],
)
def test_a_slip_is_named_in_plain_words(read, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read(text)


@pytest.mark.parametrize(
    ("text", "remedy", "units"),
    [
        ("raet = 2", "Check its spelling", []),
        ("[pusher]\ntable = [[0, -1], [1, -1], [1, 1]]", "above them all", []),
        ("rate = 2,5", "Write it as in", []),
        ("goal_yaw = 'any'", "Write it as in", []),
        ("[[obstacles]]\nheight = 0.1", "Add it", []),
        ("[rewards]\nprogres = 2", "one of: progress", []),
        ("[randomisation]\nrod_friction = [0.8, 0.2]", "lower bound first", []),
        ("[randomisation]\nrod_friction = [20, 80]", "a coefficient", []),
        ("near_start_share = 20", "within that limit", []),
        ("rate = 100", "hertz", []),
        ("[pusher]\nradius = 10", "within that limit", ["metres"]),
        ("[pusher]\nradius = '1 cm'", "plain number", ["metres"]),
        ("[workspace]\nouter = 600", "beyond", ["metres"]),
        ("[workspace]\nhalf_angle = 70", "within that limit", ["radians"]),
        ("[trial]\ngoal = [0.5, 0, 90]", "more than a turn", ["radians"]),
        ("[trial]\nseconds = 40000", "within that limit", ["seconds"]),
        ("[tolerances]\nsuccess = [3, 20]", "within that limit", ["metres", "radians"]),
    ],
)
def test_each_error_gets_the_remedy_that_fits_it_and_only_its_own_units(read, text, remedy, units):
    with pytest.raises(InputError, match=remedy) as refusal:
        read(text)
    assert re.findall(r"(?<= )(?:metres|radians|seconds)", str(refusal.value)) == units


def test_a_missing_file_is_not_blamed_on_units(tmp_path):
    with pytest.raises(InputError, match="Check the path"):
        read_task(tmp_path / "task.toml", TaskFile())


def test_an_obstacles_key_in_two_letter_cases_is_not_overwritten(read):
    with pytest.raises(InputError, match="'height' is given twice"):
        read("[[obstacles]]\npolygon = [[0.6, 0], [0.7, 0], [0.7, 0.1]]\nheight = 0.2\nHeight = 0.02")


def test_an_empty_file_is_warned_of(read, caplog):
    assert read("# rate = 5\n") == TaskFile()
    assert "sets nothing" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(read, encoding):
    assert read("[Pusher]\r\n\r\nRADIUS = 0.005\r\n", encoding=encoding) == read("[pusher]\nradius = 0.005")


def test_the_standard_trial_moves_into_a_smaller_table(read):
    task = read("[workspace]\ninner = 0.33\nouter = 0.62\nhalf_angle = 0.6")
    start, goal = task.trial_start(2), task.trial_goal
    assert task.settings.goal_area.contains(*start[:2]) and task.settings.goal_area.contains(*goal[:2])
    assert start[2] == math.pi / 2 and math.dist(start[:2], goal[:2]) > 0.3


def test_goals_of_the_default_task_stay_accepted_in_a_cells_workspace():
    in_cell = TaskSettings(workspace={"inner": 0.33, "outer": 0.76})
    assert all(in_cell.accepts_goal(x, 0) for x in (0.40, 0.5, 0.66))
    assert not any(in_cell.accepts_goal(x, 0) for x in (0.39, 0.67))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rate = ", "as TOML"),
        ("raet = 2", "raet"),
        ("rate = 20\nmax_step = 0.04", "exceed the pusher's"),
        ("rate = nan", "rate"),
        ("format_version = 2", "newer release"),
        ("pusher = 0.005", "pusher"),
        ("[pusher]\nradius = 5", "pusher.radius"),
        ("[workspace]\nouter = 600", "workspace.outer"),
        ("[workspace]\nhalf_angle = 70", "half_angle"),
        ("[workspace]\nhalf_angle = 0.1", "no room"),
        ("[workspace]\ninner = 0.7\nouter = 0.3", "inner must be less than"),
        ("[randomisation]\nrod_friction = [0.8, 0.2]", "lower bound first"),
        ("[randomisation]\nposition_noise = [0, 1]", "position_noise"),
        ("[randomisation]\npose_latency = [0, 40]", "at most 0.4; give seconds"),
        ("[goals]\nreach = [0.5, 0.9]", "goals reach outside"),
        ("[starts]\nyaw = [-90, 90]", "more than a turn"),
        ("[trial]\ngoal = [0.3, 0, 0]", "could not get around"),
        ("[trial]\ngoal = [0.5, 0, 90]", "more than a turn"),
        ("[trial]\nstart = [50, 20]", "trial.start"),
        ("[tolerances]\nsuccess = [0.03, 20]", "tolerances.success"),
        ("[tolerances]\nsuccess = [0.005, 0.3]", "tight must be within"),
        ("[rewards]\nprogres = 2", "one of: progress"),
        ("observations = ['rod']", "no observation term"),
        ("observations = 'object_frame'", "give a list"),
        ("observations = []", "observations"),
    ],
)
def test_a_bad_file_names_its_cause(read, text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(text)
    assert "task.toml" in str(refusal.value)


def test_impossible_settings_are_refused_without_a_file_too():
    with pytest.raises(ValidationError, match="no room"):
        TaskSettings(goal_margin=0.3)
