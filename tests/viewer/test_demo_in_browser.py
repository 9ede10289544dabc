"""The demo as a new user meets it, in headless Chromium at a laptop's size. Numbers are typed key by key."""

import csv
import math
import re
import shlex
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import trimesh

import phys2real
from phys2real.viewer.replays import read_replays

pytestmark = pytest.mark.long  # the demo runs in real time; test_controls.py covers its logic
GOAL = ("Goal x [m]", "Goal y [m]", "Goal yaw [°]")
WEIGHT = ("Weight x [cm]", "Weight y [cm]")


@pytest.fixture(scope="module")
def demo(served, lasting_tab):
    with served("demo") as process:
        yield lasting_tab(process.url)


@pytest.fixture
def page(demo):
    """The demo with the T-block, with no obstacles and a goal that stays. The tests share one server and one tab."""
    page = demo
    page.text(r"\w+: ")
    while blocks := block_count(page):
        page.click("Remove it")
        page.wait_until(lambda: block_count(page) < blocks)
    if "tblock: " not in page.text(".+").string:
        page.choose("Object", "tblock")
        page.text("tblock: ")
    page.control("New goals").uncheck()
    return page


def task_text(page):
    boxes = page.page.locator("textarea:visible")
    return boxes.first.input_value() if boxes.count() else ""


def task(page):
    return tomllib.loads(task_text(page))


def block_count(page):
    return len(task(page).get("obstacles", []))


def add_blocks(page, count):
    for _ in range(count):
        page.click("Add an obstacle")
    page.wait_until(lambda: block_count(page) == count)


def slider_value(page, label):
    """Where a slider's thumb is, which may differ from the text in its box."""
    row = page.page.locator(f"xpath=//label[normalize-space()='{label}']/ancestor::div[.//input][1]")
    return float(row.get_by_role("slider").get_attribute("aria-valuenow"))


def wait_for_value(page, label, value):
    def values():
        return page.number(label), slider_value(page, label)

    page.wait_until(lambda: values() == (value, value), values, tries=50)


def upload(page, name, mesh):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": mesh.export(file_type="stl")}
    page.page.locator("input[type=file]").set_input_files(file)


def save(page, button, folder):
    with page.page.expect_download() as download:
        page.click(button)
    download.value.save_as(folder / download.value.suggested_filename)
    return folder / download.value.suggested_filename


def test_a_new_user_is_told_what_the_page_shows(page):
    assert page.page.title() == "Phys2Real demo"
    page.text("robot arm pushes an object to the green goal", "introduction")
    page.text("Estimated centre of mass")
    page.text("goal.*route.*true centre of mass.*estimated centre of mass", "legend")
    page.page.locator("#introduction").scroll_into_view_if_needed()
    assert all(map(page.is_in_sight, ("introduction", "status", "legend")))
    legend = page.page.locator("#legend")
    box = legend.bounding_box()
    assert box["x"] + box["width"] < 350  # the arm is in the middle and the right of the scene's 1040 pixels
    dashes = legend.locator("span", has_text=re.compile("[─━]"))
    assert len(set(dashes.evaluate_all("(keys) => keys.map((key) => key.style.color)"))) == dashes.count() > 2

    page.control("Method").click()
    options = page.page.get_by_role("option").all_text_contents()
    assert len(options) == 8 and all(re.fullmatch(r"\w+ \(.{8,}\)", option) for option in options)
    page.page.keyboard.press("Escape")
    page.control("Push map").click()
    page.control("Push map").click()
    assert page.is_in_sight("status") and page.is_in_sight("legend")  # with the controls scrolled to their end


def test_probe_tells_its_progress(page):
    page.choose("Method", "probe")
    first = int(page.text(r"Probing, for (\d+) s of at most 60 s.*± 0\.\d+ cm")[1])
    page.text("pushes only to find the centre of mass", "method")
    page.wait_until(lambda: f"for {first} s" not in page.text(".+").string)
    page.choose("Method", "filter")
    page.text("Pushing|At the goal")


