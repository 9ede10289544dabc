"""There is no camera here, so these hold what is asked of the drivers against their documented behaviour."""

import sys
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pyrealsense2
import pytest

from phys2real.robot.cell import Limits, TagSettings
from phys2real.robot.safety import PoseWatch, Stop
from phys2real.robot.trackers.cameras import OpenCvCamera, RealSenseCamera
from phys2real.robot.trackers.sighting import Sighting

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
    monkeypatch.setitem(sys.modules, "pyrealsense2", library)
    camera = RealSenseCamera(TagSettings(tag=0, size=0.05, camera="realsense"))
    sensor.set_option.assert_called_once_with(pyrealsense2.option.auto_exposure_priority, 0)
    assert camera.read().delay == pytest.approx(0.08, abs=0.05)


def test_a_pose_is_as_old_as_its_capture_and_a_very_late_one_is_not_used():
    locator = SimpleNamespace(place=lambda sighting: SimpleNamespace(is_plausible=True, pose=(0.5, 0.0, 0.0)))
    delays = iter([0.12, 0.8])
    tracker = SimpleNamespace(poll=lambda: Sighting(np.eye(4), age=0.02, delay=next(delays)), hint=str)
    watch = PoseWatch(tracker, locator, Limits())
    watch.update(1.0)
    assert watch.check(1.1) and watch.seen_at == pytest.approx(0.86)
    watch.update(1.2)
    with pytest.raises(Stop, match="stale_pose"):
        watch.check(1.2)
