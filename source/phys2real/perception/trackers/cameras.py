"""Grey pictures from a camera, through OpenCV or from a RealSense."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.perception.camera_access import webcam_access_problem
from phys2real.perception.cell_layout import TagSettings

type Picture = NDArray[np.uint8]

_LONGEST_DELAY = 10.0
"""A picture that seems older than this on arrival [s] was stamped by another clock."""


class Shot(NamedTuple):
    """A picture, as it arrives."""

    picture: Picture
    delay: float
    """Seconds since it was captured; 0 if the camera does not say."""


@dataclass(frozen=True)
class Lens:
    """A pinhole camera's model, as OpenCV has it."""

    intrinsics: tuple[float, float, float, float]
    """The focal lengths and the principal point in pixels: fx, fy, cx, cy."""
    distortion: tuple[float, ...] = ()


class OpenCvCamera:
    """Any live camera or stream that OpenCV can open."""

    def __init__(self, settings: TagSettings) -> None:
        assert settings.intrinsics is not None
        self.lens = Lens(settings.intrinsics, settings.distortion)
        source = settings.camera
        width, height = settings.resolution
        if isinstance(source, str) and Path(source).is_file():
            raise InputError(f"tracker.camera is the file {source}. A recording cannot guide an arm; give a camera.")
        self._capture = cv2.VideoCapture(source)
        # Uncompressed, a webcam manages 10 pictures a second at this size. The format must be set before the size.
        self._capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
        self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        shot = self.read()
        if shot is None:
            self.close()
            raise InputError(
                webcam_access_problem(source)
                or "The camera gives no picture. Check tracker.camera, and that no other program is using it."
            )
        rows, columns = shot.picture.shape
        if (columns, rows) != (width, height):
            self.close()
            raise InputError(
                f"The camera gives {columns} x {rows} pixels, not tracker.resolution. "
                "Give a resolution that it has, with the intrinsics for that."
            )

    def read(self) -> Shot | None:
        """Wait for the next picture. None if it fails to come."""
        is_read, picture = self._capture.read()
        if not is_read:
            return None
        captured_at = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000  # Video4Linux gives the monotonic clock's time
        return _shot(picture, time.monotonic() - captured_at)

    def close(self) -> None:
        self._capture.release()


class RealSenseCamera:
    """The colour stream of a RealSense, which knows its own lens."""

    def __init__(self, settings: TagSettings) -> None:
        import pyrealsense2 as realsense

        from phys2real.perception.depth.realsense import keep_frame_rate, start_failure

        try:
            self._pipeline = realsense.pipeline()
            config = realsense.config()
            config.enable_stream(realsense.stream.color, *settings.resolution, realsense.format.bgr8, 30)
            if not config.can_resolve(realsense.pipeline_wrapper(self._pipeline)):
                raise RuntimeError("none gives colour at tracker.resolution and 30 Hz")
            profile = self._pipeline.start(config)
            keep_frame_rate(profile)
        except RuntimeError as error:
            raise start_failure(error) from None
        lens = profile.get_stream(realsense.stream.color).as_video_stream_profile().get_intrinsics()
        self.lens = Lens((lens.fx, lens.fy, lens.ppx, lens.ppy), tuple(lens.coeffs))

    def read(self) -> Shot | None:
        """Wait for the next picture. None if it fails to come."""
        is_read, frames = self._pipeline.try_wait_for_frames(500)
        if not is_read:
            return None
        frame = frames.get_color_frame()
        captured_at = frame.get_timestamp() / 1000  # by default, the driver maps it to this machine's wall clock
        return _shot(np.asarray(frame.get_data()), time.time() - captured_at)

    def close(self) -> None:
        self._pipeline.stop()


def _shot(bgr: np.ndarray, delay: float) -> Shot:
    grey = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), np.uint8)
    return Shot(grey, delay if 0 <= delay <= _LONGEST_DELAY else 0.0)
