"""`phys2real track`, and `phys2real.track` in Python."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from phys2real.commands.config import CommandConfig, folder_option, json_option, object_argument, python_function
from phys2real.commands.output import print_json
from phys2real.core.belief import finite_numbers
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.options import option
from phys2real.core.text import counted, printable
from phys2real.objects.model import OBJECT_FILE, find_object

if TYPE_CHECKING:  # it needs the extra `franka`
    from phys2real.perception.depth.offline_tracking import TrackResult
    from phys2real.perception.depth.replay import TrackedFrame


@dataclass(frozen=True)
class TrackConfig(CommandConfig):
    """Track objects through recorded depth frames, and draw them over each frame."""

    object: str = object_argument(
        "In the recording, it must rest on the same side. `all` needs no mesh, and tracks every thing on the table."
    )
    scene: Path = option(
        "A RealSense recording, or a folder with depth/ and either scene_camera.json (BOP, `deploy --record-frames`) "
        "or cam_K.txt (FoundationPose).",
        metavar="SCENE_FOLDER",
        positional=True,
    )
    _: KW_ONLY
    also: tuple[str, ...] = option("More objects to track.", (), metavar="OBJECT...")
    out: Path | None = folder_option("the pictures and poses.json", "tracks")
    point: tuple[float, float] | None = option(
        "A pixel on the object in the first frame, to tell it from others of its shape. Default: that frame's image in "
        "masks/ picks the object, if there is one.",
        None,
        metavar="COLUMN ROW",
    )
    json: bool = json_option()

    @property
    def _meshes(self) -> tuple[str, ...]:
        is_all = self.object.lower() == "all" and not Path(self.object, OBJECT_FILE).exists()
        return () if is_all else (self.object, *self.also)

    def check(self) -> None:
        super().check()
        if self.also and not self._meshes:
            raise InputError("`all` tracks every thing without a mesh. Leave out --also, or name an object.")
        if self.point is not None:
            finite_numbers(self.point, "point", "column", "row")
            if len(self._meshes) != 1:
                raise InputError("--point picks one object. Leave it out, or track that object alone.")

    def track(self) -> "TrackResult":
        """Track objects through recorded depth frames, and draw them over each frame.

        A frame that cannot be read is left out, with a warning. After Ctrl-C or a full disk, the frames so far are
        kept.

        Raises:
            InputError: An argument cannot be used, no frame can be read, or none shows a table.
        """
        if not all(map(find_spec, ("cv2", "pyrealsense2"))):
            raise Phys2RealError("The camera's libraries are missing. Use scripts/run, or install phys2real[franka].")
        from phys2real.perception.depth.offline_tracking import track_recording

        return track_recording([find_object(each) for each in self._meshes], self.scene, self.out, self.point)

    def main(self, stdout: TextIO) -> None:
        result = self.track()
        if self.json:
            print_json(stdout, result.to_json())
        else:
            for name, frames in result.objects.items():
                _print_summary(stdout, frames, None if len(self._meshes) == 1 else name)
            if not result.objects:
                print("No object is tracked.", file=stdout)
            print(f"Pictures and poses: {printable(str(result.folder))}", file=stdout)
        if not result.is_whole:
            raise Phys2RealError(f"{result.stopped_by} The first {len(result.frames)} frames are kept.")


track = python_function(TrackConfig, TrackConfig.track)


def _print_summary(stdout: TextIO, frames: "list[TrackedFrame]", name: str | None) -> None:
    """Print how one object was tracked. It has a `name` unless it is the only one that was asked for."""
    from phys2real.perception.depth.replay import DOUBTS

    doubts = Counter(each.doubt for each in frames if each.doubt)
    verdict = "The object is absent: found" if doubts["absent"] == len(frames) else "Found"
    verdict = verdict if name is None else f"{printable(name)}: found"
    lines = [f"{verdict} in {len(frames) - doubts.total()} of {counted(len(frames), 'frame')}."]
    for doubt, count in doubts.most_common():
        remedy = " Name one with --point COLUMN ROW." * (doubt == "several" and name is None)
        lines.append(f"In {counted(count, 'frame')}, {DOUBTS[doubt]}.{remedy}")
    if guessed := sum(each.doubt is None and each.yaw_source is None for each in frames):
        lines.append(f"In {counted(guessed, 'frame')}, neither the shape nor the colours fix the yaw.")
    print(*lines, sep="\n" if name is None else "\n  ", file=stdout)
