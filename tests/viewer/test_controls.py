"""The pages' logic, driven through their controls in this process. The tests with a browser take far longer."""

import html
import io
import math
import re
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh
import viser

from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.goals import Region
from phys2real.viewer.demo_base import Demo
from phys2real.viewer.demo_objects import stock_objects
from phys2real.viewer.demo_page import DemoPage
from phys2real.viewer.demo_table import TableSimulation
from phys2real.viewer.demo_table_page import TablePage
from phys2real.viewer.live import Clip, ClipFrame, Conclusion, Finished, PageSetup
from phys2real.viewer.live_process import HOLD_SECONDS, RELOAD_SECONDS, VISITOR_SECONDS, LivePage
from phys2real.viewer.replay_page import ReplayPage
from phys2real.viewer.replays import read_replays
from phys2real.viewer.scene import Moment, ObjectState, SceneObject, Scenery
from phys2real.viewer.serving import LOOPBACK, Address, serving
from phys2real.viewer.side_panel import Inputs


class Visitor:
    """Stands in for a tab on a real viser server. It finds each control by its label."""

    def __init__(self, server, monkeypatch):
        self.server = server
        self.page = None
        self.is_watching = True
        self.controls = {}
        self.downloads = {}
        self.uploaded = viser.UploadedFile("", b"")
        self.texts = []
        self.callbacks = {}
        self.client = SimpleNamespace(camera=SimpleNamespace(), send_file_download=self.download)
        monkeypatch.setattr(server, "get_clients", lambda: {0: self.client} if self.is_watching else {})
        for kind in ("slider", "dropdown", "checkbox", "text", "html"):
            monkeypatch.setattr(server.gui, f"add_{kind}", self.noting(getattr(server.gui, f"add_{kind}"), kind))
        monkeypatch.setattr(viser.GuiUploadButtonHandle, "value", property(lambda button: self.uploaded))
        for owner, name in ((viser.GuiButtonHandle, "on_click"), (viser.GuiUploadButtonHandle, "on_upload")):
            monkeypatch.setattr(owner, name, lambda button, callback: self.callbacks.update({button.label: callback}))

    def noting(self, add, kind):
        def add_and_note(label, *args, **options):
            handle = add(label, *args, **options)
            if kind == "html":
                self.texts.append(handle)
            else:
                self.controls[label] = handle
            return handle

        return add_and_note

    def download(self, name, content, save_immediately):
        self.downloads[name] = content

    def value(self, label):
        return self.controls[label].value

    def enter(self, label, value):
        self.controls[label].value = value
        self.page.update(0.0)

    def choose(self, label, start):
        self.enter(label, next(option for option in self.controls[label].options if option.startswith(start)))

    def click(self, label):
        self.callbacks[label](SimpleNamespace(client=self.client))
        self.page.update(0.0)

    def upload(self, name, mesh):
        self.uploaded = viser.UploadedFile(name, mesh.export(file_type="stl"))
        self.click("Upload a mesh")
        self.page.update(0.0)

    def text(self, name="status"):
        content = " ".join(each.content for each in self.texts if f'id="{name}"' in each.content)
        return html.unescape(re.sub(r"<[^>]*>", " ", content)).strip()

    def task(self):
        return tomllib.loads(self.value("Task file"))


class WaitingExecutor(ThreadPoolExecutor):
    def submit(self, *args):
        future = super().submit(*args)
        wait([future])
        return future


@pytest.fixture(scope="module")
def server():
    with serving(Address(LOOPBACK, 0), "test") as server:
        yield server


@pytest.fixture
def visitor(server, monkeypatch):
    yield Visitor(server, monkeypatch)
    server.scene.reset()


@pytest.fixture
def demo(visitor, tmp_path, monkeypatch):
    monkeypatch.setattr("phys2real.viewer.demo_page.ThreadPoolExecutor", WaitingExecutor)
    visitor.page = DemoPage(visitor.server, ConfiguredRun.open("any"), stock_objects(), tmp_path)
    return visitor


