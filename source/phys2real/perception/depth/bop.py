"""The layout of the BOP datasets, with depth/, rgb/ and scene_camera.json, and recording frames in it."""

import queue
import shutil
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from phys2real.core.files import reserved_space, write_whole
from phys2real.geometry.arrays import Array
from phys2real.objects.pusher import Pusher
from phys2real.perception.depth.frame import DepthFrame

CAMERA_FILE = "scene_camera.json"
MAX_RECORDED = 20_000
"""A recording ends after this many frames, and its camera file stays within the size that can be read."""
DEPTH_SCALE = 0.1
"""Recorded depths are in this many millimetres."""
KEPT_FREE_SHARE = 0.01
KEPT_FREE_BYTES = (4 * 2**20, 200 * 2**20)
"""A recording leaves this share of the disk free for the trials' logs, within these bounds."""
_RESERVE_BYTES = 2 * 2**20
"""A quota does not show as free space. So a recording holds this much, and gives it back to the logs when it ends."""
_BACKLOG = 60
_LISTING_END = b"\n}\n"

type Nine = Annotated[list[FiniteFloat], Field(min_length=9, max_length=9)]


class CameraEntry(BaseModel):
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


class BopWriter:
    """Writes frames into a new folder from a thread of its own. Those that it cannot keep up with are dropped.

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
        """Hand over the next frame. This never waits."""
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
        fx, fy, cx, cy = frame.intrinsics
        camera_from_robot = np.linalg.inv(arm.robot_from_camera).round(7)
        entry = CameraEntry(
            cam_K=[fx, 0, cx, 0, fy, cy, 0, 0, 1],
            depth_scale=DEPTH_SCALE,
            cam_R_w2c=camera_from_robot[:3, :3].ravel().tolist(),
            cam_t_w2c=(1000 * camera_from_robot[:3, 3]).round(4).tolist(),
            time=round(frame.time, 4),
            joints=arm.joints.round(5).tolist(),
            pusher=arm.pusher,
        )
        self._list(f'"{number}": {entry.model_dump_json()}'.encode())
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
