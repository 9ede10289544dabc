"""A tracker for AprilTags, one of which lies flat on each object.

The camera frame is OpenCV's. The tag's frame has x to the right and y up, as it is printed, and z out of its face.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
import pupil_apriltags
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import transform
from phys2real.geometry.vision import camera_matrix
from phys2real.perception.cameras import open_grey_camera
from phys2real.perception.cell_layout import TagSettings
from phys2real.perception.frames import GreyFrame, Lens
from phys2real.perception.trackers.interface import UNSEEN, Detection

_RETRY_SECONDS = 0.05
_CORNERS = np.array([[-0.5, 0.5], [0.5, 0.5], [0.5, -0.5], [-0.5, -0.5]])  # in the order that OpenCV's solver needs


class _Detector(pupil_apriltags.Detector):
    def __del__(self) -> None:
        """The library frees its families before the detector that uses them, which corrupts the heap."""


@functools.cache
def _detector(family: str) -> _Detector:
    return _Detector(families=family)


def find_tags(picture: NDArray[np.uint8], lens: Lens, settings: TagSettings) -> dict[int | None, Detection]:
    """Detect the cell's tags, and estimate the pose of each by PnP.

    Args:
        picture: A grey image (rows, columns).
        lens: The camera's intrinsics and distortion.
        settings: The tags' family, numbers and size.

    Returns:
        A measurement for each of the cell's numbers. It is `UNSEEN` unless exactly one such tag is in view, since
        either of two prints could be the object's.
    """
    in_view = _detector(settings.family).detect(picture)
    detections: dict[int | None, Detection] = {}
    for number in settings.ids.values() if settings.only_id is None else [settings.only_id]:
        found = [tag for tag in in_view if tag.tag_id == number]
        detections[number] = _tag_pose(found[0].corners, lens, settings.size) if len(found) == 1 else UNSEEN
    return detections


def _tag_pose(detected_corners: Array, lens: Lens, size: float) -> Detection:
    pixels = detected_corners[::-1, None] - 0.5  # OpenCV counts from a pixel's centre, the detector from its corner
    distortion = np.array(lens.distortion) if lens.distortion else np.zeros(4)
    image_points = cv2.undistortPoints(pixels, camera_matrix(lens.intrinsics), distortion)[:, 0]
    corners = size * _CORNERS
    object_points = np.column_stack([corners, np.zeros(4)])
    _, turn, position = cv2.solvePnP(
        object_points, image_points, np.eye(3), np.zeros(4), flags=cv2.SOLVEPNP_IPPE_SQUARE
    )
    if not np.isfinite([turn, position]).all():
        return UNSEEN
    camera_from_tag = transform(position.ravel(), Rotation.from_rotvec(turn.ravel()))
    rays = np.column_stack([image_points, np.ones(4)])
    return Detection(camera_from_tag, rays=rays, corners=corners)


class TagTracker:
    """A `Tracker` of one AprilTag for each of the objects with these `names`.

    One thread reads the camera and another searches the newest image, so no image waits in a queue. Both threads
    survive errors, such as an unplugged camera. No pose arrives meanwhile, and `hint` names the error.
    """

    def __init__(self, settings: TagSettings, names: Sequence[str]) -> None:
        self._names = settings.names_by_id(names)
        self._settings = settings
        self._camera = open_grey_camera(settings)
        self._frame: tuple[float, GreyFrame] | None = None
        self._found: tuple[float, dict[str, Detection]] | None = None
        self._last_polled: tuple[float, dict[str, Detection]] | None = None
        self._has_picture = threading.Event()
        self._is_closed = threading.Event()
        self._failure = ""
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._run_camera, self._run_search)]
        for thread in self._threads:
            thread.start()

    def poll(self) -> dict[str, Detection]:
        found = self._found
        if found is None or found is self._last_polled:
            return {}
        self._last_polled = found
        received_at, detections = found
        age = time.monotonic() - received_at
        return {name: replace(detection, age=age) for name, detection in detections.items()}

    def hint(self, name: str) -> str:
        if self._failure:
            return f"The camera or its tag detector failed ({self._failure}). Check that it is still plugged in."
        number = next(number for number, each in self._names.items() if each == name)
        return f"Check that the camera runs, and sees one whole {self._settings.family} number {number}."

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
            frame = self._camera.read()
            if frame is None:
                self._is_closed.wait(_RETRY_SECONDS)
            # A live sensor has noise. A driver that has hung repeats its last picture exactly.
            elif previous is None or not np.array_equal(frame.picture, previous):
                previous = frame.picture
                self._frame = time.monotonic(), frame
                self._has_picture.set()

    def _search(self) -> None:
        while self._has_picture.wait() and not self._is_closed.is_set():
            self._has_picture.clear()
            assert self._frame is not None
            received_at, frame = self._frame
            tags = find_tags(frame.picture, self._camera.lens, self._settings)
            named = {name: replace(tags[number], delay=frame.delay) for number, name in self._names.items()}
            self._found = received_at, named
            self._failure = ""
