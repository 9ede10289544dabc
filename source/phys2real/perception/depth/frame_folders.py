"""Reading a folder of recorded frames, in BOP's layout or in FoundationPose's.

Both have depth/, and optionally rgb/. BOP's scene_camera.json gives each frame's intrinsics and depth scale.
FoundationPose's cam_K.txt gives one camera matrix, its depths are in millimetres, its files are often named by time
stamps, and masks/ shows the object in the first frame.
"""

import logging
import math
import re
import statistics
from bisect import bisect
from collections.abc import Collection, Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import ValidationError

from phys2real.core.errors import InputError
from phys2real.core.files import as_text, first_problem, read_json
from phys2real.geometry.arrays import Array
from phys2real.perception.depth.bop import CAMERA_FILE, ArmInFrame, CameraEntry
from phys2real.perception.depth.frame import MAX_SIDE, DepthFrame, well_formed
from phys2real.perception.depth.view import Mask

MATRIX_FILE = "cam_K.txt"
MOST_OFF_CENTRE = 0.12
"""A principal point that is farther from the middle, as a share of the frame's side, suggests another resolution."""
MOST_ASPECT = 1.5
"""The two focal lengths may differ by this factor. In FoundationPose's own demo data, they differ by 1.3."""
_LEAST_WHOLE_STAMP = 10**9
"""A whole number in a file's name is a time stamp from this size on, and below it a frame's number."""
_USUAL_INTERVAL = 1 / 30
"""Between two frames, for a recording that has only one [s]."""
_REMEDY = f"Give a folder with depth/, and {CAMERA_FILE} as in BOP's layout or {MATRIX_FILE} as in FoundationPose's."
_MATRIX_REMEDY = "Give three rows, in pixels: fx 0 cx, then 0 fy cy, then 0 0 1."
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MATRIX_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_log = logging.getLogger(__name__)

type _Key = tuple[Decimal, ...]
"""The numbers in a file's name. They order the frames, and pair a depth image with its colour and its mask."""


class Recorded(NamedTuple):
    """A frame of a recording."""

    number: int
    frame: DepthFrame
    arm: ArmInFrame | None = None


class Flaw(NamedTuple):
    """What is wrong with one frame of a recording."""

    number: int
    problem: str
    """Its cause and the remedy."""
    is_left_out: bool = True
    """False if the frame is used all the same."""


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
        self.flaws: list[Flaw] = []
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

    def __iter__(self) -> Iterator[Recorded]:
        self.flaws.clear()
        is_first = True
        for number in self._keys:
            try:
                recorded = self._read(number)
            except InputError as error:
                self.flaws.append(Flaw(number, str(error)))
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
                f"Its entry in {self._camera_file} is unusable ({first_problem(error)}). Mend it."
            ) from None
        if not _is_camera_matrix(entry.cam_K):
            raise InputError(f"Its intrinsics, cam_K in {self._camera_file}, are no camera matrix. {_MATRIX_REMEDY}")
        return entry

    def _read(self, number: int) -> Recorded:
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
            self.flaws.append(Flaw(number, f"Only its depth is used: {error}", is_left_out=False))
        fx, _, cx, _, fy, cy, *_ = entry.cam_K
        time = _seconds(key[0]) if len(key) == 1 else float(number)
        metres = depth * (entry.depth_scale / 1000)
        frame = well_formed(DepthFrame(metres, (fx, fy, cx, cy), time, colour))  # type: ignore[arg-type]
        if entry.time is not None:
            frame = replace(frame, time=entry.time)
        if key not in self._entries and not self._has_one_matrix:
            problem = f"It has no entry in {self._camera_file}, so the camera of the other frames is used."
            self.flaws.append(Flaw(number, problem, is_left_out=False))
        if not (entry.joints and entry.pusher and entry.cam_R_w2c and entry.cam_t_w2c):
            return Recorded(number, frame)
        robot_from_camera = np.eye(4)
        robot_from_camera[:3, :3] = np.reshape(entry.cam_R_w2c, (3, 3)).T
        robot_from_camera[:3, 3] = -robot_from_camera[:3, :3] @ entry.cam_t_w2c / 1000
        return Recorded(number, frame, ArmInFrame(robot_from_camera, np.array(entry.joints), entry.pusher))

    def _warn_if_off_centre(self, frame: DepthFrame) -> None:
        rows, columns = frame.depth.shape
        _, _, cx, cy = frame.intrinsics
        if max(abs(cx / columns - 0.5), abs(cy / rows - 0.5)) > MOST_OFF_CENTRE:
            message = (
                "Warning: %s seems to be for frames of about %.0f x %.0f, and these are %d x %d. "
                "Unless they were cropped, the poses are wrong: give the matrix for their resolution."
            )
            _log.warning(message, self._camera_file, 2 * cx, 2 * cy, columns, rows)
