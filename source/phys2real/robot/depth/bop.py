"""Folders of frames in the layout of the BOP datasets: depth/, rgb/ and scene_camera.json."""

import logging
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from phys2real.errors import InputError
from phys2real.files import first_problem, read_json, write_whole
from phys2real.geometry.arrays import Array
from phys2real.objects.pusher import Pusher
from phys2real.robot.depth.frame import MAX_SIDE, DepthFrame, well_formed

CAMERA_FILE = "scene_camera.json"
MAX_RECORDED = 20_000
"""A recording ends after this many frames, and its camera file stays within the size that can be read."""
DEPTH_SCALE = 0.1
"""Recorded depths are in this many millimetres."""
_REMEDY = f"Give a folder in BOP's layout, with depth/ and {CAMERA_FILE}, such as a deployment's frames-001."
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_BACKLOG = 60
_LISTING_EVERY = 300
_log = logging.getLogger(__name__)

type Nine = Annotated[list[FiniteFloat], Field(min_length=9, max_length=9)]


class _Entry(BaseModel):
    """One frame in the camera file. `time`, `joints` and `pusher` are our own additions. Other fields are ignored."""

    cam_K: Nine
    depth_scale: float = Field(1.0, gt=0, lt=1e6)
    cam_R_w2c: Nine | None = None
    cam_t_w2c: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    time: FiniteFloat | None = None
    joints: Annotated[list[FiniteFloat], Field(min_length=7, max_length=7)] | None = None
    pusher: Pusher | None = None


class ArmInFrame(NamedTuple):
    """Where the arm was when a frame was captured."""

    robot_from_camera: Array
    joints: Array
    pusher: Pusher


class Recorded(NamedTuple):
    """A frame of a recording."""

    number: int
    frame: DepthFrame
    arm: ArmInFrame | None = None


def _child(folder: Path, name: str) -> Path:
    """The entry of this name in any letter case."""
    return next((path for path in sorted(folder.iterdir()) if path.name.lower() == name), folder / name)


def _numbered_pictures(folder: Path) -> dict[int, Path]:
    pictures: dict[int, Path] = {}
    for path in sorted(folder.glob("*")):
        if path.stem.isdecimal() and path.suffix.lower() in _PICTURE_SUFFIXES:
            other = pictures.setdefault(int(path.stem), path)
            if other != path:
                raise InputError(f"{other} and {path.name} are both frame {int(path.stem)}. Remove one.")
    return pictures


def _read_picture(path: Path, is_depth: bool) -> Array:
    try:
        with Image.open(path, formats=("PNG", "JPEG", "TIFF")) as image:
            if max(image.size) > MAX_SIDE:
                raise InputError(f"{path} is more than {MAX_SIDE} pixels wide or high. Give smaller frames.")
            if is_depth and not image.mode.startswith(("I", "F")):
                raise InputError(
                    f"{path} is not a 16-bit depth image. Give the depths themselves, not a picture of them."
                )
            return np.asarray(image if is_depth else image.convert("RGB"))
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError):
        raise InputError(f"{path} is not a whole image. Remove it, or copy it again.") from None


