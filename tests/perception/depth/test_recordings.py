"""Recordings as people have them: in FoundationPose's layout, damaged, before a wall, and cut short by a full disk."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import trimesh
from depth_scenes import imported
from PIL import Image
from scipy.spatial.transform import Rotation

from phys2real import DepthFrame, InputError, track
from phys2real.commands.main import main
from phys2real.geometry.raycasting import RayCaster
from phys2real.geometry.transforms import transform
from phys2real.objects.fr3 import fr3_posture
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.recordings import ArmInFrame, BopWriter, FrameFolder, read_camera_matrix
from phys2real.perception.depth.replay import RecordingTracker

MATRIX = [300.5, 0, 160.25, 0, 301.5, 119.75, 0, 0, 1]
BLANK = DepthFrame(np.zeros((240, 320), np.float32), (300.5, 301.5, 160.25, 119.75), 0.0)
STAMPS = ["1581120424100262102", "1581120424148532296", "1581120424213125141"]
ARM = ArmInFrame(np.eye(4), fr3_posture(np.zeros(7), 0.12), Pusher())


def box(lower, upper):
    return trimesh.creation.box(bounds=[lower, upper])


def block(x=0.0, y=0.0, z=0.0, height=0.06):
    return box((-0.04, -0.03, z), (0.04, 0.03, z + height)).apply_transform(
        transform((x, y, 0), Rotation.from_euler("z", 0.6))
    )


TABLE = box((-1, -0.7, -0.03), (1, 1, 0))


def camera_at(pitch, height, distance):
    """The pose (4, 4) of an upright camera that looks along +y, and down by `pitch` degrees."""
    return transform((0, -distance, height), Rotation.from_euler("x", -90 - pitch, degrees=True))


CAMERA = camera_at(35, 0.35, 0.5)


def millimetres(*meshes, camera=CAMERA):
    """The exact depth image of some meshes."""
    depth = RayCaster(*meshes, threads=1).cast(camera[:3, 3], BLANK.rays @ camera[:3, :3].T).distance
    return np.rint(1000 * np.nan_to_num(depth, posinf=0)).astype(np.uint16)


def write_scene(depths, names=None, layout="bop"):
    names = names or [f"{number:06d}" for number in range(len(depths))]
    Path("scene/depth").mkdir(parents=True)
    Path("scene/rgb").mkdir()
    for name, depth in zip(names, depths, strict=True):
        Image.fromarray(depth).save(f"scene/depth/{name}.png")
        Image.new("RGB", (320, 240), (90, 120, 150)).save(f"scene/rgb/{name}.png")
    if layout == "bop":
        entries = {int(name): {"cam_K": MATRIX, "depth_scale": 1} for name in names}
        Path("scene/scene_camera.json").write_text(json.dumps(entries))
    else:
        np.savetxt("scene/cam_K.txt", np.reshape(MATRIX, (3, 3)))


def places(result, camera=CAMERA):
    return np.array([(camera @ frame.camera_from_object)[:3, 3] for frame in result.frames])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def obj(tmp_path_factory):
    folder = tmp_path_factory.mktemp("block")
    box((-0.04, -0.03, 0), (0.04, 0.03, 0.06)).export(folder / "block.stl")
    return imported(folder / "block.stl", folder)


@pytest.fixture(scope="module")
def moving():
    """Three frames, in which the block moves along x by 5 mm a frame."""
    return [millimetres(TABLE, block(0.005 * step)) for step in range(3)]


@pytest.mark.parametrize(
    "names", [STAMPS, ["1305031102.9", "1305031102.95", "1305031103.011"], ["frame_8", "frame_9", "frame_10"]]
)
def test_foundationposes_layout_is_tracked_in_the_order_of_its_names(obj, moving, names):
    write_scene(moving, names, layout="cam_K")
    assert places(track(obj, "scene")) == pytest.approx(np.outer(range(3), (0.005, 0, 0)), abs=0.0015)


def test_the_first_frames_mask_picks_one_of_two_alike(obj):
    both = millimetres(TABLE, block(-0.1), block(0.1))
    write_scene([both], STAMPS[:1], layout="cam_K")
    assert track(obj, "scene").frames[0].doubt == "several"
    Path("scene/masks").mkdir()
    Image.fromarray((both != millimetres(TABLE, block(-0.1))).astype(np.uint8)).save(f"scene/masks/{STAMPS[0]}.png")
    assert places(track(obj, "scene"))[0] == pytest.approx((0.1, 0, 0), abs=0.002)


@pytest.mark.parametrize(
    ("text", "is_read"),
    [
        ("\ufeff# 320 x 240\r\n300.5,0,160.25\r\n0,301.5,119.75\r\n0,0,1\r\n", True),
        ("300,5;0;160,25\n0;301,5;119,75\n0;0;1", True),
        ("K = [[300.5, 0., 160.25], [0., 301.5, 119.75], [0., 0., 1.]]", True),
        ("300.5 0 0\n0 301.5 0\n160.25 119.75 1", False),  # transposed, as MATLAB has it
        ("300.5 301.5 160.25 119.75", False),
        ("300.5 0 160.25\n0 3015 119.75\n0 0 1", False),
        ("300.5 0 160.25 0\n0 301.5 119.75 0\n0 0 1 0", False),
    ],
)
def test_a_camera_matrix_is_read_rightly_or_refused(text, is_read):
    Path("cam_K.txt").write_text(text)
    if is_read:
        assert read_camera_matrix(Path("cam_K.txt")) == MATRIX
    else:
        with pytest.raises(InputError, match="fx 0 cx"):
            read_camera_matrix(Path("cam_K.txt"))


def test_a_matrix_for_another_resolution_is_doubted(obj, moving, caplog):
    write_scene(moving[:1], layout="cam_K")
    np.savetxt("scene/cam_K.txt", np.reshape(MATRIX, (3, 3)) * [[0.5], [0.5], [1]])
    track(obj, "scene")
    assert "for frames of about 160 x 120, and these are 320 x 240" in caplog.text


BOARD = box((-2, 0.4, 0), (2, 0.42, 2))
LEANING_BOARD = BOARD.copy().apply_transform(trimesh.transformations.rotation_matrix(-0.6, (1, 0, 0), (0, 0.4, 0)))
FLOOR = box((-5, -5, -0.52), (5, 5, -0.5))


@pytest.mark.parametrize(
    ("camera", "furniture"),
    [
        (camera_at(5, 0.15, 0.55), [TABLE, BOARD]),
        (camera_at(-3, 0.12, 0.55), [TABLE, BOARD]),
        (camera_at(12, 0.2, 0.55), [TABLE, LEANING_BOARD]),
        (camera_at(55, 0.6, 0.42), [box((-0.11, -0.12, -0.02), (0.11, 0.12, 0)), FLOOR]),
        (camera_at(45, 0.45, 0.4), [TABLE, box((0.1, -0.2, 0), (0.6, 0.4, 0.1))]),
        (camera_at(89, 0.55, 0.0), [TABLE, box((-2, -0.14, 0), (2, -0.12, 2))]),
    ],
    ids=["a board", "a board, looking up", "a leaning board", "the floor", "a crate's top", "a wall, from above"],
)
def test_the_table_is_the_plane_that_the_object_rests_on(obj, camera, furniture):
    write_scene([millimetres(*furniture, block(), camera=camera)] * 2)
    result = track(obj, "scene")
    assert result.to_json()["found"] == 2
    assert places(result, camera) == pytest.approx(np.zeros((2, 3)), abs=0.003)


def test_the_top_of_a_taller_thing_is_not_taken_to_rest_on_a_box_beside_it(obj):
    crate = box((0.08, -0.1, 0), (0.28, 0.15, 0.07))
    write_scene([millimetres(TABLE, crate, block(height=0.13))])
    assert track(obj, "scene").frames[0].doubt == "absent"


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:200])


@pytest.mark.parametrize(
    ("layout", "damage", "bad", "kept"),
    [
        ("bop", lambda: cut("scene/depth/000002.png"), 2, [0, 1]),
        ("bop", lambda: cut("scene/depth/000000.png"), 0, [1, 2]),
        ("bop", lambda: cut("scene/rgb/000001.png"), 1, [0, 1, 2]),
        ("bop", lambda: Path("scene/depth/000001.png").unlink(), 1, [0, 2]),
        ("cam_K", lambda: Path("scene/depth/000001.png").unlink(), 1, [0, 2]),
        ("bop", lambda: Path("scene/scene_camera.json").write_text(json.dumps({0: {"cam_K": MATRIX}})), 1, [0, 1, 2]),
    ],
)
def test_a_bad_frame_is_named_and_the_others_are_kept(obj, moving, caplog, layout, damage, bad, kept):
    write_scene(moving, layout=layout)
    damage()
    assert places(track(obj, "scene", out="out"))[:, 0] == pytest.approx(0.005 * np.array(kept), abs=0.0015)
    saved = json.loads(Path("out/poses.json").read_text())
    assert saved["frames"] == kept and saved["flaws"][0]["frame"] == bad
    (line,) = caplog.messages
    assert f"Frame {bad}: " in line


def test_a_blank_first_frame_does_not_cost_the_others(obj, moving):
    write_scene([0 * moving[0], moving[0]])
    assert track(obj, "scene").to_json()["doubts"] == ["no table", None]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), InputError("It breaks off.")])
def test_whatever_stops_the_tracking_keeps_the_frames_so_far(obj, moving, monkeypatch, capfd, failure):
    picture = RecordingTracker.picture

    def failing(replay, recorded, tracked):
        if recorded.number == 2:
            raise failure
        return picture(replay, recorded, tracked)

    write_scene(moving)
    monkeypatch.setattr(RecordingTracker, "picture", failing)
    assert main(["track", str(obj), "scene", "--out", "out"]) == 1
    assert json.loads(Path("out/poses.json").read_text())["frames"] == [0, 1]
    assert "The first 2 frames are kept" in capfd.readouterr().err


def record(count):
    """Record small frames into frames-001, and return what the writer says."""
    writer = BopWriter(Path("frames-001"))
    for number in range(count):
        depth = np.full((16, 16), 0.5, np.float32)
        writer.add(DepthFrame(depth, (20, 20, 8, 8), number / 30, np.full((16, 16, 3), 99, np.uint8)), ARM)
    return writer.close()


def recorded_count():
    """How many frames frames-001 lists. It must hold their images, and nothing else."""
    listed = [int(number) for number in json.loads(Path("frames-001/scene_camera.json").read_text())]
    assert listed == list(range(len(listed)))
    for name in ("depth", "rgb"):
        assert sorted(int(path.stem) for path in Path("frames-001", name).iterdir()) == listed
    return len(listed)


@pytest.mark.parametrize("room", [0, 5])
def test_a_recording_ends_before_the_disk_is_full_and_says_so(monkeypatch, room):
    usage = shutil.disk_usage(".")

    def filling(path):
        frames = len(list(Path("frames-001/depth").iterdir()))
        return usage._replace(free=2**20 if frames >= room else 2**30)

    monkeypatch.setattr(shutil, "disk_usage", filling)
    notice = record(20)
    if room:
        assert recorded_count() == room
        assert f"only the first {room} of 20 frames: the disk is nearly full" in notice
    else:
        assert not Path("frames-001").exists() and notice.startswith("No frames were recorded")


@contextmanager
def files_of_at_most(size):
    """Within the block the kernel refuses to write beyond this size, as it does at a quota."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_that_fails_halfway_leaves_every_image_listed(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: None)  # the reserve is larger than this limit
    with files_of_at_most(3000):
        notice = record(20)
    count = recorded_count()
    assert 1 < count < 20 and f"only the first {count} of 20 frames: writing failed" in notice


