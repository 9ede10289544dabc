import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phys2real import InputError
from phys2real.hardware.cell import EXAMPLE_CELL, read_cell
from phys2real.hardware.compatibility import check_pushable, fit_cell
from phys2real.hardware.connecting import find_cell
from phys2real.hardware.simulated_cell.client import DEFAULT_CELL, example_cell
from phys2real.hardware.simulated_cell.faults import parse_flaws
from phys2real.objects.pusher import Pusher
from phys2real.task.settings import GENERAL_TASK, TaskSettings

EXAMPLE = EXAMPLE_CELL.read_text()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("cell") / "cell.toml"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_cell(path)

    return read


def test_the_example_states_the_defaults_and_is_the_simulated_cell(read):
    assert read(EXAMPLE) == read(EXAMPLE.partition("# The rest")[0]) == DEFAULT_CELL


def test_the_former_name_of_the_pushers_section_means_the_same(read):
    former = EXAMPLE.replace("\n[pusher]", "\n[rod]").replace('kind = "rod"', "")
    assert read(former) == DEFAULT_CELL


@pytest.mark.parametrize("section", ["[pusher]", "[rod]"])
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("radius = 0.01", "", "both its radius and its length"),
        ("length = 0.12", "", "both its radius and its length"),
        ("radius = 0.01", "radius = 0.051", "at most 0.05"),
        ("[payload]\nmass = 0.1\ncom = [0, 0, 0.06]", "", "payload"),
    ],
)
def test_a_rod_has_no_default_size_or_payload_and_is_not_too_wide(read, section, old, new, complaint):
    rod = f"{section}\nradius = 0.01\nlength = 0.12\n[payload]\nmass = 0.1\ncom = [0, 0, 0.06]"
    text = f'table_height = 0.0\n{rod}\n[tracker]\nkind = "udp"'
    assert read(text) == DEFAULT_CELL
    with pytest.raises(InputError, match=complaint):
        read(text.replace(old, new))


def test_the_arm_is_told_a_slender_rods_inertia_and_the_hands_own():
    assert Pusher(length=0.2).shape.payload_moments(0.3) == pytest.approx((0.001, 0.001, 0.0005), rel=1e-12)
    assert Pusher(kind="hand").shape.payload_moments(1.46) == pytest.approx((0.002, 0.005, 0.0034), rel=1e-12)


@pytest.mark.parametrize("kind", ["optitrack", "apriltag"])
def test_the_examples_other_trackers_work_once_uncommented(read, kind):
    blocks = [block for block in EXAMPLE.split("\n\n") if "[tracker]" not in block or kind in block]
    text = "\n\n".join(re.sub("(?m)^# ", "", block) if kind in block else block for block in blocks)
    assert read(text).tracker.kind == kind
    assert read(text.replace(kind, kind.title()).replace("tag36h11", "Tag36H11")) == read(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_cell_saved_on_windows_reads_the_same(read, encoding):
    assert (
        read(EXAMPLE.replace("\n", "\r\n").replace("[pusher]", "[Pusher]").replace("mass =", "MASS ="), encoding)
        == DEFAULT_CELL
    )


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [
        ("pose_timeout", "pose_timeuot", "Check its spelling"),
        ('kind = "udp"', "", "Add it"),
        ('kind = "udp"', 'kind = "vicon"', "Write it as in"),
        ("port = 5005", "port = 500500", "Give a value within"),
        ("mass = 0.1", "mass = 100", "Give kilograms within"),
        ("pose_timeout = 0.15", "pose_timeout = 150", "Give seconds within"),
        ("force = 20.0", "force = 40.0", "See"),
    ],
)
def test_a_remedy_names_no_unit_but_that_of_the_key(read, old, new, remedy):
    with pytest.raises(InputError, match=rf"\)\. {remedy}") as refusal:
        read(EXAMPLE.replace(old, new))
    assert "metres" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flaw", "remedy"),
    [("object_mass=300", "Give kilograms"), ("marker_yaw=5", "Give radians"), ("rod_friction=9", "Give a value")],
)
def test_a_planted_flaw_out_of_range_is_told_its_own_unit(flaw, remedy):
    with pytest.raises(InputError, match=remedy):
        parse_flaws([flaw])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("table_height = 0.0", "", "table_height: Field required"),
        ("table_height = 0.0", "table_height = 0,02", "as TOML .*line 7"),
        ("table_height = 0.0", "table_height = nan", "table_height"),
        ("radius = 0.01", "radius = 0.0001", "pusher.radius"),
        ("length = 0.12", "length = 120", "pusher.length"),
        ("com = [0.0, 0.0, 0.06]", "com = [0, 0, 60]", "in metres"),
        ("half_angle = 1.2217", "half_angle = 70", "half_angle.*radians"),
        ("table_height = 0.0", "table_hieght = 0.0", "table_hieght"),
        ("pose_timeout", "pose_timeuot", "pose_timeuot"),
        ("speed = 0.1", "speed = 0.1\nSpeed = 0.2", "given twice"),
        ("force = 20.0", "force = 40.0", "reflex would come first"),
        ('kind = "udp"', 'kind = "vicon"', "'udp', 'optitrack', 'apriltag'"),
        ("format_version = 1", "format_version = 2", "newer release"),
        ("radius = 0.01", "radius = 0.015", "trained with 0.01 m"),
        ("speed = 0.1", "speed = 0.05", "it moves at 0.1 m/s, and limits.speed is 0.05"),
        ("step = 0.1", "step = 0.02", "steps are 0.04 m"),
        ("outer = 0.76", "outer = 0.5", "Widen"),
        ("inner = 0.33", "inner = 0.2", "reaches from 0.33 to 0.76"),
        ("table_height = 0.0", "table_height = -0.2", "reaches from 0.17 to 0.7 m"),
        ("force = 20.0", "force = 1.0", "to slide"),
    ],
)
def test_a_bad_cell_is_refused_with_its_cause(read, tblock, old, new, complaint):
    with pytest.raises(InputError, match=complaint):
        fit_cell(read(EXAMPLE.replace(old, new, 1)), tblock, TaskSettings())


