"""Folders of recorded depth frames: writing them in BOP's layout, and reading BOP's and FoundationPose's.

Both layouts have depth/, and optionally rgb/. BOP's scene_camera.json gives each frame's intrinsics and depth scale.
FoundationPose's cam_K.txt gives one camera matrix, its depths are in millimetres, and masks/ may show the object in the
first frame.

Images are ordered and paired by the numbers in their names, which may be time stamps. Time stamps need not be equal: a
depth image gets the nearest colour image or mask, within half the interval between frames.
"""

import logging
import math
import queue
import re
import shutil
import statistics
import threading
from bisect import bisect
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import as_text, first_problem, read_json, reserved_space, write_whole
from phys2real.geometry.arrays import Array
from phys2real.geometry.boxes import MAX_BOXES
from phys2real.geometry.vision import camera_matrix, intrinsics_of
from phys2real.objects.fr3 import fr3_posture
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.view import Mask
from phys2real.perception.frames import MAX_SIDE, DepthFrame, well_formed

_log = logging.getLogger(__name__)


CAMERA_FILE = "scene_camera.json"
MAX_RECORDED = 20_000
"""A recording ends after this many frames, which keeps its camera file small enough to be read."""
DEPTH_SCALE = 0.1
"""The unit of recorded depths [mm]."""
KEPT_FREE_SHARE = 0.01
KEPT_FREE_BYTES = (4 * 2**20, 200 * 2**20)
"""A recording leaves `KEPT_FREE_SHARE` of the disk free for the trials' logs, within these bounds."""
_RESERVE_BYTES = 2 * 2**20
"""A quota does not show in the free space, so a recording reserves this much, and frees it for the logs at its end."""
_BACKLOG = 60
_LISTING_END = b"\n}\n"

type Nine = Annotated[list[FiniteFloat], Field(min_length=9, max_length=9)]
type Twelve = Annotated[list[FiniteFloat], Field(min_length=12, max_length=12)]


class CameraEntry(BaseModel):
    """One frame's entry in scene_camera.json. Other fields are ignored.

    `time`, `pusher` and `posture` are additions to BOP's format, with which `track` masks out the arm. An FR3's
    `joints` may stand for its posture. BOP's world frame is the robot's base frame.
    """

    cam_K: Nine
    depth_scale: float = Field(1.0, gt=0, lt=1e6)
    cam_R_w2c: Nine | None = None
    cam_t_w2c: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    time: FiniteFloat | None = None
    joints: Annotated[list[FiniteFloat], Field(min_length=7, max_length=7)] | None = None
    posture: Annotated[list[Twelve], Field(min_length=1, max_length=MAX_BOXES + 1)] | None = None
    pusher: Pusher | None = None


class ArmInFrame(NamedTuple):
    """The camera's pose (4, 4) in the base frame, the arm's posture and the pusher at a frame's capture."""

    robot_from_camera: Array
    posture: Array
    pusher: Pusher


