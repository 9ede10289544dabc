"""A RealSense's two sensors, played by a software device of the real SDK, and what follows from their difference."""

import logging
import math
from dataclasses import replace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pyrealsense2 as realsense
import pytest
from depth_scenes import REGION, Studio
from realsense_files import record_with_the_sdk
from scipy.spatial.transform import Rotation

from phys2real import DepthFrame, InputError
from phys2real.geometry.poses import wrap
from phys2real.geometry.transforms import transform
from phys2real.perception.depth.hand_eye import CalibratedCamera
from phys2real.perception.depth.tracking import PoseTracker
from phys2real.perception.frames import median_frame
from phys2real.perception.observations import TablePlane
from phys2real.perception.realsense import RealSenseDepthCamera, read_recording

DEPTH_FOCAL, COLOUR_FOCAL = 385.0, 615.0
"""A D435's, at 640 x 480."""
COLOUR_FROM_DEPTH = transform((0.015, 0.0, 0.0), Rotation.from_euler("x", 0.24, degrees=True))
PLANE = np.array([0.0, 0.5, 0.866]) / 0.7
"""The points p of the depth sensor's frame that have p · PLANE = 1: a table, seen at a slant."""
UNIT = 0.0001


def seen_points(focal, depth_from_sensor):
    """The point (480, 640, 3) of the plane that each pixel of a sensor sees, in the depth sensor's frame."""
    rows, columns = np.indices((480, 640))
    rays = np.stack([(columns - 320) / focal, (rows - 240) / focal, np.ones((480, 640))], -1)
    rays, origin = rays @ depth_from_sensor[:3, :3].T, depth_from_sensor[:3, 3]
    return origin + rays * ((1 - origin @ PLANE) / (rays @ PLANE))[..., None]


def paint(points):
    """The plane's RGB. Red changes by about 3 levels with each millimetre along x."""
    x, y, _ = np.moveaxis(points, -1, 0)
    return (
        np.stack([128 + 80 * np.sin(40 * x), 128 + 80 * np.sin(30 * y), np.full_like(x, 70)], -1)
        .round()
        .astype(np.uint8)
    )


def packed_yuv(rgb, order):
    """BT.601 with studio swing, in which two pixels share their U and V."""
    matrix = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112.0], [112.0, -93.786, -18.214]]) / 255
    y, u, v = np.moveaxis(rgb @ matrix.T + (16, 128, 128), -1, 0)
    parts = {"y": y[:, ::2], "Y": y[:, 1::2], "u": (u[:, ::2] + u[:, 1::2]) / 2, "v": (v[:, ::2] + v[:, 1::2]) / 2}
    return np.stack([parts[name] for name in order], -1).round().astype(np.uint8).reshape(480, 640, 2)


ENCODINGS = {
    "rgb8": lambda rgb: rgb,
    "bgr8": lambda rgb: rgb[..., ::-1],
    "rgba8": lambda rgb: np.dstack([rgb, np.full((480, 640), 255, np.uint8)]),
    "bgra8": lambda rgb: np.dstack([rgb[..., ::-1], np.full((480, 640), 255, np.uint8)]),
    "yuyv": lambda rgb: packed_yuv(rgb, "yuYv"),
    "uyvy": lambda rgb: packed_yuv(rgb, "uyvY"),
    "y8": lambda rgb: rgb[..., 0],
    "y16": lambda rgb: rgb[..., 0].astype(np.uint16) * 257,
    "raw16": lambda rgb: rgb[..., 0].astype(np.uint16),
}


@pytest.fixture
def read_live(monkeypatch):
    """What `RealSenseDepthCamera.read` makes of a depth image [m] and a colour image in one of the SDK's formats."""

    def read(depth, colour, pixel_format):
        device, syncer = realsense.software_device(), realsense.syncer()
        images = np.rint(depth / UNIT).astype(np.uint16), np.ascontiguousarray(colour)
        kinds = ("depth", "z16", DEPTH_FOCAL), ("color", pixel_format, COLOUR_FOCAL)
        sensors, profiles = [], []
        for uid, (image, (kind, name, focal)) in enumerate(zip(images, kinds, strict=True)):
            lens, stream = realsense.intrinsics(), realsense.video_stream()
            lens.width, lens.height, lens.fx, lens.fy, lens.ppx, lens.ppy = 640, 480, focal, focal, 320, 240
            stream.type, stream.fmt = getattr(realsense.stream, kind), getattr(realsense.format, name)
            stream.width, stream.height, stream.intrinsics = 640, 480, lens
            stream.bpp, stream.fps, stream.uid = image.strides[1], 30, uid
            sensors.append(device.add_sensor(kind))
            profiles.append(sensors[-1].add_video_stream(stream, True))
        sensors[0].add_read_only_option(realsense.option.depth_units, UNIT)
        extrinsics = realsense.extrinsics()
        extrinsics.rotation = COLOUR_FROM_DEPTH[:3, :3].ravel(order="F").tolist()
        extrinsics.translation = COLOUR_FROM_DEPTH[:3, 3].tolist()
        profiles[0].register_extrinsics_to(profiles[1], extrinsics)
        device.create_matcher(realsense.matchers.default)
        for sensor, profile in zip(sensors, profiles, strict=True):
            sensor.open(profile)
            sensor.start(syncer)
        for number in range(2):  # the syncer pairs the streams only once it has seen both
            for sensor, profile, image in zip(sensors, profiles, images, strict=True):
                sent = realsense.software_video_frame()
                sent.pixels, sent.stride, sent.bpp, sent.depth_units = image, *image.strides[:2], UNIT
                sent.timestamp, sent.frame_number = 33.3 * number, number
                sent.domain, sent.profile = realsense.timestamp_domain.hardware_clock, profile.as_video_stream_profile()
                sensor.on_video_frame(sent)
        while (frames := syncer.wait_for_frames()).size() < 2:
            pass
        for name in ("config", "pipeline_wrapper"):
            monkeypatch.setattr(realsense, name, MagicMock())
        monkeypatch.setattr(realsense, "pipeline", lambda: MagicMock(try_wait_for_frames=lambda wait: (True, frames)))
        return RealSenseDepthCamera((640, 480)).read()

    return read


