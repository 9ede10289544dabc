"""The pages, driven in headless Chromium. Most run in real time; test_controls.py covers their logic quickly."""

import json
import math
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest
import trimesh
from scipy import ndimage

import phys2real
from phys2real.runs.run import ConfiguredRun
from phys2real.viewer.demo_objects import stock_objects
from phys2real.viewer.demo_page import DemoPage
from phys2real.viewer.replays import read_replays
from phys2real.viewer.serving import LOOPBACK, Address, serving

RELEASED = Path(__file__).parents[1] / "released" / "format-2"


@pytest.mark.slow
def test_a_browser_draws_the_scene_and_types_a_negative_fraction(tab, tmp_path):
    """The demo's page is served from this process, and stands still but for the test's own updates."""
    with serving(Address(LOOPBACK, 0), "Phys2Real demo") as server:
        demo = DemoPage(server, ConfiguredRun.open("any"), stock_objects(), tmp_path)
        page = tab(f"http://{LOOPBACK}:{server.get_port()}")
        page.text("tblock: ")
        assert page.page.title() == "Phys2Real demo"
        page.wait_for_colours()
        page.enter("Goal y [m]", -0.25)
        page.wait_until(lambda: demo.update(0.0) or demo.simulation.goal[1] == -0.25)
        page.page.close()


@pytest.mark.long
def test_the_demo_draws_reaches_a_moved_goal_and_takes_a_mesh(served, tab):
    with socket.create_server(("127.0.0.1", 0)) as busy, served("demo", "--port", busy.getsockname()[1]) as demo:
        assert "is busy" in demo.said
        assert {each.laddr.ip for each in psutil.Process(demo.pid).net_connections()} == {"127.0.0.1"}
        first = tab(demo.url)
        first.text("tblock: ")
        first.wait_for_colours()
        first.page.close()

        page = tab(demo.url)
        for label, value in (("Goal x [m]", 0.55), ("Goal y [m]", 0.03), ("Goal yaw [°]", 20)):
            page.enter(label, value)
        x, y = page.text(r"At the goal.*Object at \((0\.5[456]\d), (0\.0[234]\d)\)").groups()
        assert math.dist((float(x), float(y)), (0.55, 0.03)) < 0.011

        page.click("Add an obstacle")
        page.enter("Block y [m]", -0.3)
        page.page.wait_for_function("document.querySelector('textarea').value.includes('-0.32]')")
        page.enter("Block x [m]", 0.55)  # where a new block is put depends on where the rod is
        page.page.wait_for_function("document.querySelector('textarea').value.includes('[0.49, -0.32]')")
        page.enter("Block y [m]", 0.03)
        page.text("The object or the pusher is there", "message")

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
        page.text("does not estimate")


@pytest.mark.long
def test_a_goal_on_the_demos_table_is_dragged_with_the_mouse(served, tab, write_table):
    handle = []

    def has_handle(red, green, blue):
        """The handle's square is the thickest patch of its blue, in front of the table."""
        rows, columns = np.nonzero(ndimage.binary_erosion((blue > red + 120) & (blue > 200), iterations=4))
        handle[:] = (columns.mean(), rows.mean()) if len(rows) else ()
        return bool(handle)

    task = write_table(far=("I", "start = [-0.2, 0.6, 0]"), bar=("I", "start = [0.5, 0.3, 0]\ngoal = [0.55, -0.25, 0]"))
    with served("demo", "--task", task) as demo:
        page = tab(demo.url)
        page.page.goto(f"{demo.url}?fixedDpr=1")
        page.text("Pushing bar")
        page.wait_for_picture(
            lambda *colours: has_handle(*(each * (np.arange(768) > 450)[:, None] for each in colours))
        )
        mouse = page.page.mouse
        mouse.move(*handle)
        mouse.down()
        mouse.move(handle[0] + 100, handle[1], steps=5)
        mouse.up()
        page.wait_until(lambda: page.control("Object").input_value() == "bar" and page.number("Goal y [m]") > -0.2)
        goal = tomllib.loads(page.page.locator("textarea").first.input_value())["objects"][1]["goal"]
        assert goal[:2] == [page.number("Goal x [m]"), page.number("Goal y [m]")] and goal[1] < 0
        page.click("Push one object")
        page.text("tblock: ")


@pytest.mark.long
def test_a_replay_lists_failures_first_and_its_slider_moves_the_object(served, tab, evaluated):
    first = read_replays(evaluated.folder).trials[0]
    assert not first.success
    with served("view", evaluated.folder) as viewer:
        page = tab(viewer.url)
        assert "<img src=x onerror=alert(1)> **T**" in page.text(r"1\. failure \(time\).*").group()
        episode = first.episode()
        right, left = (560, 1040), (0, 520)  # it is pushed from the picture's right to its left
        for row, columns in ((1, right), (-1, left), (1, right)):
            page.enter("Time [s]", round(episode.t[row], 2))
            page.text(r"Object at \({:.3f}, {:.3f}\)".format(*episode.true_pose[row]))
            page.wait_for_colours(columns)
            assert page.number("Time [s]") == round(episode.t[row], 2)
        assert not page.control("Play").is_checked()


