"""Running the depth tracker over a whole recording, and saving its poses and pictures."""

import errno
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, output_folder, write_json, write_whole
from phys2real.core.terminal import Progress
from phys2real.geometry.arrays import Point
from phys2real.objects.model import load_object
from phys2real.perception.depth.drawing import encoded
from phys2real.perception.depth.recordings import FrameFolder, FrameProblem, RecordedFrame
from phys2real.perception.depth.replay import RecordingTracker, TrackedFrame
from phys2real.perception.depth.surface import SurfaceModel, require_mesh
from phys2real.perception.depth.view import Mask

POSES_FILE = "poses.json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackResult:
    """What the tracker made of a recording."""

    frames: list[TrackedFrame]
    folder: Path
    """Where the pictures and poses.json are."""
    stopped_by: str | None = None
    """What cut it short, as a line for the user: Ctrl-C, a full disk, or a recording that breaks off."""
    flaws: tuple[FrameProblem, ...] = ()
    """The frames that are missing or damaged. Those that are left out are not among `frames`."""

    @property
    def is_whole(self) -> bool:
        """False if it was cut short."""
        return self.stopped_by is None

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real track --json` prints."""
        frames = self.frames
        return {
            "frames": [each.number for each in frames],
            "poses": [None if each.camera_from_object is None else each.camera_from_object.tolist() for each in frames],
            "confidence": [round(each.confidence, 3) for each in frames],
            "yaw_from": [each.yaw_source for each in frames],
            "doubts": [each.doubt for each in frames],
            "found": sum(each.camera_from_object is not None for each in frames),
            "flaws": [
                {"frame": flaw.number, "left_out": flaw.is_left_out, "problem": flaw.problem} for flaw in self.flaws
            ],
            "folder": str(self.folder),
        }


def track_recording(object_folder: Path, scene: Path, out: Path | None, pixel: Point | None) -> TrackResult:
    """Track an object through a recording, and write its poses and a picture of each frame.

    A frame that cannot be read is left out, with a warning. After Ctrl-C or a full disk, the frames so far are kept.

    Args:
        object_folder: The object, which must rest as it does in that folder.
        scene: A folder in the layout of BOP or of FoundationPose, or a RealSense recording.
        out: A new folder for the results, or None for tracks/NAME-NUMBER.
        pixel: The column and row of a pixel on the object in the first frame. If None, that frame's image in masks/
            picks the object, if there is one.

    Raises:
        InputError: No frame can be read, or none shows a table.
    """
    obj = load_object(object_folder)
    recording, count, mask, flaws = _open(scene)
    replay = RecordingTracker(SurfaceModel.of_mesh(require_mesh(object_folder), obj.outline), pixel, mask)
    frames: list[TrackedFrame] = []
    stopped_by = None
    with output_folder(out, "tracks", object_folder.resolve().name) as path, new_folder(path) as scratch:
        try:
            with Progress(brief=True) as progress:
                for recorded in recording:
                    tracked = replay.follow(recorded)
                    picture = encoded(replay.picture(recorded, tracked), ".jpg")
                    write_whole(scratch / f"{tracked.number:06d}.jpg", picture)
                    frames.append(tracked)
                    progress.show("frames", len(frames), count or 100 * math.ceil((len(frames) + 1) / 100))
        except (KeyboardInterrupt, Phys2RealError, OSError) as error:
            if not (frames and replay.has_seen_table):
                raise
            stopped_by = _why_stopped(error)
        if not frames and flaws:
            raise InputError(f"No frame of {scene} can be used. {_described(flaws[:1])}")
        if not frames:
            raise InputError(f"{scene} holds no depth frames. Record with the depth stream on.")
        if not replay.has_seen_table and replay.why_no_table is not None:
            raise replay.why_no_table
        result = TrackResult(frames, path, stopped_by, tuple(flaws))
        _write_poses(result, scratch)
    _warn_of_flaws(flaws, count or len(frames))
    if mask is not None and pixel is None and all(frame.doubt == "absent" for frame in frames):
        _log.warning("Warning: only the place that masks/ marks was searched. If it is elsewhere, give --point.")
    return result


def _warn_of_flaws(flaws: Sequence[FrameProblem], count: int) -> None:
    for is_left_out, verdict in ((True, "left out"), (False, "incomplete")):
        if alike := [flaw for flaw in flaws if flaw.is_left_out == is_left_out]:
            verb = "is" if len(alike) == 1 else "are"
            _log.warning("Warning: %d of %d frames %s %s. %s", len(alike), count, verb, verdict, _described(alike))


def _why_stopped(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"Cannot write the pictures ({error.strerror}). Free some disk space."
    return str(error) or "Stopped."


def _described(flaws: Sequence[FrameProblem]) -> str:
    """The first of some flaws, and the frames of the next few."""
    first, *others = flaws
    numbers = ", ".join([str(flaw.number) for flaw in others[:5]] + ["..."] * (len(others) > 5))
    return f"Frame {first.number}: {first.problem}" + f" See `flaws` in {POSES_FILE} for {numbers}." * bool(others)


def _write_poses(result: TrackResult, folder: Path) -> None:
    """Write poses.json. On a full disk the last pictures make room for it, and a second Ctrl-C does not cost it."""
    content = {key: value for key, value in result.to_json().items() if key != "folder"}
    pictures = [folder / f"{frame.number:06d}.jpg" for frame in result.frames]
    while True:
        try:
            write_json(folder / POSES_FILE, content)
            break
        except KeyboardInterrupt:
            continue
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not pictures:
                raise
            for _ in range(math.ceil(len(pictures) / 20)):
                pictures.pop().unlink()
    if removed := len(result.frames) - len(pictures):
        _log.warning("Warning: the disk is full, so the last %d picture(s) made room for %s.", removed, POSES_FILE)


def _open(scene: Path) -> tuple[Iterable[RecordedFrame], int | None, Mask | None, list[FrameProblem]]:
    """A recording's frames, their count and first mask if it has those, and its flaws, which grow as it is read."""
    if scene.is_dir():
        frames = FrameFolder(scene)
        return frames, len(frames), frames.first_mask(), frames.flaws
    if not scene.is_file():
        raise InputError(f"There is no {scene}. Give a folder of frames, or a RealSense recording.")
    from phys2real.perception.realsense import read_recording

    return (RecordedFrame(number, frame) for number, frame in enumerate(read_recording(scene))), None, None, []