def test_a_negative_fraction_can_be_typed_into_every_box(page):
    page.enter("Goal x [m]", 0.5)
    page.enter("Goal y [m]", -0.25)
    wait_for_value(page, "Goal y [m]", -0.25)
    page.enter("Goal yaw [°]", "-0,25", then="Tab")
    page.enter("Weight x [cm]", "-.25")
    page.enter("Weight y [cm]", -0.25, then=None)  # a pause is enough
    for label in ("Goal yaw [°]", "Weight x [cm]", "Weight y [cm]"):
        wait_for_value(page, label, -0.25)
    page.text(r"At the goal.*Object at \(0\.(49|50)\d, -0\.2[45]\d\)")

    add_blocks(page, 1)
    page.enter("Block x [m]", 0.8)
    page.enter("Block yaw [°]", -0.25)
    page.enter("Block y [m]", -0.25)
    for label in ("Block yaw [°]", "Block y [m]"):
        wait_for_value(page, label, -0.25)
    page.wait_until(lambda: all(abs(y + 0.25) < 0.021 for _, y in task(page)["obstacles"][0]["polygon"]))


def test_a_slow_typist_keeps_the_text_though_the_page_clamps_its_beginning(page):
    page.enter("Goal y [m]", 0.1)
    page.enter("Goal x [m]", 0.55, delay=1300)  # "0" is sent on its own, and is out of reach
    wait_for_value(page, "Goal x [m]", 0.55)
    page.enter("Goal x [m]", "abc")
    wait_for_value(page, "Goal x [m]", 0.55)
    page.page.keyboard.press("ArrowUp")
    wait_for_value(page, "Goal x [m]", 0.56)


def test_the_sliders_show_a_clamped_goal_and_weight_as_they_are_used(page):
    page.enter("Goal y [m]", 0.3)
    page.enter("Goal x [m]", 0.7)
    page.wait_until(lambda: math.hypot(*map(page.number, GOAL[:2])) < 0.661, tries=50)
    page.text(r"^That goal was out of reach, so it was moved to ", "message")
    page.enter("Goal yaw [°]", 0)
    x, y, _ = map(page.number, GOAL)
    page.wait_until(lambda: task(page)["trial"]["goal"] == [x, y, 0])
    page.enter("Goal y [m]", 0.6)
    page.wait_until(lambda: task(page)["trial"]["goal"][1] > 0.4)
    places = re.findall(r"\((.*?), (.*?)\)", page.text("out of reach", "message").string)
    assert [list(map(float, place)) for place in places] == [task(page)["trial"]["goal"][:2]]
    page.enter("Goal y [m]", 0.3)
    page.enter("Goal x [m]", 0.5)

    page.choose("Object", "wedge")
    page.text("wedge: ")
    for label in WEIGHT:
        page.enter(label, 50)  # towards a corner that a triangle does not have
    page.text("centre of mass cannot be there", "message")
    page.wait_until(lambda: page.number(WEIGHT[1]) != 50, tries=50)  # the message may be that of the first entry
    x, y = map(page.number, WEIGHT)
    assert y < 9 - 17 * x / 7  # inside the wedge's right side


def test_a_refused_goal_leaves_the_sliders_and_the_refusal_is_in_sight(page):
    page.enter("Goal x [m]", 0.45)
    page.enter("Goal y [m]", 0.1)
    add_blocks(page, 1)
    page.enter("Block x [m]", 0.8)
    page.enter("Block y [m]", 0.45)
    page.enter("Block x [m]", 0.45)
    page.wait_until(lambda: [0.39, 0.43] in task(page)["obstacles"][0]["polygon"])

    page.enter("Goal y [m]", 0.45)
    page.text("Obstacle 1 is over the goal", "message")
    page.control("Push map").scroll_into_view_if_needed()
    assert page.is_in_sight("message")
    wait_for_value(page, "Goal y [m]", 0.1)


def test_the_obstacle_that_the_sliders_edit_is_named_and_outlined(page):
    def wait_for_outline(is_left):
        def is_right(red, green, blue):
            columns = np.nonzero((green > blue + 70) & (abs(red - green) < 20))[1]
            return len(columns) > 100 and (np.median(columns) < 400) == is_left

        page.wait_for_picture(is_right)

    def middle(number):
        return np.mean(task(page)["obstacles"][number - 1]["polygon"], axis=0).round(3).tolist()

    def move(number, y):
        page.choose("Editing", f"Obstacle {number}")
        wait_for_value(page, "Block y [m]", middle(number)[1])
        page.enter("Block x [m]", 0.8)
        page.enter("Block y [m]", y)
        page.wait_until(lambda: middle(number) == [0.8, y])

    page.control("Push map").uncheck()  # it has yellow too
    add_blocks(page, 2)
    page.wait_until(lambda: page.control("Editing").input_value() == "Obstacle 2")
    move(2, 0.15)
    wait_for_outline(is_left=False)
    move(1, -0.2)
    wait_for_outline(is_left=True)
    page.control("Push map").check()

    for label, then, size in (("Width [m]", "Enter", 0.3), ("Block x [m]", "Tab", 0.85)):
        page.enter(label, 12, then=then)
        page.text(rf"{re.escape(label)} must be from .* so it was set to {size}\.", "message")
        wait_for_value(page, label, size)
        assert page.is_in_sight("message")
    assert not page.control("Block x [m]").evaluate("(box) => box === document.activeElement")