def test_the_page_does_not_overwrite_an_entry_that_it_has_yet_to_take(server):
    slider = server.gui.add_slider("y", -1.0, 1.0, 0.1, 0.0)
    inputs = Inputs(slider)
    slider.value = 0.1
    assert inputs.entered() == [0.1]
    slider.value = 0.4  # the drag goes on while the page plans a route for 0.1
    inputs.show(0.1)
    assert slider.value == 0.4 and inputs.entered() == [0.4]
    inputs.show(0.6)
    assert slider.value == 0.6 and inputs.entered() is None  # what the page shows is not taken for an entry


def test_the_sliders_show_a_clamped_goal_and_weight_as_they_are_used(demo):
    demo.enter("Goal y [m]", 0.3)
    demo.enter("Goal x [m]", 0.7)
    goal = [demo.value("Goal x [m]"), demo.value("Goal y [m]")]
    assert math.hypot(*goal) < 0.661 and demo.task()["trial"]["goal"][:2] == goal
    assert demo.text("message").startswith("That goal was out of reach") and not demo.value("New goals")

    demo.choose("Object", "wedge")
    for axis in "xy":
        demo.enter(f"Weight {axis} [cm]", 50.0)  # towards a corner that a triangle does not have
    assert "centre of mass cannot be there" in demo.text("message")
    assert demo.value("Weight y [cm]") < 9 - 17 * demo.value("Weight x [cm]") / 7  # inside the wedge's right side


def test_the_status_follows_the_method(demo):
    assert re.match(r"tblock: Pushing.*Estimated centre of mass", demo.text())
    demo.choose("Method", "probe")
    demo.page.update(2.0)
    assert "Probing, for 2 s of at most 60 s" in demo.text() and "only to find the centre" in demo.text("method")
    demo.choose("Method", "dr")
    assert "does not estimate" in demo.text()


def test_obstacles_are_edited_one_at_a_time_and_a_refusal_restores_the_sliders(demo):
    def middles():
        return [np.mean(each["polygon"], axis=0).round(3).tolist() for each in demo.task()["obstacles"]]

    demo.choose("Method", "dr")
    for number, y in ((1, 0.45), (2, -0.45)):
        demo.click("Add an obstacle")
        assert demo.value("Editing") == f"Obstacle {number}"
        demo.enter("Block x [m]", 12.0)
        assert "so it was set to 0.85" in demo.text("message") and demo.value("Block x [m]") == 0.85
        demo.enter("Block y [m]", y)
    demo.choose("Editing", "Obstacle 1")
    demo.enter("Block x [m]", 0.45)
    assert middles() == [[0.45, 0.45], [0.85, -0.45]]

    demo.enter("Goal x [m]", 0.45)
    demo.enter("Goal y [m]", 0.45)
    assert "Obstacle 1 is over the goal" in demo.text("message") and demo.value("Goal y [m]") == -0.2
    demo.click("Remove it")
    demo.choose("Object", "hammer")
    assert demo.text().startswith("hammer: ") and middles() == [[0.85, -0.45]]


def test_an_upload_is_shown_with_its_warnings_and_can_be_saved_with_its_task(demo):
    brick = trimesh.creation.box(bounds=[(0, 0, 0), (80, 140, 30)])
    brick.update_faces(brick.face_normals[:, 2] > -0.5)  # as scanned, with no underside
    demo.upload("scan.stl", brick)
    assert "unit by its size" in demo.text("message")
    demo.choose("Mesh's unit", "mm")
    demo.page.update(0.0)
    assert demo.value("Object") == "scan" and re.search(r"Size: .* 3 cm.*The mesh is open", demo.text("object"))

    demo.click("Save task.toml")
    demo.click("Save the object")
    assert demo.downloads["task.toml"].decode().startswith("# phys2real eval any --object scan --methods filter ")
    assert "scan/object.json" in zipfile.ZipFile(io.BytesIO(demo.downloads["scan.zip"])).namelist()