class BopScene:
    """The frames of a folder, in the order of their numbers. Each is read when its turn comes."""

    def __init__(self, folder: Path) -> None:
        self._camera_file = _child(folder, CAMERA_FILE)
        entries = read_json(self._camera_file, _REMEDY)
        self._entries = {int(key): entry for key, entry in entries.items() if key.isdecimal() and len(key) < 20}
        self._depths = _numbered_pictures(_child(folder, "depth"))
        self._colours = _numbered_pictures(_child(folder, "rgb"))
        self.numbers = sorted(self._entries.keys() & self._depths.keys())
        if not self.numbers:
            raise InputError(f"{folder} has no depth image with an entry in {CAMERA_FILE}. {_REMEDY}")
        if unpaired := sorted(self._entries.keys() ^ self._depths.keys()):
            message = "Warning: %d frame(s) lack a depth image or an entry in %s, and are left out; the first is %d."
            _log.warning(message, len(unpaired), CAMERA_FILE, unpaired[0])

    def __iter__(self) -> Iterator[Recorded]:
        return map(self._read, self.numbers)

    def _read(self, number: int) -> Recorded:
        try:
            entry = _Entry.model_validate(self._entries[number])
        except ValidationError as error:
            raise InputError(
                f"Frame {number} in {self._camera_file} is unusable ({first_problem(error)}). Mend it."
            ) from None
        depth = _read_picture(self._depths[number], is_depth=True) * (entry.depth_scale / 1000)
        colour = _read_picture(self._colours[number], is_depth=False) if number in self._colours else None
        fx, _, cx, _, fy, cy, *_ = entry.cam_K
        time = float(number) if entry.time is None else entry.time
        try:
            frame = well_formed(DepthFrame(depth, (fx, fy, cx, cy), time, colour))  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f"Frame {number} is unusable. {error}") from None
        if not (entry.joints and entry.pusher and entry.cam_R_w2c and entry.cam_t_w2c):
            return Recorded(number, frame)
        robot_from_camera = np.eye(4)
        robot_from_camera[:3, :3] = np.reshape(entry.cam_R_w2c, (3, 3)).T
        robot_from_camera[:3, 3] = -robot_from_camera[:3, :3] @ entry.cam_t_w2c / 1000
        return Recorded(number, frame, ArmInFrame(robot_from_camera, np.array(entry.joints), entry.pusher))


class BopWriter:
    """Writes frames into a new folder from a thread of its own. Those that it cannot keep up with are dropped."""

    def __init__(self, folder: Path) -> None:
        for name in ("depth", "rgb"):
            (folder / name).mkdir(parents=True)
        self._folder = folder
        self._entries: list[str] = []
        self._waiting: queue.Queue[tuple[DepthFrame, ArmInFrame] | None] = queue.Queue()
        self._failure: OSError | None = None
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def add(self, frame: DepthFrame, arm: ArmInFrame) -> None:
        """Hand over the next frame. This never waits."""
        if self._waiting.qsize() < _BACKLOG:
            self._waiting.put((frame, arm))

    def close(self) -> OSError | None:
        """Finish writing, and return the error that cut the recording short, if one did."""
        self._waiting.put(None)
        self._thread.join()
        return self._failure

    def _write_all(self) -> None:
        try:
            while (waiting := self._waiting.get()) is not None and len(self._entries) < MAX_RECORDED:
                self._write(*waiting)
                if len(self._entries) % _LISTING_EVERY == 1:
                    self._write_listing()
            self._write_listing()
        except OSError as error:
            self._failure = error

    def _write(self, frame: DepthFrame, arm: ArmInFrame) -> None:
        number = len(self._entries)
        depth = np.rint(frame.depth * (1000 / DEPTH_SCALE))
        depth[depth >= 2**16] = 0
        pictures: dict[str, Any] = {f"depth/{number:06d}.png": depth.astype(np.uint16)}
        if frame.colour is not None:
            pictures[f"rgb/{number:06d}.jpg"] = frame.colour[..., ::-1]
        for name, picture in pictures.items():
            write_whole(self._folder / name, cv2.imencode(Path(name).suffix, picture)[1].tobytes())
        fx, fy, cx, cy = frame.intrinsics
        camera_from_robot = np.linalg.inv(arm.robot_from_camera).round(7)
        entry = _Entry(
            cam_K=[fx, 0, cx, 0, fy, cy, 0, 0, 1],
            depth_scale=DEPTH_SCALE,
            cam_R_w2c=camera_from_robot[:3, :3].ravel().tolist(),
            cam_t_w2c=(1000 * camera_from_robot[:3, 3]).round(4).tolist(),
            time=round(frame.time, 4),
            joints=arm.joints.round(5).tolist(),
            pusher=arm.pusher,
        )
        self._entries.append(f'"{number}": {entry.model_dump_json()}')

    def _write_listing(self) -> None:
        """BOP's own tools take every key for a frame, so this file holds no format version."""
        write_whole(self._folder / CAMERA_FILE, ("{\n" + ",\n".join(self._entries) + "\n}\n").encode())
