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
    intrinsics: tuple[float, float, float, float]
    """fx, fy, cx, cy in pixels."""
    distortion: tuple[float, ...] = ()


class OpenCvCamera:
    def __init__(self, settings: TagSettings) -> None:
        assert settings.intrinsics is not None
        self.lens, source = Lens(settings.intrinsics, settings.distortion), settings.camera
        if isinstance(source, str) and Path(source).is_file():
            raise InputError(f"tracker.camera is the file {source}. A recording cannot guide an arm; give a camera.")
        self._capture = cv2.VideoCapture(source)
        self._capture.set(cv2.CAP_PROP_FRAME_WIDTH, settings.resolution[0])
        self._capture.set(cv2.CAP_PROP_FRAME_HEIGHT, settings.resolution[1])
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        picture = self.read()
        if picture is None or picture.shape[::-1] != settings.resolution:
            self.close()
            raise InputError(
                "The camera gives no picture. Check tracker.camera, and that no other program is using it."
                if picture is None
                else f"The camera gives {picture.shape[1]} x {picture.shape[0]} pixels, not tracker.resolution. "
                "Give a resolution that it has, with the intrinsics for that."
            )

    def read(self) -> Picture | None:
        """Wait for the next picture. None if it fails to come."""
        is_read, picture = self._capture.read()
        return np.asarray(cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY), np.uint8) if is_read else None

    def close(self) -> None:
        self._capture.release()


class RealSenseCamera:
    def __init__(self, settings: TagSettings) -> None:
        import pyrealsense2 as realsense

        try:
            self._pipeline, config = realsense.pipeline(), realsense.config()
            config.enable_stream(realsense.stream.color, *settings.resolution, realsense.format.bgr8, 30)
            if not config.can_resolve(realsense.pipeline_wrapper(self._pipeline)):
                raise RuntimeError("none gives colour at tracker.resolution and 30 Hz")
            stream = self._pipeline.start(config).get_stream(realsense.stream.color)
        except RuntimeError as error:
            raise InputError(f"Cannot start a RealSense camera ({error}). Check its USB 3 cable.") from None
        lens = stream.as_video_stream_profile().get_intrinsics()
        self.lens = Lens((lens.fx, lens.fy, lens.ppx, lens.ppy), tuple(lens.coeffs))

    def read(self) -> Picture | None:
        is_read, frames = self._pipeline.try_wait_for_frames(500)
        if not is_read:
            return None
        return np.asarray(cv2.cvtColor(np.asarray(frames.get_color_frame().get_data()), cv2.COLOR_BGR2GRAY), np.uint8)

    def close(self) -> None:
        self._pipeline.stop()
