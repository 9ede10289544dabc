"""Depth frames from a RealSense, live or recorded. The depth is aligned with the colour, in that camera's frame."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyrealsense2 as realsense

from phys2real.errors import InputError
from phys2real.robot.depth.frame import DepthFrame

RATE = 30
_WAIT_MS = 500
_LONGEST_DELAY = 10.0
"""A frame that seems older than this on arrival [s] was stamped by another clock."""


def _as_frame(frames: Any, align: Any) -> DepthFrame | None:
    """A frame set as a `DepthFrame` with the device's own time, or None if it holds no depth."""
    if not frames.get_depth_frame():
        return None
    colour = None
    if picture := frames.get_color_frame():
        formats = {realsense.format.rgb8: 1, realsense.format.bgr8: -1}
        if picture.profile.format() in formats:
            colour = np.array(picture.get_data())[..., :: formats[picture.profile.format()]]
        frames = align.process(frames)
    depth = frames.get_depth_frame()
    lens = depth.profile.as_video_stream_profile().get_intrinsics()
    metres = np.asarray(depth.get_data()) * np.float32(depth.get_units())
    return DepthFrame(metres, (lens.fx, lens.fy, lens.ppx, lens.ppy), depth.get_timestamp() / 1000, colour)


class RealSense:
    """A `DepthCamera`: the first RealSense that is plugged in."""

    def __init__(self, resolution: tuple[int, int]) -> None:
        self._align = realsense.align(realsense.stream.color)
        try:
            self._pipeline = realsense.pipeline()
            config = realsense.config()
            config.enable_stream(realsense.stream.depth, *resolution, realsense.format.z16, RATE)
            config.enable_stream(realsense.stream.color, *resolution, realsense.format.rgb8, RATE)
            if not config.can_resolve(realsense.pipeline_wrapper(self._pipeline)):
                raise RuntimeError(f"none gives depth and colour at tracker.resolution and {RATE} Hz")
            keep_frame_rate(self._pipeline.start(config))
        except RuntimeError as error:
            raise InputError(f"Cannot start a RealSense camera ({error}). Check its USB 3 cable.") from None

    def read(self) -> DepthFrame | None:
        try:
            is_read, frames = self._pipeline.try_wait_for_frames(_WAIT_MS)
        except RuntimeError:  # it was unplugged
            return None
        frame = _as_frame(frames, self._align) if is_read else None
        if frame is None:
            return None
        delay = time.time() - frame.time  # by default, the driver maps its clock to this machine's wall clock
        return replace(frame, time=time.monotonic() - (delay if 0 <= delay <= _LONGEST_DELAY else 0.0))

    def close(self) -> None:
        self._pipeline.stop()


def keep_frame_rate(profile: Any) -> None:
    """Stop a started device from lowering its frame rate in dim light."""
    for sensor in profile.get_device().query_sensors():
        if sensor.supports(realsense.option.auto_exposure_priority):
            sensor.set_option(realsense.option.auto_exposure_priority, 0)


def read_recording(path: Path) -> Iterator[DepthFrame]:
    """Each frame of a file that the RealSense Viewer or SDK recorded."""
    config = realsense.config()
    pipeline = realsense.pipeline()
    align = realsense.align(realsense.stream.color)
    try:
        config.enable_device_from_file(str(path), repeat_playback=False)
        playback = pipeline.start(config).get_device().as_playback()
        playback.set_real_time(False)
    except RuntimeError:
        raise InputError(
            f"{path} is not a whole RealSense recording. Give one, or a folder of frames in BOP's layout."
        ) from None
    try:
        frame_sets = iter(lambda: pipeline.try_wait_for_frames(2 * _WAIT_MS), None)
        arrived = (_as_frame(frames, align) for _, frames in itertools.takewhile(lambda read: read[0], frame_sets))
        # A depth frame comes again with the colour that arrives after it, which is the nearer in time.
        for _, alike in itertools.groupby(filter(None, arrived), key=lambda frame: frame.time):
            yield list(alike)[-1]
    finally:
        pipeline.stop()
