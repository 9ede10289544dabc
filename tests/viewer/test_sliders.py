"""The pages' sliders, when a user moves one just as the page is about to."""

import pytest

from phys2real.runs.run import Run
from phys2real.viewer.demo_page import REST_SECONDS, DemoPage, stock_objects
from phys2real.viewer.demo_table import DemoTable
from phys2real.viewer.obstacle_editor import ObstacleEditor
from phys2real.viewer.replay_page import ReplayPage
from phys2real.viewer.replays import read_replays
from phys2real.viewer.serving import LOOPBACK, Address, serving


@pytest.fixture
def server():
    with serving(Address(LOOPBACK, 0), "test") as server:
        yield server


def test_a_block_ends_where_its_slider_was_let_go(server):
    rest_of_drag = []
    placed = []

    def place(obstacles):
        placed[:] = obstacles
        if rest_of_drag:
            block_y.value = rest_of_drag.pop()

    editor = ObstacleEditor(server, place, queued=lambda work: lambda event: None)
    block_y = editor._sliders[1]
    editor._add()

    block_y.value = 0.1
    rest_of_drag.append(0.4)
    editor._follow_sliders()
    editor._follow_sliders()
    assert block_y.value == 0.4
    assert sorted({y for _, y in placed[0].polygon}) == pytest.approx([0.38, 0.42])


@pytest.mark.parametrize("entered", [0.7, None])
def test_a_drawn_goal_is_shown_unless_the_user_entered_one_meanwhile(server, monkeypatch, tmp_path, entered):
    page = DemoPage(server, Run.open("any"), stock_objects(), tmp_path)
    goal_x = page._goal[0]

    def draw_goal(table):
        table.set_goal(0.46, 0.2, 0.0)
        if entered is not None:
            goal_x.value = entered

    monkeypatch.setattr(DemoTable, "has_arrived", True)
    monkeypatch.setattr(DemoTable, "draw_goal", draw_goal)
    page.update(REST_SECONDS + 0.1)
    assert goal_x.value == (entered or 0.46)


def test_a_playing_replay_stops_at_the_time_that_was_entered(server, monkeypatch, evaluated):
    monkeypatch.setattr(server, "get_clients", lambda: {0: "a tab"})
    page = ReplayPage(server, read_replays(evaluated.folder))
    page.update(0.5)
    page.update(0.5)
    assert page._slider.value == 1.0

    page._slider.value = 3.0
    page.update(0.5)
    page.update(0.5)
    assert page._slider.value == 3.0
    assert not page._is_playing.value
