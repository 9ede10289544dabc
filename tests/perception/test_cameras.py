"""There is no camera here, so these hold what is asked of the drivers against their documented behaviour."""

import json
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pyrealsense2
import pytest

from phys2real import InputError
from phys2real.commands.main import main
from phys2real.core.stops import Stop
from phys2real.hardware.cell import Limits
from phys2real.hardware.monitors import PoseMonitor
from phys2real.perception.cameras import OpenCvCamera, open_camera, open_grey_camera
from phys2real.perception.cell_layout import DepthSettings, TagSettings
from phys2real.perception.frames import GreyFrame, Lens
from phys2real.perception.trackers.apriltag import TagTracker
from phys2real.perception.trackers.interface import Detection

PICTURE = np.zeros((720, 1280, 3), np.uint8)


@pytest.mark.parametrize(("stamp", "delay"), [(lambda: time.monotonic() - 0.06, 0.06), (lambda: -1e3, 0.0)])
def test_a_webcam_is_asked_for_mjpg_first_and_its_own_stamp_is_used(monkeypatch, stamp, delay):
    capture = MagicMock(read=lambda: (True, PICTURE), get=lambda name: 1000 * stamp())
    monkeypatch.setattr(cv2, "VideoCapture", lambda source: capture)
    camera = OpenCvCamera(TagSettings(tag=0, size=0.05, camera=0, intrinsics=(900, 900, 640, 360)))
    assert capture.set.call_args_list[0].args == (cv2.CAP_PROP_FOURCC, int.from_bytes(b"MJPG", "little"))
    assert camera.read().delay == pytest.approx(delay, abs=0.05) and bool(camera.read().delay) == bool(delay)


def test_a_realsense_keeps_its_rate_in_dim_light_and_its_own_stamp_is_used(monkeypatch):
    library = MagicMock(option=pyrealsense2.option)
    sensor = MagicMock(pyrealsense2.sensor)
    frame = MagicMock(pyrealsense2.video_frame, get_data=lambda: PICTURE, get_timestamp=lambda: 1000 * time.time() - 80)
    library.pipeline().start().get_device().query_sensors.return_value = [sensor]
    library.pipeline().try_wait_for_frames.return_value = True, SimpleNamespace(get_color_frame=lambda: frame)
    monkeypatch.setattr("phys2real.perception.realsense.realsense", library)
    camera = open_grey_camera(TagSettings(tag=0, size=0.05, camera="realsense"))
    sensor.set_option.assert_called_once_with(pyrealsense2.option.auto_exposure_priority, 0)
    assert camera.read().delay == pytest.approx(0.08, abs=0.05)


def test_a_pose_is_as_old_as_its_capture_and_a_very_late_one_is_not_used():
    locator = SimpleNamespace(place=lambda detection: SimpleNamespace(is_plausible=True, pose=(0.5, 0.0, 0.0)))
    delays = iter([0.12, 0.8])
    tracker = SimpleNamespace(poll=lambda: {"block": Detection(np.eye(4), age=0.02, delay=next(delays))}, hint=str)
    watch = PoseMonitor("block", tracker, locator, Limits())
    watch.update(1.0, tracker.poll())
    assert watch.check(1.1) and watch.seen_at == pytest.approx(0.86)
    watch.update(1.2, tracker.poll())
    with pytest.raises(Stop, match="stale_pose"):
        watch.check(1.2)


@pytest.fixture
def denied(monkeypatch, tmp_path):
    """A machine with a RealSense as video4, and a webcam as video0. Returns the set of devices that are not allowed."""
    for port, product, video in (
        ("1-2", "HD Pro Webcam C920", 0),
        ("2-1", "Intel(R) RealSense(TM) Depth Camera 435", 4),
    ):
        usb = tmp_path / "sys/bus/usb/devices" / port
        (usb / f"{port}:1.0/video4linux/video{video}").mkdir(parents=True)
        for name, text in {"product": product, "busnum": port[0], "devnum": "7"}.items():
            (usb / name).write_text(f"{text}\n")
        (tmp_path / f"dev/bus/usb/00{port[0]}").mkdir(parents=True)
        (tmp_path / f"dev/bus/usb/00{port[0]}/007").touch()
        (tmp_path / f"dev/video{video}").touch()
    (tmp_path / "sys/bus/usb/devices/2-1:1.0").mkdir()
    names = set()
    access = os.access
    monkeypatch.setattr("phys2real.perception.camera_access.ROOT", tmp_path)
    monkeypatch.setattr(
        "os.access", lambda path, *more, **keys: Path(path).name not in names and access(path, *more, **keys)
    )
    monkeypatch.setattr(cv2, "VideoCapture", lambda source: MagicMock(read=lambda: (False, None)))
    monkeypatch.setattr(pyrealsense2, "pipeline", MagicMock(side_effect=RuntimeError("No device connected")))
    return names


