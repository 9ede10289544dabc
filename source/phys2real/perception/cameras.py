"""Opening the camera that a cell file names: a RealSense, a user's own depth camera, or any camera of OpenCV's."""

import time
from pathlib import Path

import cv2
import numpy as np

from phys2real.core import plugins
from phys2real.core.errors import InputError
from phys2real.perception.camera_access import webcam_access_problem
from phys2real.perception.cell_layout import DepthSettings, TagSettings
from phys2real.perception.frames import (
    LONGEST_DELAY,
    DepthCamera,
    DepthFrame,
    GreyCamera,
    GreyFrame,
    Lens,
    capture_delay,
    well_formed,
)


class OpenCvCamera:
    """A `GreyCamera` on any live device or stream that OpenCV can open. The cell file gives its intrinsics."""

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
        frame = self.read()
        if frame is None:
            self.close()
            raise InputError(
                webcam_access_problem(source)
                or "The camera gives no picture. Check tracker.camera, and that no other program is using it."
            )
        rows, columns = frame.picture.shape
        if (columns, rows) != (width, height):
            self.close()
            raise InputError(
                f"The camera gives {columns} x {rows} pixels, not tracker.resolution. "
                "Give a resolution that it has, with the intrinsics for that."
            )

    def read(self) -> GreyFrame | None:
        """Wait for the next image. None if it does not come."""
        is_read, picture = self._capture.read()
        if not is_read:
            return None
        captured_at = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000  # Video4Linux gives the monotonic clock's time
        grey = np.asarray(cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY), np.uint8)
        return GreyFrame(grey, capture_delay(time.monotonic() - captured_at))

    def close(self) -> None:
        self._capture.release()


class _UsersCamera:
    """The depth camera that a user's `module:factory` makes. Any failure in it becomes an `InputError`.

    The factory takes no arguments, and is called in the depth tracker's process.
    """

    def __init__(self, import_path: str) -> None:
        self._name = import_path
        plugins.search_current_folder()
        factory = plugins.load(import_path)
        try:
            self._camera = factory()
        except Exception as error:
            raise self._failure(error) from None

    def read(self) -> DepthFrame | None:
        try:
            frame = self._camera.read()
            frame = None if frame is None else well_formed(frame)
        except InputError:
            raise
        except Exception as error:
            raise self._failure(error) from None
        if frame is not None and not 0 <= time.monotonic() - frame.time <= LONGEST_DELAY:
            raise InputError(f"{self._name} stamps its frames by another clock. Give the time of time.monotonic().")
        return frame

    def close(self) -> None:
        self._camera.close()

    def _failure(self, error: Exception) -> InputError:
        return InputError(f"The camera {self._name} failed: {plugins.describe(error)}. Fix it, or check the device.")


def open_camera(settings: DepthSettings) -> DepthCamera:
    """Start the depth camera."""
    if settings.camera != "realsense":
        return _UsersCamera(settings.camera)
    from phys2real.perception.realsense import RealSenseDepthCamera

    return RealSenseDepthCamera(settings.resolution)


def open_grey_camera(settings: TagSettings) -> GreyCamera:
    """Start the camera that watches an AprilTag."""
    if settings.camera != "realsense":
        return OpenCvCamera(settings)
    from phys2real.perception.realsense import RealSenseGreyCamera

    return RealSenseGreyCamera(settings.resolution)