def test_a_tall_upload_is_refused_with_what_the_demo_can_do(demo):
    demo.upload("tower.stl", trimesh.creation.box(bounds=[(0, 0, 0), (0.09, 0.09, 0.2)]))
    assert re.match(r"tower is 20\.0 cm tall.*--lay-flat.*start the demo with --push-anyway", demo.text("message"))
    assert demo.value("Object") == "tblock"


def open_table(visitor, *task):
    visitor.page = TablePage(visitor.server, TableSimulation(ConfiguredRun.open("any"), *task))
    return visitor.page.simulation


def play_until(visitor, text):
    for _ in range(60):
        visitor.page.update(1.0)
        if visitor.text().startswith(text):
            return
    raise AssertionError(visitor.text())


def test_the_table_follows_a_moved_goal_and_puts_a_knocked_object_back(visitor, write_table):
    task = write_table(bar=("I", "start = [0.5, -0.1, 0]\ngoal = [0.5, -0.3, 0]"), tee=("T", "start = [0.5, 0.25, 1]"))
    table = open_table(visitor, task)
    play_until(visitor, "Pushing bar to its goal")
    visitor.enter("Goal y [m]", -0.03)
    play_until(visitor, "The table is tidy")
    assert table.poses["bar"] == pytest.approx((0.5, -0.03, 0), abs=0.1)
    assert math.dist(table.poses["bar"][:2], (0.5, -0.03)) < 0.012

    visitor.choose("Object", "tee")
    visitor.click("Knock it")
    assert math.dist(table.poses["tee"][:2], (0.5, 0.25)) > 0.03
    play_until(visitor, "Pushing tee")
    play_until(visitor, "The table is tidy")
    assert math.dist(table.poses["tee"][:2], (0.5, 0.25)) < 0.012

    visitor.click("Start again")
    assert table.poses["bar"] == pytest.approx((0.5, -0.1, 0), abs=0.002)
    assert visitor.task()["objects"][0]["goal"] == [0.5, -0.03, 0]


@pytest.mark.parametrize(
    ("y", "complaint"), [(-0.08, "The goals of T and I overlap"), (-0.7, "The goal of T, (0.5, -0.7), is unreachable")]
)
def test_a_goal_that_cannot_be_met_is_refused_and_changes_nothing(visitor, y, complaint):
    open_table(visitor)
    task = visitor.task()
    visitor.enter("Goal y [m]", y)
    assert visitor.text("message").startswith(complaint)
    assert visitor.value("Goal y [m]") == task["objects"][0]["goal"][1] and visitor.task() == task


def test_without_a_plan_the_arm_waits_until_the_goal_is_mended(visitor, write_table):
    wall = "[[obstacles]]\npolygon = [[0, -0.02], [0.9, -0.02], [0.9, 0.02], [0, 0.02]]\nheight = 0.02"
    table = open_table(visitor, write_table(wall, bar=("I", "start = [0.5, 0.2, 0]\ngoal = [0.5, -0.2, 0]")))
    tip = table.moment().tip
    visitor.page.update(2.0)
    assert re.match(r"There is no plan, so the arm waits\. .*bar", visitor.text("message"))
    assert table.moment().tip == pytest.approx(tip, abs=0.001)
    visitor.enter("Goal y [m]", 0.3)
    play_until(visitor, "Pushing bar")
    assert not visitor.text("message")


