"""The pages, driven in headless Chromium."""

import math
import socket

import psutil
import pytest
import trimesh

from phys2real.viewer.replays import read_replays

pytestmark = pytest.mark.slow


def test_the_demo_draws_reaches_a_moved_goal_and_takes_a_mesh(served, tab):
    with socket.create_server(("127.0.0.1", 0)) as busy, served("demo", "--port", busy.getsockname()[1]) as demo:
        assert "is busy" in demo.said
        assert {each.laddr.ip for each in psutil.Process(demo.pid).net_connections()} == {"127.0.0.1"}
        first = tab(demo.url)
        first.wait_for_colours()
        first.page.close()

        page = tab(demo.url)
        for label, value in (("Goal x [m]", 0.55), ("Goal y [m]", 0.03), ("Goal yaw [°]", 20)):
            page.enter(label, value)
        x, y = page.text(r"At the goal.*Object at \((0\.5[456]\d), (0\.0[234]\d)\)").groups()
        assert math.dist((float(x), float(y)), (0.55, 0.03)) < 0.011

        page.page.get_by_role("button", name="Add an obstacle").click()
        page.enter("Block y [m]", -0.3)
        page.page.wait_for_function("document.querySelector('textarea').value.includes('-0.32]')")
        page.enter("Block x [m]", 0.55)  # where a new block is put depends on where the rod is
        page.page.wait_for_function("document.querySelector('textarea').value.includes('[0.49, -0.32]')")
        page.enter("Block y [m]", 0.03)
        page.text("The object or the rod is there", "message")

        def upload(name, content):
            file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
            page.page.locator("input[type=file]").set_input_files(file)

        upload("<b>cut.stl", b"solid")
        page.text(r"Cannot use <b>cut\.stl: it is cut off", "message")
        upload("tower.stl", trimesh.creation.box(bounds=[(0, 0, 0), (0.09, 0.09, 0.2)]).export(file_type="stl"))
        page.text(r"tower is 20\.0 cm tall.*`import` tower\.stl with --lay-flat", "message")
        upload("brick.stl", trimesh.creation.box((0.08, 0.14, 0.03)).export(file_type="stl"))
        page.text(r"brick: ")
        page.choose("Method", "dr")
        page.text("has no belief")


def test_a_replay_lists_failures_first_and_its_slider_moves_the_object(served, tab, evaluated):
    first = read_replays(evaluated.folder).trials[0]
    assert not first.success
    with served("view", evaluated.folder) as viewer:
        page = tab(viewer.url)
        assert "<img src=x onerror=alert(1)> **T**" in page.text(r"1\. failure \(time\).*").group()
        episode = first.episode()
        right, left = (340, 480), (0, 320)  # it is pushed from the picture's right to its left
        for row, columns in ((1, right), (-1, left), (1, right)):
            page.enter("Time [s]", round(episode.t[row], 2))
            page.text(r"Object at \({:.3f}, {:.3f}\)".format(*episode.true_pose[row]))
            page.wait_for_colours(columns)


def test_training_is_shown_as_a_grid_until_ctrl_c(served, tab, tmp_path):
    with served(
        "train",
        "tblock",
        "--view",
        "--no-verify",
        "--num-envs",
        16,
        "--teacher-iterations",
        9999,
        cwd=tmp_path,
        status=1,
    ) as training:
        page = tab(training.url)
        page.text("teacher, 9 of 16 tables")
