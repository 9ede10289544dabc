"""Intel RealSense cameras, live or recorded, through pyrealsense2.

Depth frames are in the depth sensor's frame, with the colour aligned to them. The colour lens has the narrower field of
view (about 55° across on a D435), so pixels outside it are black.
"""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyrealsense2 as realsense
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.geometry.vision import Intrinsics, project, unproject
from phys2real.perception.camera_access import realsense_access_problem
from phys2real.perception.frames import DepthFrame, GreyFrame, Lens, capture_delay

RATE = 30
"""The frame rate that is requested [Hz]."""
_WAIT_MS = 500
_TO_RGB = {
    "bgr8": cv2.COLOR_BGR2RGB,
    "rgba8": cv2.COLOR_RGBA2RGB,
    "bgra8": cv2.COLOR_BGRA2RGB,
    "yuyv": cv2.COLOR_YUV2RGB_YUYV,
    "uyvy": cv2.COLOR_YUV2RGB_UYVY,
    "y8": cv2.COLOR_GRAY2RGB,
}
"""OpenCV's conversion code for each of the SDK's 8-bit colour formats."""
_log = logging.getLogger(__name__)


class _Converter:
    """Turns the SDK's frame sets into `DepthFrame`s, with the device's own time.

    The depth is left as measured, and the colour is resampled onto it. The other way round would crop the depth to the
    colour lens's narrower view, and bias it: the SDK's `align` moves each depth to the other sensor's pixel, but leaves
    it measured along its own sensor's axis.
    """

    def __init__(self) -> None:
        self._cloud = realsense.pointcloud()
        self._hole_filter = realsense.hole_filling_filter()
        self._has_warned = False

    def frame_of(self, frames: Any) -> DepthFrame | None:
        """The depth frame in one of the SDK's frame sets, or None if it holds no depth."""
        depth = frames.get_depth_frame()
        if not depth:
            return None
        picture = frames.get_color_frame()
        colour = self._colour_of_depth_pixels(picture, depth) if picture else None
        metres = np.asarray(depth.get_data()) * np.float32(depth.get_units())
        return DepthFrame(metres, _intrinsics(depth.profile), depth.get_timestamp() / 1000, colour)

    def _colour_of_depth_pixels(self, picture: Any, depth: Any) -> NDArray[np.uint8] | None:
        """The RGB (rows, columns, 3) of each depth pixel; black where the colour lens does not see its point."""
        rgb = _as_rgb(picture)
        if rgb is None:
            if not self._has_warned:
                name = picture.profile.format().name
                _log.warning("Warning: the %s colour cannot be decoded, so only depth is used. Record in RGB8.", name)
            self._has_warned = True
            return None
        self._cloud.map_to(picture)
        filled = self._hole_filter.process(depth)  # so that holes in the depth get colour too
        points = self._cloud.calculate(filled)
        shape = depth.get_height(), depth.get_width()
        coordinates = np.asarray(points.get_texture_coordinates(2)).reshape(*shape, 2)  # from 0 to 1 across the picture
        pixels = cv2.multiply(coordinates, (picture.get_width(), picture.get_height(), 0, 0))
        is_hidden = np.asarray(points.get_vertices(2))[:, 2].reshape(shape) == 0
        pixels[is_hidden] = -1.0
        rows, columns = np.nonzero(np.asarray(filled.get_data()) == 0)
        pixels[rows, columns] = _pixels_at_infinity(np.column_stack([columns, rows]), depth.profile, picture.profile)
        never_black = cv2.max(rgb, (1.0, 1.0, 1.0, 0.0))
        return np.asarray(cv2.remap(never_black, pixels, None, cv2.INTER_LINEAR), np.uint8)


def _intrinsics(stream: Any) -> Intrinsics:
    """The intrinsics in one of the SDK's stream profiles."""
    lens = stream.as_video_stream_profile().get_intrinsics()
    return lens.fx, lens.fy, lens.ppx, lens.ppy


