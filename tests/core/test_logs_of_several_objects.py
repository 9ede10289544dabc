import csv

import numpy as np
import pytest

from phys2real import InputError
from phys2real.core.episode import NO_OBJECT, Episode, ObjectTrack
from phys2real.core.logs.reading import read_log
from phys2real.core.logs.selection import pushes_in
from phys2real.core.logs.writing import PushLogWriter, write_episode

NAMES = ('=mug, "red"', "box")
GOALS = ((0.6, 0.1, 0.0), (0.6, -0.1, 2.0))


def two_moves(nudge=0.0):
    """The pusher moves the mug in rows 0 to 49, is lifted in rows 50 to 99, and moves the box in rows 100 to 149."""
    rows = np.arange(150)

    def ramp(first, end):
        return np.interp(rows, (first, end), (0, 1))

    mug = np.column_stack([0.5 + 0.1 * ramp(0, 49) + nudge * ramp(120, 149), np.full(150, 0.1), np.zeros(150)])
    box = np.column_stack([0.5 + 0.1 * ramp(100, 149), np.full(150, -0.1), np.full(150, 2.0)])
    rod = np.column_stack([0.45 + 0.1 * (ramp(0, 49) - ramp(55, 95) + ramp(100, 149)), 0.1 - 0.2 * ramp(55, 95)])
    pushed = np.select([rows < 50, rows < 52], [0, NO_OBJECT], 1)
    return Episode(
        t=0.02 * rows,
        pose=np.where(pushed[:, None] == NO_OBJECT, np.nan, np.where(pushed[:, None] == 0, mug, box)),
        rod=rod,
        goal=GOALS[1],
        earlier_goals=((49, GOALS[0]),),
        pusher_height=np.where((rows >= 50) & (rows < 100), 0.07, 0.005),
        objects=(ObjectTrack(NAMES[0], mug, mug), ObjectTrack(NAMES[1], box, box)),
        pushed=pushed,
    )


@pytest.fixture
def logged(tmp_path):
    def write_and_read(episode):
        write_episode(tmp_path / "log.csv", episode, 1)
        return read_log(tmp_path / "log.csv", 0.05, in_full=True)

    return write_and_read


def test_an_episode_is_read_back_and_names_stay_text(logged):
    written = two_moves()
    log = logged(written)
    (read,) = log.episodes
    assert not log.warnings and [track.name for track in read.objects] == list(NAMES)
    for field in ("pose", "pushed", "pusher_height"):
        np.testing.assert_allclose(getattr(read, field), getattr(written, field), atol=1e-6)
    np.testing.assert_allclose([each.pose for each in read.objects], [each.pose for each in written.objects], atol=1e-6)
    assert (read.goal, read.earlier_goals) == (written.goal, written.earlier_goals)
    assert not any(cell.startswith("=") for row in csv.reader(log.path.read_text().splitlines()) for cell in row)


def test_a_log_that_is_written_row_by_row_is_read_back(tmp_path):
    writer = PushLogWriter(tmp_path / "log.csv", NAMES, "box")
    for row in range(3):
        cells = {"t": 0.02 * row, "pusher_x": 0.4, "pusher_y": 0.0, "object_x": 0.5, "object_y": 0.0, "object_yaw": 1.0}
        writer.write(cells, {NAMES[0]: None if row == 1 else (0.6, 0.2, 0.0)})
    writer.close()
    (read,) = read_log(tmp_path / "log.csv", 0.05).episodes
    np.testing.assert_array_equal(read.objects[0].pose[:, 0], [0.6, np.nan, 0.6])
    assert read.pushed.tolist() == [1, 1, 1] and read.objects[1].pose.tolist() == [[0.5, 0.0, 1.0]] * 3


@pytest.mark.parametrize(("own_name", "given", "index"), [("box", None, 1), ("cup", NAMES[0], 0), ("box", NAMES[0], 0)])
def test_only_the_chosen_objects_pushes_are_kept(logged, own_name, given, index):
    written = two_moves()
    ((push,),) = (log.episodes for log in pushes_in([logged(written)], own_name, 0.05, given))
    np.testing.assert_allclose(push.pose, written.objects[index].pose[100 * index :][:50], atol=1e-6)
    assert (push.goal, push.earlier_goals) == (GOALS[index], ())


@pytest.mark.parametrize(("given", "complaint"), [(None, "none of them is called cup"), ("pen", "never pen")])
def test_an_unclear_choice_is_refused(logged, given, complaint):
    with pytest.raises(InputError, match=f"and box, .*{complaint}. Choose one with --name"):
        pushes_in([logged(two_moves())], "cup", 0.05, given)


def test_a_push_that_moves_a_second_object_is_left_out(logged):
    with pytest.raises(InputError, match="no push of box alone"):
        pushes_in([logged(two_moves(nudge=0.01))], "box", 0.05, None)


@pytest.mark.parametrize("has_glitch", [False, True])
@pytest.mark.parametrize(("lift", "rows"), [(0.06, [50, 50]), (0.01, [150])])
def test_another_labs_log_is_cut_where_pusher_z_shows_a_lift(tmp_path, lift, rows, has_glitch):
    episode = two_moves()
    z = 0.3 + lift * (episode.pusher_height > 0.01)
    z[20] *= not has_glitch
    header = "t,object_x,object_y,object_yaw,pusher_x,pusher_y,pusher_z"
    table = np.column_stack([episode.t, episode.objects[0].pose, episode.rod, z])
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header=header)
    (log,) = pushes_in([read_log(tmp_path / "log.csv", 0.05)], "mug", 0.05, None)
    assert [len(each.t) for each in log.episodes] == rows


@pytest.mark.parametrize(("named_rows", "name"), [(0, "object1"), (1, "mug")])
def test_a_pose_is_kept_where_its_name_is_left_out(tmp_path, named_rows, name):
    header = "t,object_x,object_y,object_yaw,pusher_x,pusher_y,object_name,object1_name,object1_x,object1_y,object1_yaw"
    lines = [f"{0.02 * row},0.5,0,0,0.4,0,box,{'mug' * (row < named_rows)},0.6,0.2,1" for row in range(3)]
    (tmp_path / "log.csv").write_text("\n".join([header, *lines]))
    (read,) = read_log(tmp_path / "log.csv", 0.05).episodes
    assert [track.name for track in read.objects] == [name, "box"]
    assert read.objects[0].pose.tolist() == [[0.6, 0.2, 1.0]] * 3


@pytest.mark.parametrize(
    ("column", "cell", "others"), [("object_name", "T-block", ""), ("pusher_height", "-1", "0.003")]
)
def test_a_name_in_one_row_or_a_wrong_height_costs_a_log_of_one_object_no_rows(tmp_path, column, cell, others):
    lines = [f"{0.02 * row},{0.5 + row / 1000},0,0,{0.45 + row / 1000},0,{others}" for row in range(60)]
    lines[3] = lines[3].removesuffix(others) + cell
    (tmp_path / "log.csv").write_text("\n".join([f"t,object_x,object_y,object_yaw,pusher_x,pusher_y,{column}", *lines]))
    (log,) = pushes_in([read_log(tmp_path / "log.csv", 0.05)], "tblock", 0.05, None)
    assert [len(each.t) for each in log.episodes] == [60]
