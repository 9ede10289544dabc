"""Videos, and what a folder gives to replay."""

import csv
import json
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import trimesh
from PIL import Image

import phys2real
from phys2real.commands.main import main
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.pusher import Pusher
from phys2real.viewer import appearance
from phys2real.viewer.replays import read_replays
from phys2real.viewer.scene import Moment, ObjectState, SceneObject, Scenery, moment_at
from phys2real.viewer.video import Renderer, open_gl


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short(evaluated, monkeypatch):
    """A copy of the evaluation whose logs end after one step."""
    monkeypatch.setattr("phys2real.viewer.video.LAST_SECONDS", 0.01)
    folder = Path(shutil.copytree(evaluated.folder, "short"))
    for log in folder.glob("replays/*/*.csv"):
        log.write_text("\n".join(log.read_text().splitlines()[:3]) + "\n")
    return folder


def test_methods_are_filmed_side_by_side_at_720p_and_nothing_is_overwritten(short, capfd):
    seconds = read_replays(short).compared[0].episode().t[-1]
    assert main(["view", "short", "--video", "a.mp4"]) == 0
    with av.open("a.mp4") as video:
        assert video.streams.video[0].average_rate == 30
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]
    assert frames[0].shape == (720, 1280, 3) and len(frames) == pytest.approx(30 * seconds, abs=1.5)
    left, right = frames[0][150:650, :640], frames[0][150:650, 640:]
    assert np.abs(left - right).mean() < 3 < left.std()  # both begin with the same trial
    assert np.abs(frames[-1] - frames[0])[150:650].max() > 50

    before = Path("a.mp4").read_bytes()
    assert main(["view", "short", "--video", "a.mp4"]) == 2
    assert "another --video" in capfd.readouterr().err and Path("a.mp4").read_bytes() == before
    assert main(["view", "short", "--video", "a.GIF", "--trials", "1"]) == 0
    assert Image.open("a.GIF").n_frames > 1


def test_ctrl_c_leaves_no_part_of_a_video(short, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("phys2real.core.terminal.Progress.show", interrupt)
    assert main(["view", "short", "--video", "a.mp4"]) == 1
    assert [path.name for path in Path().iterdir()] == ["short"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["view", "."], "not a folder from `eval` or `deploy`"),
        (["view", "short", "--video", "a.avi"], "MP4 or GIF"),
        (["view", "short", "--video", "a.mp4", "--trials", "99"], "numbers from 1 to"),
        (["view", "short", "--port", "80"], "--port must be"),
        (["demo", "--host", "no such host"], "Cannot listen"),
        (["demo", "--task", "absent.toml"], "absent.toml"),
        (["demo", "--task", str(Path(__file__).parents[2] / "examples/gate.toml")], "lists no [[objects]]"),
        (["deploy", "tblock", "--robot", "sim", "--dry-run", "--video", "a.mp4"], "no trial to film"),
        (["eval", "tblock", "--video", "a.txt"], "MP4 or GIF"),
    ],
)
def test_bad_input_gets_one_line(short, capfd, monkeypatch, arguments, complaint):
    if "no such host" in arguments:  # nothing is looked up
        monkeypatch.setattr("socket.create_server", lambda address: open("absent"))  # noqa: PTH123, SIM115
    assert main(arguments) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert complaint in line


def test_a_folder_without_trials_and_a_missing_gl_library_are_named(short, capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.egl", None)
    assert main(["view", "short", "--video", "a.mp4"]) == 1
    assert "apt-get install libegl1" in capfd.readouterr().err
    for log in short.glob("replays/*/*.csv"):
        log.unlink()
    assert main(["view", "short"]) == 2
    assert "holds no trials" in capfd.readouterr().err


def test_a_success_is_kept_wherever_there_was_one_and_the_summary_counts_both_kinds():
    folder = phys2real.evaluate("any", object="tblock", methods=["filter", "dr"], episodes=6, seconds=10).folder
    rows = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    succeeded = [row for row in rows if row["success"] == "1"]
    replays = read_replays(folder)
    kept = [trial.title.rpartition(", trial")[0] for trial in replays.trials if trial.success]
    assert kept and sorted(kept) == sorted({f"{row['method']}, tblock, {row['scenario']}" for row in succeeded})
    failed = len(rows) - len(succeeded)
    assert replays.describe(replays.trials) == (
        f"{failed} of 24 trials failed. The list holds all {failed} failures and {len(kept)} of the {len(succeeded)} "
        "successes. To keep every trial, run eval with --record."
    )
    assert "--record" not in replays.describe(replays.trials[:2])  # it would not lengthen a list that is full


def test_a_deployment_of_format_1_is_replayed(released):
    (folder,) = {path.parent for path in released.glob("*/deployment.json")}
    trial = read_replays(folder).trials[0]
    episode = trial.episode()
    record = json.loads(trial.log.with_suffix(".json").read_text())
    assert moment_at(trial.scenery, episode, np.inf).objects[0].pose == pytest.approx(record["end"], abs=0.01)
    assert trial.scenery.objects[0].folder.name == "tblock"


@pytest.mark.parametrize("suffix", ["ply", "glb"])
def test_an_imported_object_keeps_its_colours_on_the_right_sides(tmp_path, suffix):
    brick = trimesh.creation.box((0.3, 0.1, 0.1)).subdivide().subdivide()
    brick.visual.vertex_colors = np.where(brick.vertices[:, :1] > 0, (255, 0, 0, 255), (0, 0, 255, 255))
    brick.export(f"brick.{suffix}")
    obj = import_mesh(Path(f"brick.{suffix}"), tmp_path, "brick", 0.3, keep_frame=True).obj
    context = open_gl()
    renderer = Renderer(Scenery([SceneObject(obj, tmp_path)], Pusher()), 320, 180)
    picture = renderer.render(
        Moment([ObjectState(np.array([0.55, 0.0, np.pi / 2]))], np.array([0.4, -0.4, 0.003]))
    ).astype(int)
    renderer.close()
    context.free()
    red, green, blue = np.moveaxis(picture, -1, 0)
    red_column, blue_column = (np.nonzero(colour > green + 80)[1].mean() for colour in (red, blue))
    assert red_column > blue_column + 20  # the base's +y is to the picture's right


def test_the_drawn_arm_holds_its_rod_at_the_tip():
    tip = np.array([0.45, -0.3, 0.05])
    (rod,) = appearance.pusher_parts(Pusher())
    *_, sixth, last = appearance.arm_poses(tip, Pusher())
    corners = trimesh.transform_points(rod.mesh.vertices, last)
    assert corners[corners[:, 2] < tip[2] + 0.01].mean(axis=0) == pytest.approx(tip, abs=0.001)
    assert np.linalg.norm(last[:3, 3] - sixth[:3, 3]) == pytest.approx(0.088)
