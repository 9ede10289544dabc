"""Grey pictures from a camera, through OpenCV or from a RealSense."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from phys2real.errors import InputError
from phys2real.robot.cell import TagSettings

type Picture = NDArray[np.uint8]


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
        self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        picture = self.read()
        if picture is None:
            self.close()
            raise InputError(
                "The camera gives no picture. Check tracker.camera, and that no other program is using it."
            )
        rows, columns = picture.shape
        if (columns, rows) != (width, height):
            self.close()
            raise InputError(
                f"The camera gives {columns} x {rows} pixels, not tracker.resolution. "
                "Give a resolution that it has, with the intrinsics for that."
            )

    def read(self) -> Picture | None:
        """Wait for the next picture. None if it fails to come."""
        is_read, picture = self._capture.read()
        return _grey(picture) if is_read else None

    def close(self) -> None:
        self._capture.release()


class RealSenseCamera:
    """The colour stream of a RealSense, which knows its own lens."""

    def __init__(self, settings: TagSettings) -> None:
        import pyrealsense2 as realsense

        try:
            self._pipeline = realsense.pipeline()
            config = realsense.config()
            config.enable_stream(realsense.stream.color, *settings.resolution, realsense.format.bgr8, 30)
            if not config.can_resolve(realsense.pipeline_wrapper(self._pipeline)):
                raise RuntimeError("none gives colour at tracker.resolution and 30 Hz")
            stream = self._pipeline.start(config).get_stream(realsense.stream.color)
        except RuntimeError as error:
            raise InputError(f"Cannot start a RealSense camera ({error}). Check its USB 3 cable.") from None
        lens = stream.as_video_stream_profile().get_intrinsics()
        self.lens = Lens((lens.fx, lens.fy, lens.ppx, lens.ppy), tuple(lens.coeffs))

    def read(self) -> Picture | None:
        """Wait for the next picture. None if it fails to come."""
        is_read, frames = self._pipeline.try_wait_for_frames(500)
        if not is_read:
            return None
        return _grey(np.asarray(frames.get_color_frame().get_data()))

    def close(self) -> None:
        self._pipeline.stop()


def _grey(bgr: np.ndarray) -> Picture:
    return np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), np.uint8)