def test_the_rod_is_held_against_the_runs_own(read, tblock):
    thin = TaskSettings(pusher=Pusher(radius=0.005, length=0.15))
    complaint = r"trained with 0\.005 m\. Fit such a pusher, use the run `any`, or train with --cell FILE"
    with pytest.raises(InputError, match=complaint):
        fit_cell(read(EXAMPLE), tblock, thin)
    assert fit_cell(example_cell(thin.pusher), tblock, thin).pusher == thin.pusher
    with pytest.raises(InputError, match=r"at most 0\.05 m"):
        example_cell(Pusher(radius=0.08))


@pytest.mark.parametrize(("trained", "fitted", "height"), [(0.04, 0.04, 0.04), (0.2, 0.12, 0.15)])
def test_no_training_excuses_a_flange_that_meets_the_object(tblock, trained, fitted, height):
    obj = tblock.model_copy(update={"height": height})
    task = TaskSettings(pusher=Pusher(length=trained))
    with pytest.raises(InputError, match=r"wrist clears only.*rod of"):
        check_pushable(example_cell(Pusher(length=fitted)), obj, None, task, push_anyway=False)


def test_an_arm_on_a_plate_keeps_the_default_workspace_but_for_what_is_too_near_a_singularity(read, tblock):
    cell = fit_cell(read(EXAMPLE.replace("table_height = 0.0", "table_height = -0.06")), tblock, TaskSettings())
    assert 0.74 < cell.workspace.outer < 0.76


def test_the_default_workspace_is_narrowed_for_the_long_rod_that_a_tall_object_needs(tblock):
    task = TaskSettings(pusher=Pusher(length=0.22))
    cell = fit_cell(example_cell(task.pusher), tblock.model_copy(update={"height": 0.21}), task)
    assert 0.65 < cell.workspace.outer < 0.74


def test_a_depth_camera_gets_more_clearance_unless_the_cell_states_one(tmp_path):
    (tmp_path / "cell.toml").write_text(EXAMPLE.replace("# clearance = 0.003", "clearance = 0.004"))
    cells = [(None, None), (None, "depth"), (tmp_path / "cell.toml", "depth")]
    assert [find_cell("sim", path, Pusher(), tracker).clearance for path, tracker in cells] == [0.003, 0.006, 0.004]


def test_the_table_is_what_the_cell_and_the_task_have_in_common(read):
    cell = read(EXAMPLE.replace("# table = ", "table = "))
    assert set(cell.with_table([(0, -1), (1, -1), (1, 0.2), (0, 0.2)]).table) == {
        (0, -0.6),
        (0.9, -0.6),
        (0.9, 0.2),
        (0, 0.2),
    }
    with pytest.raises(InputError, match="does not overlap"):
        cell.with_table([(1, 0), (2, 0), (2, 1)])


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 40), st.text('0123456789.-e[]"=\n#tinf, ', max_size=6))
def test_no_edit_gives_anything_but_a_cell_or_an_input_error(read, tblock, start, length, text):
    try:
        cell = fit_cell(read(EXAMPLE[:start] + text + EXAMPLE[start + length :]), tblock, TaskSettings())
    except InputError:
        return
    assert cell.workspace.outer <= 0.78
    assert cell.limits.step == 0.04


@pytest.mark.parametrize(("trained", "is_warned"), [(TaskSettings(), True), (GENERAL_TASK, False)])
def test_a_narrow_cell_is_warned_of_unless_the_policy_takes_any_workspace(caplog, read, tblock, trained, is_warned):
    fit_cell(read(EXAMPLE.replace("outer = 0.76", "outer = 0.6")), tblock, trained)
    assert ("may hinder" in caplog.text) == is_warned


@pytest.mark.parametrize("text", ["[table]\npolygon = [[0, 0], [1, 0], [1, 1]]", "table = [[0, 0], [1, 0], [1, 1]]"])
def test_a_table_in_the_wrong_place_is_told_where_to_go(read, text):
    with pytest.raises(InputError, match=r"above the(m all| first \[heading\])"):
        read(f"{EXAMPLE}\n{text}\n")


def test_a_misspelt_tracker_is_answered_with_the_kinds(read):
    with pytest.raises(InputError, match=r"'kind' must be one of .*'depth'.*, not 'dpeth'"):
        read(EXAMPLE.replace('kind = "udp"', 'kind = "dpeth"'))