def _pixels_at_infinity(pixels: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """The columns and rows (n, 2) at which one stream sees the far background that another sees at `pixels` (n, 2)."""
    rotation = np.reshape(source.get_extrinsics_to(target).rotation, (3, 3), order="F")
    return project(_intrinsics(target), unproject(_intrinsics(source), pixels) @ rotation.T)


def _as_rgb(picture: Any) -> np.ndarray | None:
    """A colour frame of the SDK as RGB (rows, columns, 3), or None if it cannot be decoded."""
    pixel_format = picture.profile.format().name
    data = np.asarray(picture.get_data())
    if pixel_format == "rgb8":
        return data
    if pixel_format == "y16":
        return cv2.cvtColor((data >> 8).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    if pixel_format not in _TO_RGB:
        return None
    channels = data.view(np.uint8).reshape(picture.get_height(), picture.get_width(), -1)
    return cv2.cvtColor(channels, _TO_RGB[pixel_format])


class _LiveDevice:
    """The first RealSense that is plugged in, streaming colour at `resolution` [px], and depth too if `has_depth`."""

    def __init__(self, resolution: tuple[int, int], has_depth: bool) -> None:
        try:
            self._pipeline = realsense.pipeline()
            config = realsense.config()
            if has_depth:
                config.enable_stream(realsense.stream.depth, *resolution, realsense.format.z16, RATE)
            config.enable_stream(realsense.stream.color, *resolution, realsense.format.rgb8, RATE)
            if not config.can_resolve(realsense.pipeline_wrapper(self._pipeline)):
                streams = "depth and colour" if has_depth else "colour"
                raise RuntimeError(f"none gives {streams} at tracker.resolution and {RATE} Hz")
            self.profile = self._pipeline.start(config)
            for sensor in self.profile.get_device().query_sensors():
                if sensor.supports(realsense.option.auto_exposure_priority):  # which lowers the rate in dim light
                    sensor.set_option(realsense.option.auto_exposure_priority, 0)
        except RuntimeError as error:
            remedy = realsense_access_problem() or "Check its USB 3 cable."
            raise InputError(f"Cannot start a RealSense camera ({error}). {remedy}") from None

    def frames(self) -> Any:
        """The SDK's next frame set, or None if none comes in time. Raises `RuntimeError` if it is unplugged."""
        is_read, frames = self._pipeline.try_wait_for_frames(_WAIT_MS)
        return frames if is_read else None

    def close(self) -> None:
        with suppress(RuntimeError):  # it was unplugged
            self._pipeline.stop()


def _delay_of(timestamp: float) -> float:
    """The time [s] since a live frame's `timestamp` [s], which the driver by default maps to the wall clock."""
    return capture_delay(time.time() - timestamp)


class RealSenseDepthCamera:
    """A `DepthCamera` on the first RealSense that is plugged in, at this `resolution` (width, height) [px]."""

    def __init__(self, resolution: tuple[int, int]) -> None:
        self._converter = _Converter()
        self._device = _LiveDevice(resolution, has_depth=True)

    def read(self) -> DepthFrame | None:
        try:
            frames = self._device.frames()
        except RuntimeError:  # it was unplugged
            return None
        frame = None if frames is None else self._converter.frame_of(frames)
        return None if frame is None else replace(frame, time=time.monotonic() - _delay_of(frame.time))

    def close(self) -> None:
        self._device.close()


class RealSenseGreyCamera:
    """A `GreyCamera` on the colour stream of the first RealSense, which reports its own intrinsics."""

    def __init__(self, resolution: tuple[int, int]) -> None:
        self._device = _LiveDevice(resolution, has_depth=False)
        stream = self._device.profile.get_stream(realsense.stream.color)
        self.lens = Lens(_intrinsics(stream), tuple(stream.as_video_stream_profile().get_intrinsics().coeffs))

    def read(self) -> GreyFrame | None:
        frames = self._device.frames()
        if frames is None:
            return None
        frame = frames.get_color_frame()
        grey = np.asarray(cv2.cvtColor(np.asarray(frame.get_data()), cv2.COLOR_RGB2GRAY), np.uint8)
        return GreyFrame(grey, _delay_of(frame.get_timestamp() / 1000))

    def close(self) -> None:
        self._device.close()


def read_recording(path: Path) -> Iterator[DepthFrame]:
    """The frames of a file that the RealSense Viewer or SDK recorded, with the device's own time stamps."""
    config = realsense.config()
    pipeline = realsense.pipeline()
    converter = _Converter()
    try:
        config.enable_device_from_file(str(path), repeat_playback=False)
        # This must come before the start. Until it does, the file plays in real time and drops the frames not yet read.
        config.resolve(realsense.pipeline_wrapper(pipeline)).get_device().as_playback().set_real_time(False)
        pipeline.start(config)
    except RuntimeError:
        raise InputError(f"{path} is not a whole RealSense recording. Give one, or a folder of frames.") from None
    try:
        frame_sets = iter(lambda: pipeline.try_wait_for_frames(2 * _WAIT_MS), None)
        arrived = (converter.frame_of(frames) for _, frames in itertools.takewhile(lambda read: read[0], frame_sets))
        # A depth frame comes again with the colour that arrives after it, which is the nearer in time.
        for _, alike in itertools.groupby(filter(None, arrived), key=lambda frame: frame.time):
            yield list(alike)[-1]
    finally:
        pipeline.stop()