class BopWriter:
    """Writes frames into a new folder on a background thread, and drops those that it cannot keep up with.

    Each frame is listed as soon as its images are written, so the folder can be read after a kill or a failed write.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offered = 0
        self._written = 0
        self._waiting: queue.Queue[tuple[DepthFrame, ArmInFrame] | None] = queue.Queue()
        self._ended_by: str | None = None
        """Why the recording has ended early, and the remedy."""
        self._thread = threading.Thread(target=self._record, daemon=True)
        self._thread.start()

    def add(self, frame: DepthFrame, arm: ArmInFrame) -> None:
        """Queue the next frame. This never blocks."""
        self._offered += 1
        if self._ended_by is None and self._waiting.qsize() < _BACKLOG:
            self._waiting.put((frame, arm))

    def close(self) -> str | None:
        """Finish writing. If frames are missing, return a line for the user that says how many and why."""
        self._waiting.put(None)
        self._thread.join()
        if self._written == self._offered:
            return None
        cause = self._ended_by or "the disk was too slow for the others. Record to a faster one"
        if not self._written:
            return f"No frames were recorded: {cause}."
        first = "first " * (self._ended_by is not None)
        return f"{self._folder.name} holds only the {first}{self._written} of {self._offered} frames: {cause}."

    def _record(self) -> None:
        try:
            self._ended_by = self._write_all()
        except OSError as error:
            self._ended_by = f"writing failed ({error.strerror}). Check the disk, and its free space"
            for picture in self._folder.glob(f"*/{self._written:06d}.*"):
                with suppress(OSError):
                    picture.unlink()
        if not self._written:
            for folder in (self._folder / "depth", self._folder / "rgb", self._folder):
                with suppress(OSError):  # only an empty folder can be removed
                    folder.rmdir()

    def _write_all(self) -> str | None:
        """Write frames until `close`. If it ends sooner, return the cause and the remedy."""
        for name in ("depth", "rgb"):
            (self._folder / name).mkdir(parents=True)
        with ExitStack() as reserve:
            while (waiting := self._waiting.get()) is not None:
                disk = shutil.disk_usage(self._folder)
                if disk.total and disk.free < np.clip(KEPT_FREE_SHARE * disk.total, *KEPT_FREE_BYTES):
                    return "the disk is nearly full, and the rest of it is kept for the logs. Free some space"
                if self._written == MAX_RECORDED:
                    return "one recording can hold no more. Record shorter trials"
                if not self._written:
                    reserve.enter_context(reserved_space(self._folder, _RESERVE_BYTES))
                self._write(*waiting)
        return None

    def _write(self, frame: DepthFrame, arm: ArmInFrame) -> None:
        number = self._written
        depth = np.rint(frame.depth * (1000 / DEPTH_SCALE))
        depth[depth >= 2**16] = 0
        pictures: dict[str, Any] = {f"depth/{number:06d}.png": depth.astype(np.uint16)}
        if frame.colour is not None:
            pictures[f"rgb/{number:06d}.jpg"] = frame.colour[..., ::-1]
        for name, picture in pictures.items():
            write_whole(self._folder / name, cv2.imencode(Path(name).suffix, picture)[1].tobytes())
        camera_from_robot = np.linalg.inv(arm.robot_from_camera).round(7)
        entry = CameraEntry(
            cam_K=camera_matrix(frame.intrinsics).ravel().tolist(),
            depth_scale=DEPTH_SCALE,
            cam_R_w2c=camera_from_robot[:3, :3].ravel().tolist(),
            cam_t_w2c=(1000 * camera_from_robot[:3, 3]).round(4).tolist(),
            time=round(frame.time, 4),
            posture=arm.posture.reshape(-1, 12).round(5).tolist(),
            pusher=arm.pusher,
        )
        self._list(f'"{number}": {entry.model_dump_json(exclude_none=True)}'.encode())
        self._written += 1

    def _list(self, line: bytes) -> None:
        """Add a line to the camera file. BOP's own tools take every key for a frame, so it holds no format version.

        Writing all of it for each frame would be too slow. It first grows by blanks, which JSON ignores, so a full
        disk leaves it valid; the line then takes their place in one write.
        """
        path = self._folder / CAMERA_FILE
        if not self._written:
            write_whole(path, b"{\n" + line + _LISTING_END)
            return
        addition = b",\n" + line
        with path.open("ab") as file:
            end = file.tell()
            file.write(b" " * len(addition))
        with path.open("r+b") as file:
            file.seek(end - len(_LISTING_END))
            file.write(addition + _LISTING_END)


MATRIX_FILE = "cam_K.txt"
MOST_OFF_CENTRE = 0.12
"""A principal point farther from the centre than this fraction of the frame suggests a matrix for another resolution.
"""
MOST_ASPECT = 1.5
"""The two focal lengths may differ by this factor. In FoundationPose's own demo data, they differ by 1.3."""
_LEAST_WHOLE_STAMP = 10**9
"""A whole number in a file's name is a time stamp if it is at least this, and otherwise a frame number."""
_USUAL_INTERVAL = 1 / 30
"""The interval between frames that is assumed for a recording of a single frame [s]."""
_REMEDY = f"Give a folder with depth/, and {CAMERA_FILE} as in BOP's layout or {MATRIX_FILE} as in FoundationPose's."
_MATRIX_REMEDY = "Give three rows, in pixels: fx 0 cx, then 0 fy cy, then 0 0 1."
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MATRIX_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")

