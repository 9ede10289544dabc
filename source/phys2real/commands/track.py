"""`phys2real track`, and `phys2real.track` in Python."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from phys2real.commands.config import CommandConfig, folder_option, json_option, object_argument, python_function
from phys2real.commands.output import print_json
from phys2real.core.belief import finite_numbers
from phys2real.core.errors import Phys2RealError
from phys2real.core.options import option
from phys2real.core.text import counted, printable
from phys2real.objects.model import find_object

if TYPE_CHECKING:  # it needs the extra `franka`
    from phys2real.perception.depth.offline_tracking import TrackResult


@dataclass(frozen=True)
class TrackConfig(CommandConfig):
    """Track an object's pose through recorded depth frames, and draw it over each frame."""

    object: str = object_argument("In the recording, it must rest on the same side.")
    scene: Path = option(
        "A RealSense recording, or a folder with depth/ and either scene_camera.json (BOP, `deploy --record-frames`) "
        "or cam_K.txt (FoundationPose).",
        metavar="SCENE_FOLDER",
        positional=True,
    )
    _: KW_ONLY
    out: Path | None = folder_option("the pictures and poses.json", "tracks")
    point: tuple[float, float] | None = option(
        "A pixel on the object in the first frame, to tell it from others of its shape. Default: that frame's image in "
        "masks/ picks the object, if there is one.",
        None,
        metavar="COLUMN ROW",
    )
    json: bool = json_option()

    def check(self) -> None:
        super().check()
        if self.point is not None:
            finite_numbers(self.point, "point", "column", "row")

    def track(self) -> "TrackResult":
        """Track an object's pose through recorded depth frames, and draw it over each frame.

        A frame that cannot be read is left out, with a warning. After Ctrl-C or a full disk, the frames so far are
        kept.

        Raises:
            InputError: An argument cannot be used, no frame can be read, or none shows a table.
        """
        if not all(map(find_spec, ("cv2", "pyrealsense2"))):
            raise Phys2RealError("The camera's libraries are missing. Use scripts/run, or install phys2real[franka].")
        from phys2real.perception.depth.offline_tracking import track_recording

        return track_recording(find_object(self.object), self.scene, self.out, self.point)

    def main(self, stdout: TextIO) -> None:
        result = self.track()
        if self.json:
            print_json(stdout, result.to_json())
        else:
            _print_summary(stdout, result)
        if not result.is_whole:
            raise Phys2RealError(f"{result.stopped_by} The first {len(result.frames)} frames are kept.")


track = python_function(TrackConfig, TrackConfig.track)


def _print_summary(stdout: TextIO, result: "TrackResult") -> None:
    from phys2real.perception.depth.replay import DOUBTS

    frames = result.frames
    doubts = Counter(each.doubt for each in frames if each.doubt)
    found = len(frames) - doubts.total()
    verdict = "The object is absent: found" if doubts["absent"] == len(frames) else "Found"
    print(f"{verdict} in {found} of {counted(len(frames), 'frame')}.", file=stdout)
    for doubt, count in doubts.most_common():
        remedy = " Name one with --point COLUMN ROW." * (doubt == "several")
        print(f"In {counted(count, 'frame')}, {DOUBTS[doubt]}.{remedy}", file=stdout)
    if guessed := sum(each.doubt is None and each.yaw_source is None for each in frames):
        print(f"In {counted(guessed, 'frame')}, neither the shape nor the colours fix the yaw.", file=stdout)
    print(f"Pictures and poses: {printable(str(result.folder))}", file=stdout)
