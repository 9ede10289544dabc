"""Running the depth tracker over a whole recording, and saving its poses and pictures."""

import errno
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import new_folder, output_folder, write_json, write_whole
from phys2real.core.terminal import Progress
from phys2real.core.text import counted
from phys2real.geometry.arrays import Point
from phys2real.objects.model import load_object
from phys2real.perception.depth.drawing import Picture, encoded
from phys2real.perception.depth.recordings import FrameFolder, FrameProblem, RecordedFrame
from phys2real.perception.depth.replay import RecordingTracker, TableTracker, TrackedFrame
from phys2real.perception.depth.shape_learning import shape_of
from phys2real.perception.depth.surface import SurfaceModel, require_mesh
from phys2real.perception.depth.view import Mask
from phys2real.perception.observations import SeenShape

POSES_FILE = "poses.json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackResult:
    """What the tracker made of a recording."""

    frames: list[TrackedFrame]
    """The result of each frame for the first of the `objects`."""
    folder: Path
    """Where the pictures and poses.json are."""
    stopped_by: str | None = None
    """What cut it short, as a line for the user: Ctrl-C, a full disk, or a recording that breaks off."""
    flaws: tuple[FrameProblem, ...] = ()
    """The frames that are missing or damaged. Those that are left out are not among `frames`."""
    objects: Mapping[str, list[TrackedFrame]] = field(default_factory=dict)
    """The result of each frame for each object, by its name."""
    shapes: Mapping[str, SeenShape] = field(default_factory=dict)
    """What has been measured of each object that has no mesh."""

    @property
    def is_whole(self) -> bool:
        """False if it was cut short."""
        return self.stopped_by is None

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real track --json` prints."""
        objects = {name: _track_json(frames) for name, frames in self.objects.items()}
        for name, shape in self.shapes.items():
            objects[name] |= {"outline": [list(corner) for corner in shape.outline], "height": shape.height}
        return {
            "frames": [each.number for each in self.frames],
            **_track_json(self.frames),
            "objects": objects,
            "flaws": [
                {"frame": flaw.number, "left_out": flaw.is_left_out, "problem": flaw.problem} for flaw in self.flaws
            ],
            "folder": str(self.folder),
        }


def _track_json(frames: Sequence[TrackedFrame]) -> dict[str, Any]:
    return {
        "poses": [None if each.camera_from_object is None else each.camera_from_object.tolist() for each in frames],
        "confidence": [round(each.confidence, 3) for each in frames],
        "yaw_from": [each.yaw_source for each in frames],
        "doubts": [each.doubt for each in frames],
        "found": sum(each.camera_from_object is not None for each in frames),
    }


def track_recording(object_folders: Sequence[Path], scene: Path, out: Path | None, pixel: Point | None) -> TrackResult:
    """Track objects through a recording, and write their poses and a picture of each frame.

    A frame that cannot be read is left out, with a warning. After Ctrl-C or a full disk, the frames so far are kept.

    Args:
        object_folders: The objects, which must rest as they do in those folders. With none, all things are tracked.
        scene: A folder in the layout of BOP or of FoundationPose, or a RealSense recording.
        out: A new folder for the results, or None for tracks/NAME-NUMBER.
        pixel: For a single object, the column and row of a pixel on it in the first frame. If None, that frame's image
            in masks/ picks the object, if there is one.

    Raises:
        InputError: No frame can be read, or none shows a table.
    """
    surfaces = _surfaces(object_folders)
    recording, count, mask, flaws = _open(scene)
    names = list(surfaces)
    replay = RecordingTracker(surfaces[names[0]], pixel, mask) if len(names) == 1 else TableTracker(surfaces)

    def follow(recorded: RecordedFrame) -> tuple[dict[str, TrackedFrame], Picture]:
        if isinstance(replay, TableTracker):
            by_name = replay.follow(recorded)
            return by_name, replay.picture(recorded, by_name)
        only = replay.follow(recorded)
        return {names[0]: only}, replay.picture(recorded, only)

    frames: list[tuple[int, dict[str, TrackedFrame]]] = []
    stopped_by = None
    with output_folder(out, "tracks", names[0] if len(names) == 1 else "table") as path, new_folder(path) as scratch:
        try:
            with Progress(brief=True) as progress:
                for recorded in recording:
                    tracked, picture = follow(recorded)
                    write_whole(scratch / f"{recorded.number:06d}.jpg", encoded(picture, ".jpg"))
                    frames.append((recorded.number, tracked))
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
        unseen = [TrackedFrame(number, None, 0.0, doubt="absent") for number, _ in frames]
        objects = {
            name: [tracked.get(name, absent) for (_, tracked), absent in zip(frames, unseen, strict=True)]
            for name in frames[-1][1]
        }
        learned = replay.surfaces if isinstance(replay, TableTracker) and not names else {}
        shapes = {name: shape_of(surface) for name, surface in learned.items() if name in objects}
        result = TrackResult(next(iter(objects.values()), unseen), path, stopped_by, tuple(flaws), objects, shapes)
        _write_poses(result, scratch)
    _warn_of_flaws(flaws, count or len(frames))
    if isinstance(replay, TableTracker):
        for why, things in Counter(why for _, why in replay.untracked).items():
            _log.warning("Warning: %s not tracked; see the last picture. %s", counted(things, "thing"), why)
    if len(names) == 1 and mask is not None and pixel is None and {each.doubt for each in result.frames} == {"absent"}:
        _log.warning("Warning: only the place that masks/ marks was searched. If it is elsewhere, give --point.")
    return result


def _surfaces(object_folders: Sequence[Path]) -> dict[str, SurfaceModel]:
    """The model of each object, by its folder's name."""
    surfaces = {}
    for folder in object_folders:
        outline = load_object(folder).outline
        if (name := folder.resolve().name) in surfaces:
            raise InputError(f"Two objects are named {name!r}. Give each once, or track `all`.")
        surfaces[name] = SurfaceModel.of_mesh(require_mesh(folder), outline)
    return surfaces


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