type _Key = tuple[Decimal, ...]
"""The numbers in a file's name. They order the frames, and pair a depth image with its colour and its mask."""


class RecordedFrame(NamedTuple):
    """One frame of a recording, with its number, and the arm's state if that was recorded."""

    number: int
    frame: DepthFrame
    arm: ArmInFrame | None = None


class FrameProblem(NamedTuple):
    """What is wrong with one frame of a recording."""

    number: int
    problem: str
    """The cause and the remedy, as a message."""
    is_left_out: bool = True
    """False if the frame is used despite the problem."""


def _child(folder: Path, name: str) -> Path:
    """The entry of this name in any letter case."""
    return next((path for path in sorted(folder.iterdir()) if path.name.lower() == name.lower()), folder / name)


def _pictures(folder: Path) -> dict[_Key, Path]:
    """The images in a folder. Beside those that are named by a bare number, others such as a preview do not count."""
    paths = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in _PICTURE_SUFFIXES]
    numbered = [path for path in paths if _NUMBER.fullmatch(path.stem)]
    pictures: dict[_Key, Path] = {}
    for path in numbered or [path for path in paths if _NUMBER.search(path.stem)] or paths:
        other = pictures.setdefault(tuple(map(Decimal, _NUMBER.findall(path.stem))), path)
        if other != path:
            raise InputError(f"{other} and {path.name} are the same frame by their names. Remove or rename one.")
    return pictures


def _read_picture(path: Path, mode: str | None = None) -> Array:
    """Its pixels, converted to Pillow's `mode` if one is given."""
    try:
        with Image.open(path, formats=("PNG", "JPEG", "TIFF")) as image:
            if max(image.size) > MAX_SIDE:
                raise InputError(f"{path} is more than {MAX_SIDE} pixels wide or high. Give smaller frames.")
            return np.asarray(image if mode is None else image.convert(mode))
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"{path} is not a whole image. Remove it, or copy it again.") from None


def _is_camera_matrix(matrix: list[float]) -> bool:
    """Whether these are the nine numbers of a pinhole camera's matrix, by rows. Its skew must be negligible."""
    if len(matrix) != 9 or not all(map(math.isfinite, matrix)):
        return False
    fx, skew, _, below_fx, fy, _, *last_row = matrix
    has_focal_lengths = fx > 0 and 1 / MOST_ASPECT < fy / fx < MOST_ASPECT
    return has_focal_lengths and abs(skew) < 0.005 * fx and np.allclose([below_fx, *last_row], [0, 0, 0, 1], atol=1e-6)


def read_camera_matrix(path: Path) -> list[float]:
    """The nine numbers, by rows, of a text file as `numpy.savetxt` writes a matrix, or as people type or paste one."""
    try:
        with path.open("rb") as file:
            text = as_text(file.read(2**16)).replace("\N{MINUS SIGN}", "-")
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). {_MATRIX_REMEDY}") from None
    text = "\n".join(line.partition("#")[0] for line in text.splitlines())
    # A comma may part two numbers or be a decimal mark. At most one reading has nine, with the zeros in their places.
    counts = []
    for reading in (re.sub(r"(?<=\d),(?=\d)", ".", text), text):
        words = re.split(r"[\s,;:=\[\]()\"']+", reading)
        matrix = [float(word) for word in words if _MATRIX_NUMBER.fullmatch(word)]
        if _is_camera_matrix(matrix):
            return matrix
        counts.append(len(matrix))
    cause = "its numbers are out of place" if 9 in counts else f"it holds {counts[-1]} numbers, not 9"
    raise InputError(f"{path} is no camera matrix: {cause}. {_MATRIX_REMEDY}")


def _seconds(number: Decimal) -> float:
    """The time of a frame with this number: a Unix time stamp in s, ms, µs or ns, or else a count of seconds."""
    digits = number.adjusted() + 1
    return float(number.scaleb(10 - digits) if digits in (13, 16, 19) else number)