KILLED_WHILE_RECORDING = """
import os, pathlib, signal
import numpy as np
from phys2real.objects.fr3 import fr3_posture
from phys2real.objects.pusher import Pusher
from phys2real import DepthFrame
from phys2real.perception.depth import recordings

write_whole = recordings.write_whole

def write_or_die(path, content):
    if path.name == "000007.png":
        os.kill(os.getpid(), signal.SIGKILL)
    write_whole(path, content)

recordings.write_whole = write_or_die
writer = recordings.BopWriter(pathlib.Path("frames-001"))
for number in range(20):
    picture = DepthFrame(np.ones((16, 16), np.float32), (20, 20, 8, 8), number, np.ones((16, 16, 3), np.uint8))
    writer.add(picture, recordings.ArmInFrame(np.eye(4), fr3_posture(np.zeros(7), 0.12), Pusher()))
writer.close()
"""


def test_a_recording_that_is_killed_lists_all_its_frames():
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_RECORDING], check=False).returncode == -signal.SIGKILL
    assert recorded_count() == 7


def stamps(*milliseconds):
    return [str(1581120424100262102 + 10**6 * each) for each in milliseconds]


@pytest.mark.parametrize(
    ("depths", "colours", "paired"),
    [
        (stamps(0, 33, 66), stamps(1, 32, 67), [0, 1, 2]),
        (stamps(0, 33, 66, 99), stamps(1, 34, 100), [0, 1, None, 2]),
        (stamps(0, 99), stamps(1, 34, 67, 100), [0, 3]),
        (stamps(0), stamps(1), [0]),
        (stamps(0), stamps(500), [None]),
        (["12.000", "12.033"], ["12.004", "12.037"], [0, 1]),
        (["0", "10", "20"], ["1", "11", "21"], [None] * 3),
    ],
)
def test_time_stamps_are_paired_by_the_nearest_and_frame_numbers_never(depths, colours, paired):
    write_scene([np.full((240, 320), 500, np.uint16)] * len(depths), depths, layout="matrix")
    shutil.rmtree("scene/rgb")
    for folder in ("rgb", "masks"):
        Path("scene", folder).mkdir()
        for index, name in enumerate(colours):
            Image.new("RGB", (320, 240), (index, 0, 0)).save(f"scene/{folder}/{name}.png")
    frames = FrameFolder(Path("scene"))
    assert [None if each.frame.colour is None else each.frame.colour[0, 0, 0] for each in frames] == paired
    assert not frames.flaws and (frames.first_mask() is None) == (paired[0] is None)
