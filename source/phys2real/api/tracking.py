"""Running the depth tracker on recorded frames."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phys2real.errors import InputError, Phys2RealError
from phys2real.estimation.belief import finite_numbers
from phys2real.files import new_folder, output_folder, write_json
from phys2real.objects.model import find_object, load_object
from phys2real.terminal import Progress

if TYPE_CHECKING:  # they need the extra `franka`
    from phys2real.robot.depth.bop import Recorded
    from phys2real.robot.depth.replay import TrackedFrame

POSES_FILE = "poses.json"


@dataclass(frozen=True)
class TrackResult:
    """What the tracker made of a recording."""

    frames: "list[TrackedFrame]"
    folder: Path
    """Where the pictures and poses.json are."""
    is_whole: bool = True
    """False if Ctrl-C cut it short."""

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
            "folder": str(self.folder),
        }


def track(
    object: str | os.PathLike[str],
    scene: str | os.PathLike[str],
    *,
    out: str | Path | None = None,
    point: Sequence[float] | None = None,
) -> TrackResult:
    """Find and follow an object in recorded depth frames, and draw it over each. Ctrl-C keeps the frames so far.

    Args:
        object: An object's folder, or the name of a built-in one. It must rest as it does there.
        scene: A folder in BOP's layout, or a RealSense recording.
        out: A new folder for the pictures and the poses. By default tracks/NAME-NUMBER.
        point: The column and the row of a pixel of the object in the first frame, if there are look-alikes.

    Raises:
        InputError: An argument or a file cannot be used, or the first frame shows no table.
    """
    if not all(map(find_spec, ("cv2", "pyrealsense2"))):
        raise Phys2RealError("The camera's libraries are missing. Use scripts/run, or install phys2real[franka].")
    from phys2real.robot.depth.drawing import encoded
    from phys2real.robot.depth.replay import Replay
    from phys2real.robot.depth.surface import Surface, require_mesh

    object_folder = find_object(os.fspath(object))
    obj = load_object(object_folder)
    pixel = None if point is None else finite_numbers(point, "point", "column", "row")
    recording, count = _open(Path(scene))
    replay = Replay(Surface.of_mesh(require_mesh(object_folder), obj.outline), pixel)
    frames = []
    is_whole = True
    with output_folder(out, "tracks", object_folder.resolve().name) as path, new_folder(path) as scratch:
        try:
            with Progress(brief=True) as progress:
                for recorded in recording:
                    tracked = replay.follow(recorded)
                    picture = encoded(replay.picture(recorded, tracked), ".jpg")
                    (scratch / f"{tracked.number:06d}.jpg").write_bytes(picture)
                    frames.append(tracked)
                    progress.show("frames", len(frames), count or 100 * math.ceil((len(frames) + 1) / 100))
        except KeyboardInterrupt:
            if not frames:
                raise
            is_whole = False
        if not frames:
            raise InputError(f"{scene} holds no depth frames. Record with the depth stream on.")
        result = TrackResult(frames, path, is_whole)
        write_json(scratch / POSES_FILE, {key: value for key, value in result.to_json().items() if key != "folder"})
    return result


def _open(scene: Path) -> "tuple[Iterable[Recorded], int | None]":
    """The frames of a recording, and how many they are if that is known."""
    from phys2real.robot.depth.bop import BopScene, Recorded

    if scene.is_dir():
        frames = BopScene(scene)
        return frames, len(frames.numbers)
    if not scene.is_file():
        raise InputError(f"There is no {scene}. Give a folder of frames in BOP's layout, or a RealSense recording.")
    from phys2real.robot.depth.realsense import read_recording

    return (Recorded(number, frame) for number, frame in enumerate(read_recording(scene))), None
