"""Grey pictures from a camera, through OpenCV or from a RealSense.

An AprilTag on the object, seen by a camera.

The camera's frame is OpenCV's. The tag's has x to the right and y up, as it is printed, and z out of its face.
"""

import functools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pupil_apriltags
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.transforms import transform
from phys2real.perception.camera_access import webcam_access_problem
from phys2real.perception.cell_layout import TagSettings
from phys2real.perception.trackers.interface import UNSEEN, Sighting

type Picture = NDArray[np.uint8]

_LONGEST_DELAY = 10.0
"""A picture that seems older than this on arrival [s] was stamped by another clock."""


class GreyFrame(NamedTuple):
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

    def read(self) -> GreyFrame | None:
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

        from phys2real.perception.realsense import keep_frame_rate, start_failure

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

    def read(self) -> GreyFrame | None:
        """Wait for the next picture. None if it fails to come."""
        is_read, frames = self._pipeline.try_wait_for_frames(500)
        if not is_read:
            return None
        frame = frames.get_color_frame()
        captured_at = frame.get_timestamp() / 1000  # by default, the driver maps it to this machine's wall clock
        return _shot(np.asarray(frame.get_data()), time.time() - captured_at)

    def close(self) -> None:
        self._pipeline.stop()


def _shot(bgr: np.ndarray, delay: float) -> GreyFrame:
    grey = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), np.uint8)
    return GreyFrame(grey, delay if 0 <= delay <= _LONGEST_DELAY else 0.0)


_RETRY_SECONDS = 0.05
_CORNERS = np.array([[-0.5, 0.5], [0.5, 0.5], [0.5, -0.5], [-0.5, -0.5]])  # in the order that OpenCV's solver needs


class _Detector(pupil_apriltags.Detector):
    def __del__(self) -> None:
        """The library frees its families before the detector that uses them, which corrupts the heap."""


@functools.cache
def _detector(family: str) -> _Detector:
    return _Detector(families=family)


def find_tag(picture: Picture, lens: Lens, settings: TagSettings) -> Sighting:
    """The sighting of the cell's tag in a grey picture, or `UNSEEN`."""
    found = [tag for tag in _detector(settings.family).detect(picture) if tag.tag_id == settings.tag]
    if len(found) != 1:  # with two prints of the tag in view, either could be the object's
        return UNSEEN
    fx, fy, cx, cy = lens.intrinsics
    pixels = found[0].corners[::-1, None] - 0.5  # OpenCV counts from a pixel's centre, the detector from its corner
    camera_matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1.0]])
    distortion = np.array(lens.distortion) if lens.distortion else np.zeros(4)
    image_points = cv2.undistortPoints(pixels, camera_matrix, distortion)[:, 0]
    corners = settings.size * _CORNERS
    object_points = np.column_stack([corners, np.zeros(4)])
    _, turn, position = cv2.solvePnP(
        object_points, image_points, np.eye(3), np.zeros(4), flags=cv2.SOLVEPNP_IPPE_SQUARE
    )
    if not np.isfinite([turn, position]).all():
        return UNSEEN
    camera_from_tag = transform(position.ravel(), Rotation.from_rotvec(turn.ravel()))
    rays = np.column_stack([image_points, np.ones(4)])
    return Sighting(camera_from_tag, rays=rays, corners=corners)


class TagTracker:
    """A `Tracker` of one tag. One thread takes pictures and another searches the newest, so none waits in a queue.

    Neither thread ends at an error, such as that of an unplugged camera. No pose comes meanwhile, and `hint` names it.
    """

    def __init__(self, settings: TagSettings) -> None:
        self._settings = settings
        self._camera = RealSenseCamera(settings) if settings.camera == "realsense" else OpenCvCamera(settings)
        self._shot: tuple[float, GreyFrame] | None = None
        self._found: tuple[float, Sighting] | None = None
        self._last_polled: tuple[float, Sighting] | None = None
        self._has_picture = threading.Event()
        self._is_closed = threading.Event()
        self._failure = ""
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._run_camera, self._run_search)]
        for thread in self._threads:
            thread.start()

    def poll(self) -> Sighting | None:
        found = self._found
        if found is None or found is self._last_polled:
            return None
        self._last_polled = found
        received_at, sighting = found
        return replace(sighting, age=time.monotonic() - received_at)

    def hint(self) -> str:
        if self._failure:
            return f"The camera or its tag detector failed ({self._failure}). Check that it is still plugged in."
        return f"Check that the camera runs, and sees one whole {self._settings.family} number {self._settings.tag}."

    def close(self) -> None:
        self._is_closed.set()
        self._has_picture.set()
        for thread in self._threads:
            thread.join(timeout=1.0)

    def _run_camera(self) -> None:
        self._keep_doing(self._take)
        with suppress(RuntimeError, cv2.error):  # it was unplugged
            self._camera.close()

    def _run_search(self) -> None:
        self._keep_doing(self._search)

    def _keep_doing(self, work: Callable[[], None]) -> None:
        """Run `work` until the tracker is closed, and begin it again after any error."""
        while not self._is_closed.is_set():
            try:
                work()
            except Exception as error:
                self._failure = f"{type(error).__name__}: {error}".partition("\n")[0]
                self._is_closed.wait(_RETRY_SECONDS)

    def _take(self) -> None:
        previous = None
        while not self._is_closed.is_set():
            shot = self._camera.read()
            if shot is None:
                self._is_closed.wait(_RETRY_SECONDS)
            # A live sensor has noise. A driver that has hung repeats its last picture exactly.
            elif previous is None or not np.array_equal(shot.picture, previous):
                previous = shot.picture
                self._shot = time.monotonic(), shot
                self._has_picture.set()

    def _search(self) -> None:
        while self._has_picture.wait() and not self._is_closed.is_set():
            self._has_picture.clear()
            assert self._shot is not None
            received_at, shot = self._shot
            sighting = find_tag(shot.picture, self._camera.lens, self._settings)
            self._found = received_at, replace(sighting, delay=shot.delay)
            self._failure = ""