def test_a_saved_table_keeps_its_other_keys_and_a_shared_region_moves_as_one(visitor, write_table, tmp_path):
    region = "region = [[0.3, 0.1], [0.6, 0.1], [0.6, 0.4], [0.3, 0.4]]"
    obstacle = "[[obstacles]]\npolygon = [[0.8, 0], [0.9, 0], [0.9, 0.1]]"
    keys = f'goal_yaw = "symmetric"\n[pusher]\nkind = "foot"\n{obstacle}'
    starts = {name: f"start = [0.5, {y}, 0]\n" for name, y in (("one", -0.4), ("two", -0.2), ("three", 0.0))}
    one, two = (("I", starts[name] + region) for name in ("one", "two"))
    task = write_table(keys, one=one, two=two, three=("T", starts["three"] + "goal = [0.5, -0.3]"))
    open_table(visitor, task)
    visitor.enter("Goal y [m]", 0.3)
    visitor.choose("Object", "three")
    visitor.enter("Goal x [m]", 0.45)
    visitor.click("Save task.toml")
    (tmp_path / "task.toml").write_bytes(visitor.downloads["task.toml"])

    given, saved = (ConfiguredRun.open("any").with_task(path) for path in (task, tmp_path / "task.toml"))
    moved = Region([(0.3, 0.15), (0.6, 0.15), (0.6, 0.45), (0.3, 0.45)])
    assert saved.protocol.object_goals == {"one": moved, "two": moved, "three": (0.45, -0.3)}
    assert saved.protocol.object_starts(0) == given.protocol.object_starts(0)
    assert (saved.settings, saved.surroundings) == (given.settings, given.surroundings)
    assert saved.settings.pusher.kind == "foot" and len(saved.surroundings.obstacles) == 1


def test_a_button_turns_from_one_object_to_the_table_and_back(visitor, tmp_path):
    server, run = visitor.server, ConfiguredRun.open("any")
    pages = {
        "One": lambda: DemoPage(server, run, stock_objects(), tmp_path),
        "Table": lambda: TablePage(server, TableSimulation(run)),
    }
    visitor.page = Demo(server, pages)
    for button, status in (("Table", r"Planning\. T: .* I: .* D: .* Y: "), ("One", "tblock: Pushing")):
        visitor.texts.clear()
        visitor.click(button)
        assert re.match(status, visitor.text())


def test_a_replay_lists_failures_first_and_its_slider_moves_the_object(visitor, evaluated):
    replays = read_replays(evaluated.folder)
    visitor.page = ReplayPage(visitor.server, replays)
    visitor.page.update(0.5)
    assert visitor.text().startswith("1. failure (time)") and visitor.value("Time [s]") == 0.5
    assert not any("<img" in each.content for each in visitor.texts) and "<img src=x" in visitor.text()

    episode = replays.trials[0].episode()
    visitor.enter("Time [s]", round(episode.t[-1], 2))
    assert "Object at ({:.3f}, {:.3f})".format(*episode.true_pose[-1]) in visitor.text()
    assert not visitor.value("Play")


@pytest.fixture
def live(visitor, tblock):
    """The page of an evaluation that has finished, with two clips of 1 s."""
    visitor.page = LivePage(visitor.server, PageSetup(Address(), "eval", "", plays_every_clip=True))
    moments = [Moment([ObjectState(np.array([0.5, 0.0, 0.0]))], np.array([0.4, 0.2, 0.0]))] * 2
    for number, method in enumerate(("dr", "vlm"), start=1):
        visitor.page.take(Clip(number, method, [Scenery([SceneObject(tblock, None)], Pusher())] * 2, seconds=1.0))
        for seconds in (0.0, 1.0):
            visitor.page.take(ClipFrame(seconds, moments, f"at {seconds} s"))
        visitor.page.take(Conclusion(f"{method} ended."))
    visitor.page.take(Finished())
    return visitor


def test_a_live_page_plays_every_clip_to_its_end_and_then_stops(live):
    statuses = []
    for _ in range(round(4 * (2 + HOLD_SECONDS))):
        live.page.update(0.5)
        statuses.append(live.text())
    assert list(dict.fromkeys(statuses)) == ["dr at 0.0 s", "dr at 1.0 s", "vlm at 0.0 s", "vlm at 1.0 s"]
    assert live.text("outcomes").startswith("dr ended. vlm ended. That was all")
    assert live.page.reason_to_go_on is None


@pytest.mark.parametrize(("was_opened", "patience"), [(False, VISITOR_SECONDS), (True, RELOAD_SECONDS)])
def test_a_live_page_that_nobody_watches_stops_by_itself(live, was_opened, patience):
    live.is_watching = was_opened
    live.page.update(0.0)
    live.is_watching = False
    live.page.update(patience - 1)
    assert "Ctrl-C" in live.page.reason_to_go_on
    live.page.update(2)
    assert live.page.reason_to_go_on is None
