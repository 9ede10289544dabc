"""`phys2real track`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.commands.output import print_json
from phys2real.core.errors import Phys2RealError
from phys2real.core.text import counted, printable


@dataclass(frozen=True)
class Track:
    """Find and follow an object in recorded depth frames, and draw it over each."""

    object: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="OBJECT")]
    """An object folder, or a built-in object: tblock or hammer. It must rest as it does there."""
    scene: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="SCENE_FOLDER")]
    """A folder with depth/, and scene_camera.json (BOP, `deploy --record-frames`) or cam_K.txt (FoundationPose); or a
    RealSense recording."""
    out: Path | None = None
    """A new folder for the pictures and poses.json. If left out: tracks/NAME-NUMBER."""
    point: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="COLUMN ROW")] = None
    """A pixel of the object in the first frame, if there are look-alikes. If left out: its image in masks/, if any."""
    json: bool = False
    """Print one JSON object in place of the summary."""

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.tracking import track

        result = track(self.object, self.scene, out=self.out, point=self.point)
        from phys2real.perception.depth.replay import DOUBTS

        frames = result.frames
        if self.json:
            print_json(stdout, result.to_json())
        else:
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
        if not result.is_whole:
            raise Phys2RealError(f"{result.stopped_by} The first {len(frames)} frames are kept.")