def test_another_object_finds_the_same_obstacles(page):
    add_blocks(page, 2)
    obstacles = task(page)["obstacles"]
    page.choose("Object", "hammer")
    page.text("hammer: ")
    assert task(page).get("obstacles") == obstacles
    page.wait_for_picture(lambda red, green, blue: np.sum((blue > red + 15) & (blue < 170) & (green < red + 20)) > 1000)


def test_an_upload_shows_the_importers_warnings(page):
    brick = trimesh.creation.box(bounds=[(0, 0, 0), (0.08, 0.14, 0.03)])
    brick.update_faces(brick.face_normals[:, 2] > -0.5)  # as scanned, with no underside
    upload(page, "scan.stl", brick)
    page.text("scan: ")
    assert "The mesh is open" in page.page.locator("body").text_content()
    page.text(r"Size: .* 3 cm.*Warning: The mesh is open", "message")
    assert page.is_in_sight("message")
    page.enter("Goal yaw [°]", 33)
    page.page.locator("#message").wait_for(state="detached")
    page.text("Warning: The mesh is open", "object")  # it stays beside the object's name


def test_a_change_of_unit_imports_the_last_upload_again_and_an_object_has_one_name(page):
    upload(page, "brick.stl", trimesh.creation.box((80, 140, 30)))
    page.text("unit by its size", "message")
    page.choose("Mesh's unit", "mm")
    page.text("^brick: ")
    page.text("Size: .*14 .* 3 cm", "object")
    assert page.control("Object").input_value() == "brick"

    upload(page, "brick.stl", trimesh.creation.box((80, 120, 30)))
    page.text("^brick-2: ")
    assert page.control("Object").input_value() == "brick-2" and "--object brick-2 " in task_text(page)
    page.choose("Mesh's unit", "as")
    page.text("unit by its size", "message")


def test_a_tall_upload_is_refused_once_with_what_the_demo_can_do(page):
    upload(page, "bottle.stl", trimesh.creation.cylinder(0.032, segment=[(0, 0, 0), (0, 0, 0.215)]))
    message = page.text(r"^bottle is 21\.5 cm tall.*start the demo with --push-anyway", "message").string
    assert message.count("21.5") == 1 and not re.search(r"\[pusher]|\[rod]|push_anyway", message)


@pytest.mark.parametrize("name", ["tblock", "wedge"])
def test_the_task_text_gives_eval_the_same_scene(page, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    page.choose("Object", name)
    page.text(f"{name}: ")
    for label, value in zip(GOAL, (0.52, 0.31, 40), strict=True):
        page.enter(label, value)
    add_blocks(page, 3)
    text = task_text(page)
    assert tomllib.loads(text).get("trial", {}).get("goal") == pytest.approx([0.52, 0.31, math.radians(40)], abs=1e-3)
    assert save(page, "Save task.toml", tmp_path).read_text() == text
    if name == "wedge":  # it has no folder until it is saved
        zipfile.ZipFile(save(page, "Save the object", tmp_path)).extractall()

    _, _, run, *words = shlex.split(text.splitlines()[0].removeprefix("#"))
    options = {option.removeprefix("--"): value for option, value in zip(words[::2], words[1::2], strict=True)}
    folder = phys2real.evaluate(run, **options, episodes=1, seconds=0.8).folder
    written = tomllib.loads(text)
    trial = next(csv.DictReader(Path(folder, "trials.csv").read_text().splitlines()))
    for end in ("start", "goal"):
        pose = [float(trial[f"{end}_{part}"]) for part in ("x", "y", "yaw")]
        assert pose == pytest.approx(written["trial"][end], abs=1e-4)
    scenery = read_replays(folder).trials[0].scenery
    assert scenery.obj.name == name and scenery.pusher.model_dump() == written["pusher"]
    corners = [sorted(map(list, each.polygon)) for each in scenery.obstacles]
    assert corners == [sorted(each["polygon"]) for each in written["obstacles"]]