def _time_stamps(keys: Collection[_Key]) -> list[Decimal]:
    """The keys' numbers in order if they are time stamps, by their size or their decimals. Otherwise it is empty."""
    if any(len(key) != 1 for key in keys):
        return []
    numbers = sorted(key[0] for key in keys)
    return numbers if any(number >= _LEAST_WHOLE_STAMP or number != int(number) for number in numbers) else []


def _by_depth_frame(pictures: dict[_Key, Path], depths: Collection[_Key]) -> dict[_Key, Path]:
    """The pictures under the keys of their depth images, where the two are named by time stamps that differ a little.

    A depth image gets the nearest picture, if that is less than half a frame's interval away, at the higher of the two
    rates. Pictures with frame numbers, or with the depth images' own time stamps, keep their keys.
    """
    stamps = _time_stamps(pictures)
    depth_stamps = _time_stamps(depths)
    if not stamps or not depth_stamps:
        return pictures
    intervals = [
        statistics.median(_seconds(later) - _seconds(earlier) for earlier, later in pairwise(stream))
        for stream in (stamps, depth_stamps)
        if len(stream) > 1
    ]
    reach = min(intervals, default=_USUAL_INTERVAL) / 2
    times = [_seconds(stamp) for stamp in stamps]
    pairs = {}
    for stamp in depth_stamps:
        time = _seconds(stamp)
        after = bisect(times, time)
        neighbours = range(max(after - 1, 0), min(after + 1, len(times)))
        gap, nearest = min((abs(times[index] - time), index) for index in neighbours)
        if gap < reach:
            pairs[stamp] = stamps[nearest]
    if all(stamp == nearest for stamp, nearest in pairs.items()):
        return pictures
    return {(stamp,): pictures[nearest,] for stamp, nearest in pairs.items()}


