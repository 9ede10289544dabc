"""The table's edge: its polygon, the goals and starts that are refused, and the guard on each push."""

import pytest
import shapely

from phys2real import Belief, Controller, InputError
from phys2real.task.file import read_task
from phys2real.task.settings import TaskSettings

BAR = [(-0.03, -0.1), (0.03, -0.1), (0.03, 0.1), (-0.03, 0.1)]
PRIOR = Belief((0.0, 0.0), (0.02, 0.02))
L_SHAPED = [(0.0, -0.6), (0.0, 0.6), (0.9, 0.6), (0.9, 0.0), (0.6, 0.0), (0.6, -0.6)]


def test_a_table_comes_from_a_keyword_or_a_task_file_in_either_order(tmp_path):
    task = tmp_path / "task.toml"
    task.write_text(f"table = {[list(corner) for corner in L_SHAPED[::-1]]}")
    controller = Controller.load("any", PRIOR, "vlm", object=BAR, table=L_SHAPED)
    assert controller.table == read_task(task, TaskSettings()).table
    assert shapely.Polygon(controller.table).equals(shapely.Polygon(L_SHAPED))
    controller.set_table([])
    assert controller.table == ()


@pytest.mark.parametrize(
    ("corners", "message"),
    [
        ([[0, -600], [900, -600], [900, 600]], "in metres"),
        ([[0, 0], [1, 1], [1, 0], [0, 1]], "crosses itself"),
        ([[0, 0], [1, 1]], "2 distinct corners"),
        ([0.9, 0.6], r"list of \(x, y\) corners"),
    ],
)
def test_a_bad_table_is_named(tmp_path, corners, message):
    with pytest.raises(InputError, match=message):
        Controller.load("any", PRIOR, "vlm", object=BAR, table=corners)
    (tmp_path / "task.toml").write_text(f"table = {corners}")
    with pytest.raises(InputError, match=message):
        read_task(tmp_path / "task.toml", TaskSettings())