@pytest.mark.long
def test_a_replay_says_that_its_list_is_a_sample(served, tab, tmp_path):
    folder = phys2real.evaluate("tblock", methods="dr", scenarios="top", episodes=24, seconds=0.8, out=tmp_path).folder
    with served("view", folder) as viewer:
        page = tab(viewer.url)
        page.text("failure")
        assert page.text(".+", "summary")[0] == (
            "24 of 24 trials failed. The list holds 6 of the 24 failures. To keep every trial, run eval with --record."
        )
        page.control("Trial").click()
        assert page.page.get_by_role("option").count() == 6
        assert page.page.title() == "Phys2Real replay"


@pytest.mark.long
def test_a_deployments_push_map_has_colours_without_a_reload_and_a_tight_belief_hides_no_dot(served, tab):
    def has_pink_band(red, green, blue):
        return np.sum((red > green + 25) & (blue > green + 12) & (red > blue)) > 40

    def has_dot_in_ring(red, green, blue):
        near_ring = ndimage.binary_dilation((blue > red + 50) & (blue > green + 15), iterations=8)
        return np.sum(near_ring & (red > 2.5 * green) & (red > 2.5 * blue)) > 12

    (trial, *_) = read_replays(RELEASED / "deployment").trials
    episode = trial.episode()
    assert np.isnan(episode.belief[0]).all()  # so the map is first drawn in a tab that is open already
    with served("view", RELEASED / "deployment") as viewer:
        page = tab(viewer.url)
        page.text("entre of mass")
        page.enter("Time [s]", 12)
        page.wait_for_picture(has_pink_band)
        page.page.goto(f"{viewer.url}?fixedDpr=1")  # the dot is only a few pixels wide
        page.enter("Time [s]", 12)
        page.text(r"± 0\.[1-3] cm")
        page.wait_for_picture(has_dot_in_ring)


@pytest.mark.long
def test_a_short_evaluation_plays_every_method_in_nine_scenes_and_then_ends(served, tab, tmp_path):
    def has_nine_goals(red, green, blue):
        is_goal = (green > red + 25) & (green > blue)
        return ndimage.label(ndimage.binary_dilation(is_goal, iterations=30))[1] == 9

    options = "--methods", "dr", "vlm", "--scenarios", "top", "--episodes", 12, "--seconds", 2, "--json", "--view"
    with served("eval", "tblock", *options, cwd=tmp_path, stdout=subprocess.PIPE) as evaluation:
        page = tab(evaluation.url)
        results = json.loads(evaluation.stdout.readline())["results"]  # they do not wait for the page
        assert evaluation.wait(120) == 0  # though the tab is still open
        for method in ("dr", "vlm"):
            assert re.search(rf"{method}.*9 of 12 trials\D*2\.0 s", page.statuses())
        page.wait_for_picture(has_nine_goals)
        assert "Push map" not in page.text("the goal", "legend").string
        outcomes = page.text(".*this page has stopped", "outcomes")[0]
        for result in results:
            assert f"{result['method']} on tblock: {result['successes']} of 12 trials succeeded" in outcomes


@pytest.mark.slow
def test_ctrl_c_while_the_page_plays_ends_only_the_page(served, tmp_path):
    options = "--methods", "dr", "--episodes", 2, "--seconds", 2, "--json", "--view"
    with served("eval", "tblock", *options, cwd=tmp_path, stdout=subprocess.PIPE, status=0) as evaluation:
        report = json.loads(evaluation.stdout.readline())["report"]
        assert any("Ctrl-C" in line for line in evaluation.stderr)
    assert (tmp_path / report).is_file()


@pytest.mark.long
def test_an_evaluation_that_nobody_watches_ends_by_itself(tmp_path):
    options = "--methods", "dr", "--episodes", "2", "--seconds", "2", "--view"
    command = [sys.executable, "-m", "phys2real", "eval", "tblock", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180, check=True)
    assert "Report: " in done.stdout


@pytest.mark.long
def test_a_rehearsal_is_shown_by_its_own_clock_and_with_its_outcome(served, tab, tmp_path):
    options = "--robot", "sim", "--seconds", 3, "--json", "--view"
    with served("deploy", "tblock", *options, cwd=tmp_path, stdout=subprocess.PIPE) as deployment:
        page = tab(deployment.url)
        (trial,) = json.loads(deployment.stdout.read())["trials"]
        times = re.findall(r"(\d+\.\d) s", page.statuses())
        assert max(map(float, times)) <= trial["duration"] + 0.1
        page.text(rf"Ended after {trial['duration']:.1f} s of pushing")
        page.text(rf"Trial 1 ran out of time, {100 * trial['position_error']:.1f} cm", "outcomes")
        page.text("Push map", "legend")
        assert deployment.wait(60) == 0


@pytest.mark.long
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
        page.text("teacher, 9 of 16 environments")
        assert page.page.title() == "Phys2Real train"