@pytest.mark.parametrize(("device", "remedy"), [("video4", "udev rules"), ("007", "udev rules"), ("video0", "cable")])
def test_a_realsense_that_may_not_be_opened_is_not_blamed_on_its_cable(denied, device, remedy):
    denied.add(device)
    with pytest.raises(InputError, match=remedy):
        open_camera(DepthSettings())
    with pytest.raises(InputError, match=remedy):
        open_grey_camera(TagSettings(tag=0, size=0.05, camera="realsense"))


@pytest.mark.parametrize(("device", "remedy"), [("video0", "usermod -aG video"), ("video4", "no other program")])
def test_a_webcam_that_may_not_be_opened_gets_its_remedy(denied, device, remedy):
    denied.add(device)
    with pytest.raises(InputError, match=remedy):
        OpenCvCamera(TagSettings(tag=0, size=0.05, camera=0, intrinsics=(900, 900, 640, 360)))


@pytest.mark.slow
def test_doctor_finds_a_camera_that_may_not_be_opened(denied, monkeypatch, capfd):
    def cameras():
        assert main(["doctor", "--json"]) == 0
        return next(check for check in json.loads(capfd.readouterr().out)["checks"] if check["name"] == "cameras")

    monkeypatch.setattr("phys2real.commands.doctor.PACKAGES", {})
    assert cameras()["status"] == "ok"
    denied.add("video4")
    assert "udev rules" in cameras()["remedy"]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("failing", ["camera", "detector"])
def test_a_tag_trackers_threads_outlive_an_error_and_its_hint_names_it(monkeypatch, failing):
    random = np.random.default_rng(0)
    is_mended = threading.Event()
    calls = {"camera": threading.Semaphore(0), "detector": threading.Semaphore(0)}

    def stage(name, result):
        calls[name].release()
        if name == failing and not is_mended.is_set():
            raise RuntimeError("Device disconnected")
        return result

    camera = SimpleNamespace(
        lens=Lens((900, 900, 640, 360)),
        read=lambda: stage("camera", GreyFrame(random.integers(0, 255, (8, 8), np.uint8), 0.0)),
        close=MagicMock(side_effect=RuntimeError("Device disconnected")),
    )
    monkeypatch.setattr("phys2real.perception.trackers.apriltag.open_grey_camera", lambda _: camera)
    monkeypatch.setattr(
        "phys2real.perception.trackers.apriltag.find_tags", lambda *_: stage("detector", {0: Detection(np.eye(4))})
    )
    tracker = TagTracker(TagSettings(tag=0, size=0.05, camera="realsense"), ["block"])
    try:
        assert all(calls[failing].acquire(timeout=5) for _ in range(2))
        assert not tracker.poll() and "Device disconnected" in tracker.hint("block")
        is_mended.set()
        while not tracker.poll():
            assert calls["detector"].acquire(timeout=5)
    finally:
        tracker.close()
    camera.close.assert_called_once()


def test_a_camera_that_hangs_gives_no_new_detection(monkeypatch):
    reads = threading.Semaphore(0)
    searches = threading.Semaphore(0)

    def read():
        reads.release()
        return GreyFrame(np.zeros((8, 8), np.uint8), 0.0)

    def find_tags(*arguments):
        searches.release()
        return {0: Detection(np.eye(4))}

    camera = SimpleNamespace(lens=Lens((900, 900, 640, 360)), read=read, close=lambda: None)
    monkeypatch.setattr("phys2real.perception.trackers.apriltag.open_grey_camera", lambda _: camera)
    monkeypatch.setattr("phys2real.perception.trackers.apriltag.find_tags", find_tags)
    tracker = TagTracker(TagSettings(tag=0, size=0.05, camera="realsense"), ["block"])
    try:
        assert searches.acquire(timeout=5)
        assert all(reads.acquire(timeout=5) for _ in range(20_000))
    finally:
        tracker.close()
    assert not searches.acquire(blocking=False)
    assert "block" in tracker.poll() and not tracker.poll()