class FrameFolder:
    """The frames of a folder, in the order of the numbers in their names. Each is read when its turn comes.

    A frame's number is its file's name if all names are whole numbers, and otherwise its place in that order, from 0.
    A frame that cannot be read is left out, and added to `flaws`.
    """

    def __init__(self, folder: Path) -> None:
        self.flaws: list[FrameProblem] = []
        self._folder = folder
        self._depths = _pictures(_child(folder, "depth"))
        self._colours = _by_depth_frame(_pictures(_child(folder, "rgb")), self._depths)
        self._camera_file = _child(folder, CAMERA_FILE)
        self._entries: dict[_Key, Any] = {}
        self._shared_entry: CameraEntry | None = None
        """The camera of the frames that have no entry of their own."""
        self._has_one_matrix = not self._camera_file.exists() and _child(folder, MATRIX_FILE).exists()
        if self._has_one_matrix:
            self._camera_file = _child(folder, MATRIX_FILE)
            self._shared_entry = CameraEntry(cam_K=read_camera_matrix(self._camera_file))
        else:
            self._read_entries()
        if not self._depths:
            raise InputError(f"{folder} has no depth image. {_REMEDY}")
        if self._colours and not self._colours.keys() & (self._depths.keys() | self._entries.keys()):
            _log.warning(
                "Warning: no image in rgb/ has the number or the time of one in depth/, so only the depth is used."
            )
            self._colours = {}
        keys = sorted(self._depths.keys() | self._entries.keys() | self._colours.keys())
        are_whole = all(len(key) == 1 and key[0] == int(key[0]) for key in keys)
        self._keys = {int(key[0]) if are_whole else index: key for index, key in enumerate(keys)}

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[RecordedFrame]:
        self.flaws.clear()
        is_first = True
        for number in self._keys:
            try:
                recorded = self._read(number)
            except InputError as error:
                self.flaws.append(FrameProblem(number, str(error)))
                continue
            if is_first and self._has_one_matrix:
                self._warn_if_off_centre(recorded.frame)
            is_first = False
            yield recorded

    def first_mask(self) -> Mask | None:
        """The pixels (rows, columns) of the object in the first frame, if masks/ has them."""
        masks = _by_depth_frame(_pictures(_child(self._folder, "masks")), self._depths)
        path = masks.get(next(iter(self._keys.values())))
        if path is None:
            return None
        try:
            levels = _read_picture(path)
        except InputError as error:
            _log.warning("Warning: the mask is not used. %s", error)
            return None
        levels = levels[..., : 3 if levels.shape[2] > 2 else 1].max(axis=2) if levels.ndim == 3 else levels
        return levels > levels.max() / 2

    def _read_entries(self) -> None:
        for name, entry in read_json(self._camera_file, _REMEDY).items():
            if _NUMBER.fullmatch(name.strip()) and self._entries.setdefault((Decimal(name),), entry) is not entry:
                raise InputError(f"{self._camera_file} has two entries for frame {name}. Remove one.")
        if not self._entries:
            raise InputError(f"{self._camera_file} has no entry under a frame's number. {_REMEDY}")
        if self._depths.keys() - self._entries.keys():
            try:
                cameras = {(*each.cam_K, each.depth_scale) for each in map(self._entry_of, self._entries)}
            except InputError:
                return
            if len(cameras) == 1:
                *matrix, depth_scale = cameras.pop()
                self._shared_entry = CameraEntry(cam_K=matrix, depth_scale=depth_scale)

    def _entry_of(self, key: _Key) -> CameraEntry:
        if key not in self._entries:
            if self._shared_entry is None:
                raise InputError(f"It has no entry in {self._camera_file}. Add one.")
            return self._shared_entry
        try:
            entry = CameraEntry.model_validate(self._entries[key])
        except ValidationError as error:
            raise InputError(
                f"Its entry in {self._camera_file} is unusable ({first_problem(error)}). Fix it."
            ) from None
        if not _is_camera_matrix(entry.cam_K):
            raise InputError(f"Its intrinsics, cam_K in {self._camera_file}, are no camera matrix. {_MATRIX_REMEDY}")
        return entry

    def _read(self, number: int) -> RecordedFrame:
        key = self._keys[number]
        if key not in self._depths:
            raise InputError(f"Its depth image is missing from {_child(self._folder, 'depth')}. Copy it again.")
        entry = self._entry_of(key)
        path = self._depths[key]
        depth = _read_picture(path)
        if depth.itemsize == 1:
            raise InputError(f"{path} is not a 16-bit depth image. Give the depths themselves, not a picture of them.")
        colour = None
        try:
            colour = _read_picture(self._colours[key], "RGB") if key in self._colours else None
        except InputError as error:
            self.flaws.append(FrameProblem(number, f"Only its depth is used: {error}", is_left_out=False))
        time = _seconds(key[0]) if len(key) == 1 else float(number)
        metres = depth * (entry.depth_scale / 1000)
        frame = well_formed(DepthFrame(metres, intrinsics_of(entry.cam_K), time, colour))  # type: ignore[arg-type]
        if entry.time is not None:
            frame = replace(frame, time=entry.time)
        if key not in self._entries and not self._has_one_matrix:
            problem = f"It has no entry in {self._camera_file}, so the camera of the other frames is used."
            self.flaws.append(FrameProblem(number, problem, is_left_out=False))
        if not ((entry.posture or entry.joints) and entry.pusher and entry.cam_R_w2c and entry.cam_t_w2c):
            return RecordedFrame(number, frame)
        robot_from_camera = np.eye(4)
        robot_from_camera[:3, :3] = np.reshape(entry.cam_R_w2c, (3, 3)).T
        robot_from_camera[:3, 3] = -robot_from_camera[:3, :3] @ entry.cam_t_w2c / 1000
        if entry.posture is None:
            posture = fr3_posture(np.array(entry.joints), entry.pusher.length)
        else:
            posture = np.reshape(entry.posture, (-1, 3, 4))
        return RecordedFrame(number, frame, ArmInFrame(robot_from_camera, posture, entry.pusher))

    def _warn_if_off_centre(self, frame: DepthFrame) -> None:
        rows, columns = frame.depth.shape
        _, _, cx, cy = frame.intrinsics
        if max(abs(cx / columns - 0.5), abs(cy / rows - 0.5)) > MOST_OFF_CENTRE:
            message = (
                "Warning: %s seems to be for frames of about %.0f x %.0f, and these are %d x %d. "
                "Unless they were cropped, the poses are wrong: give the matrix for their resolution."
            )
            _log.warning(message, self._camera_file, 2 * cx, 2 * cy, columns, rows)
