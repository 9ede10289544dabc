"""`track` as users run it, on real frames, on rendered ones in BOP's layout, and on a RealSense recording."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from depth_scenes import imported
from PIL import Image
from realsense_files import record_with_the_sdk
from scipy.spatial import KDTree

from phys2real import track
from phys2real.commands.main import main
from phys2real.geometry.transforms import planar_transform
from phys2real.hardware.simulated_cell.rendering import COLOUR_WINDOW, Placed, RenderedBody
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.model import load_object
from phys2real.perception.depth.recordings import ArmInFrame, BopWriter, FrameFolder
from phys2real.perception.depth.replay import RecordingTracker
from phys2real.perception.realsense import read_recording

POSES = [(0.55, 0.1, 1.0), (0.553, 0.1, 1.03), (0.556, 0.1, 1.06)]
ROD = (0.55, -0.02)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def frames(studio, thing):
    return [studio.capture(thing("tblock", pose), rod=ROD).frame for pose in POSES]


@pytest.fixture(scope="module")
def recorded(frames, studio, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "scene"
    writer = BopWriter(folder)
    for frame in frames:
        writer.add(frame, ArmInFrame(ROBOT_FROM_CAMERA, studio.posture(ROD), studio.pusher))
    assert writer.close() is None
    return folder


@pytest.fixture
def scene(recorded):
    return Path(shutil.copytree(recorded, "scene"))


def assert_tracked(poses):
    assert len(poses) == len(POSES)
    for found, pose in zip(poses, POSES, strict=True):
        assert ROBOT_FROM_CAMERA @ found == pytest.approx(planar_transform(pose, 0.0), abs=0.02)
        assert (ROBOT_FROM_CAMERA @ found)[:3, 3] == pytest.approx((*pose[:2], 0), abs=0.003)


def edit_entries(scene, change):
    file = scene / "scene_camera.json"
    file.write_text(json.dumps({key: change(entry) for key, entry in json.loads(file.read_text()).items()}))


def replace_all(folder, write):
    for path in folder.iterdir():
        write(path)


def test_a_recording_is_tracked_and_drawn_and_never_overwritten(scene, frames, capfd):
    assert np.abs(next(iter(FrameFolder(scene))).frame.depth - frames[0].depth)[frames[0].depth < 6].max() < 1e-4
    assert main(["track", "tblock", "scene", "--out", "out", "--json"]) == 0
    printed = json.loads(capfd.readouterr().out)
    assert_tracked(printed["poses"])
    assert json.loads(Path("out/poses.json").read_text())["poses"] == printed["poses"]
    assert Image.open("out/000002.jpg").size == (640, 480)
    assert main(["track", "hammer", "scene", "--out", "out"]) == 2
    assert main(["track", "hammer", "scene"]) == 0
    assert "The object is absent: found in 0 of 3 frames" in capfd.readouterr().out


def test_several_meshes_or_none_are_tracked_each_under_its_own_name(studio, thing, shapes, tmp_path, capfd):
    shapes["box"][0].export("box.stl")
    box = imported(Path("box.stl"), tmp_path)
    places = [(0.6, 0.32, 0.5), (0.6, 0.315, 0.5), None]
    writer = BopWriter(Path("scene"))
    for pose, place in zip(POSES, places, strict=True):
        posed = studio.capture(thing("tblock", pose), *([thing("box", place)] if place else []))
        writer.add(posed.frame, ArmInFrame(ROBOT_FROM_CAMERA, studio.posture(), studio.pusher))
    writer.close()

    assert main(["track", "tblock", "scene", "--also", str(box), "--json"]) == 0
    printed = json.loads(capfd.readouterr().out)
    assert printed["poses"] == printed["objects"]["tblock"]["poses"]
    assert_tracked(printed["poses"])
    assert printed["objects"]["box"]["doubts"] == [None, None, "absent"]
    assert (ROBOT_FROM_CAMERA @ printed["objects"]["box"]["poses"][1])[:2, 3] == pytest.approx(places[1][:2], abs=0.003)

    stays, goes = sorted(track("all", "scene").to_json()["objects"].values(), key=lambda each: -each["found"])
    first, _, last = ROBOT_FROM_CAMERA @ stays["poses"]
    true_motion = planar_transform(POSES[-1], 0.0) @ np.linalg.inv(planar_transform(POSES[0], 0.0))
    assert last[:2, 3] == pytest.approx((true_motion @ first)[:2, 3], abs=0.002)
    assert (goes["found"], goes["height"]) == (2, pytest.approx(0.04, abs=0.004))


def test_a_thing_whose_shape_cannot_be_measured_is_not_left_out_in_silence(studio, caplog):
    carton = RenderedBody(trimesh.creation.box(bounds=[(-0.035, -0.035, 0), (0.035, 0.035, 0.23)]), (0.2, 0.4, 0.7))
    writer = BopWriter(Path("scene"))
    frame = studio.capture(Placed(carton, planar_transform((0.5, 0.2, 0.3), 0.0))).frame
    writer.add(frame, ArmInFrame(ROBOT_FROM_CAMERA, studio.posture(), studio.pusher))
    writer.close()
    assert main(["track", "all", "scene"]) == 0
    assert "1 thing not tracked; see the last picture. The object is 23 cm high" in caplog.text


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["tblock", "scene", "--also", "tblock"], "Two objects are named"),
        (["all", "scene", "--also", "tblock"], "Leave out --also"),
        (["all", "scene", "--point", "1", "2"], "--point picks one object"),
    ],
)
def test_objects_that_cannot_be_tracked_together_get_one_line(scene, capfd, words, complaint):
    assert main(["track", *words]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert complaint in line


def test_a_folder_as_people_save_it_gives_the_same_poses(scene):
    clean = track("tblock", scene).to_json()["poses"]
    file = scene / "scene_camera.json"
    entries = {f"{int(key):06d}": entry | {"mode": 0} for key, entry in reversed(json.loads(file.read_text()).items())}
    file.unlink()
    (scene / "Scene_Camera.JSON").write_text(json.dumps(entries, indent=4), encoding="utf-16", newline="\r\n")
    (scene / "depth/000001.png").rename(scene / "depth/1.PNG")
    (scene / "depth/._000000.png").write_text("left by a Mac")
    (scene / "depth").rename(scene / "Depth")
    assert track("tblock", scene).to_json()["poses"] == clean
    shutil.rmtree(scene / "rgb")
    assert track("tblock", scene).to_json()["poses"] == clean


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda scene: shutil.rmtree(scene), "There is no scene"),
        (lambda scene: (scene / "scene_camera.json").unlink(), "BOP's layout"),
        (lambda scene: shutil.rmtree(scene / "depth"), "no depth image"),
        (lambda scene: replace_all(scene / "depth", lambda path: path.write_bytes(b"\x89PNG")), "not a whole image"),
        (lambda scene: replace_all(scene / "depth", Image.new("RGB", (640, 480)).save), "not a 16-bit depth"),
        (lambda scene: replace_all(scene / "depth", Image.new("I;16", (640, 480)).save), "0% of the pixels"),
        (lambda scene: replace_all(scene / "depth", Image.new("I;16", (5000, 20)).save), "more than 4096 pixels"),
        (lambda scene: replace_all(scene / "rgb", Image.new("RGB", (64, 48)).save), "differ in size"),
        (lambda scene: edit_entries(scene, lambda entry: entry | {"depth_scale": 1.0}), "wrong unit"),
        (lambda scene: edit_entries(scene, lambda entry: entry | {"depth_scale": 1e-4}), "wrong unit"),
        (lambda scene: edit_entries(scene, lambda entry: entry | {"cam_K": [1, 0, 0] * 3}), "intrinsics"),
        (lambda scene: edit_entries(scene, lambda entry: {}), "cam_K"),
    ],
)
def test_a_folder_without_a_usable_frame_gets_one_line_and_leaves_nothing(scene, capfd, damage, complaint):
    damage(scene)
    assert main(["track", "tblock", "scene"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert complaint in line and not Path("tracks").exists()


def test_ctrl_c_keeps_the_frames_so_far(scene, monkeypatch, capfd):
    follow = RecordingTracker.follow

    def interrupted(replay, recorded):
        if recorded.number == 2:
            raise KeyboardInterrupt
        return follow(replay, recorded)

    monkeypatch.setattr(RecordingTracker, "follow", interrupted)
    assert main(["track", "tblock", "scene", "--out", "out"]) == 1
    assert len(json.loads(Path("out/poses.json").read_text())["poses"]) == 2


def test_a_realsense_recording_is_tracked_and_another_file_is_refused(studio, thing, capfd):
    frames = [studio.capture(thing("tblock", pose)).frame for pose in POSES]
    record_with_the_sdk(Path("push.db3"), frames)
    assert_tracked(track("tblock", "push.db3").to_json()["poses"])
    colour = list(read_recording(Path("push.db3")))[-1].colour
    assert np.array_equal(colour[COLOUR_WINDOW], frames[-1].colour[COLOUR_WINDOW])
    Path("notes.bag").write_text("not a recording")
    assert main(["track", "tblock", "notes.bag"]) == 2
    assert "not a whole RealSense recording" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "home", "elsewhere", "has_yaw"),
    [
        pytest.param("mug", "0000", "0050", False, marks=pytest.mark.long),  # its handle is hidden
        ("banana", "0050", "0000", True),
    ],
)
def test_in_real_frames_an_object_is_found_where_people_labelled_it(
    real_data, tmp_path, name, home, elsewhere, has_yaw
):
    scenes = real_data / "depth"
    mesh_file = scenes / home / "meshes" / f"{name}.stl"
    folder = imported(mesh_file, tmp_path)
    from_file = np.array(load_object(folder).source.transform)
    points = trimesh.sample.sample_surface(trimesh.load_mesh(mesh_file), 50_000, seed=0)[0]
    truth = json.loads((scenes / home / "truth.json").read_text())[name]
    for frame, true_pose in zip(track(folder, scenes / home).frames, truth, strict=True):
        true_from_found = np.linalg.inv(true_pose) @ frame.camera_from_object @ from_file
        add_s, _ = KDTree(trimesh.transform_points(points, true_from_found)).query(points[:2000])
        assert add_s.mean() < 0.003
        assert (frame.yaw_source is not None) == has_yaw
    assert track(folder, scenes / elsewhere).to_json()["poses"] == [None] * 7


def test_in_real_clutter_a_can_is_found_although_its_scan_closes_its_mouth(real_data, tmp_path):
    scene = real_data / "depth" / "lmo"
    (found,) = track(imported(scene / "meshes" / "watering_can.stl", tmp_path), scene).frames
    (recorded,) = FrameFolder(scene)
    middle = trimesh.transform_points([(0, 0, 0.09)], found.camera_from_object)
    assert np.linalg.norm(recorded.frame.project(middle) - (407, 262)) < 20  # the data set's own place for it
    lookalike = imported(real_data / "depth" / "0000" / "meshes" / "foam_brick.stl", tmp_path)
    assert track(lookalike, scene).to_json()["poses"] == [None]