POINTS = seen_points(DEPTH_FOCAL, np.eye(4))
PICTURE = paint(seen_points(COLOUR_FOCAL, np.linalg.inv(COLOUR_FROM_DEPTH)))
IN_COLOUR_VIEW = np.s_[100:380, 130:500]


def test_the_depth_is_neither_biased_nor_cropped_by_the_colour_sensor(read_live):
    frame = read_live(POINTS[..., 2], PICTURE, "rgb8")
    assert np.abs(frame.rays * frame.depth[..., None] - POINTS).max() < UNIT
    assert not frame.colour[:80].any() and not frame.colour[:, :100].any()


@pytest.mark.parametrize("pixel_format", [name for name in ENCODINGS if name != "raw16"])
def test_each_pixel_gets_the_colour_of_its_own_point_from_any_format(read_live, pixel_format):
    depth = POINTS[..., 2].copy()
    depth[200:203, 300:310] = 0.0
    frame = read_live(depth, ENCODINGS[pixel_format](PICTURE), pixel_format)
    expected = paint(POINTS)[..., [0, 0, 0] if pixel_format in ("y8", "y16") else [0, 1, 2]]
    assert cv2.absdiff(frame.colour, np.ascontiguousarray(expected))[IN_COLOUR_VIEW].max() <= 5
    assert not frame.depth[200:203, 300:310].any()


def test_colour_that_cannot_be_decoded_is_not_dropped_silently(read_live, caplog):
    with caplog.at_level(logging.WARNING):
        assert read_live(POINTS[..., 2], ENCODINGS["raw16"](PICTURE), "raw16").colour is None
    assert "raw16 colour cannot be decoded" in caplog.text


def test_a_recording_never_plays_in_real_time_in_which_a_busy_machine_would_lose_frames(tmp_path, monkeypatch):
    began_in_real_time = []

    class Watched(realsense.pipeline):
        def start(self, config):
            profile = super().start(config)
            began_in_real_time.append(profile.get_device().as_playback().is_real_time())
            return profile

    depth, colour = np.ones((48, 64), np.float32), np.full((48, 64, 3), 99, np.uint8)
    record_with_the_sdk(tmp_path / "a.db3", [DepthFrame(depth, (60, 60, 32, 24), time, colour) for time in (1.0, 1.1)])
    monkeypatch.setattr(realsense, "pipeline", Watched)
    assert [frame.time for frame in read_recording(tmp_path / "a.db3")] == pytest.approx([1.0, 1.1])
    assert began_in_real_time == [False]


@pytest.mark.parametrize("baseline", [0.015, -0.015, 0.059])
def test_a_calibration_in_the_colour_sensors_frame_is_refused(baseline):
    """The two sensors of a D415 or a D435 are 15 mm apart, and those of a D455 59 mm."""
    studio = Studio()
    robot_from_colour = studio.camera.robot_from_camera @ transform((baseline, 0.0, 0.0))
    still = median_frame([studio.renderer.render(studio.arm.at(studio.joints((0.45, 0.0))), 0.0) for _ in range(2)])
    assert studio.camera.check(still, studio.posture((0.45, 0.0)))
    with pytest.raises(InputError, match="calibrate"):
        CalibratedCamera(robot_from_colour, TablePlane(0.0), studio.pusher).check(still, studio.posture((0.45, 0.0)))


@pytest.mark.parametrize("contrast", [0.0, 0.3])
@pytest.mark.parametrize("gap", ["beyond the lens", "compressed", "hidden"])
def test_pixels_without_colour_do_not_pass_for_a_pattern(shapes, thing, gap, contrast):
    studio = Studio()
    tracker = PoseTracker(shapes["can"][1], REGION, None, search_interval=0.0)
    estimates = []
    for step in range(10):
        posed = studio.capture(thing("can", (0.55, 0.1, 0.05 * step), contrast=contrast))
        column, row = posed.frame.project((np.linalg.inv(posed.table_from_camera) @ (0.55, 0.115, 0.06, 1.0))[:3])
        colour = posed.frame.colour.copy()
        if gap == "hidden":
            colour[round(row) - 14 : round(row) + 14, round(column) : round(column) + 3] = 0
        else:
            colour[:, round(column) :] = 0
        if gap == "compressed":
            colour = cv2.imdecode(cv2.imencode(".jpg", colour)[1], cv2.IMREAD_COLOR)
        estimates.append(tracker.update(replace(posed, frame=replace(posed.frame, colour=colour))))
    first, *rest = estimates
    assert {estimate.yaw_source for estimate in rest} == {"colour" if contrast else None}
    if contrast:
        assert wrap(rest[-1].pose[2] - first.pose[2]) == pytest.approx(0.45, abs=math.radians(3))
