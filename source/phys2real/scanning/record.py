"""`scan.json`: what a scan was made from and what it measured."""

from pathlib import Path
from typing import Literal

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record
from phys2real.geometry.arrays import Vector3
from phys2real.objects.model import Transform
from phys2real.scanning.stages import file_digests

SCAN_FILE = "scan.json"
SPLAT_FILE = "splat.ply"
PHOTOS_FOLDER = "photos"

type Role = Literal["fitted", "held out", "left out"]
"""Whether a view shaped the splat, only scored it, or had a mask that disagrees with the rest."""


class Camera(Record):
    """Where one frame was taken from, and how it was used."""

    frame: str
    origin: str
    """The photo's name, or the time in the video."""
    position: Vector3
    """The camera's centre in the object's frame [m]."""
    role: Role
    psnr: float | None = None
    """The splat's PSNR inside the mask, if the view was held out [dB]."""


class ScanRecord(Record):
    """The content of `scan.json`."""

    footage: str
    """A digest of the video or the photos."""
    frames: int
    scale_from: Literal["sheet", "length"]
    size: Vector3
    from_unit: Transform
    """The similarity from the stages' unit frame, in which the object is one unit long, to the object's frame."""
    from_sheet: Transform | None = None
    """The similarity from the marker sheet's frame, as if printed at 100%, to the object's."""
    gaussians: int
    psnr: float
    """The mean PSNR over the held-out views [dB]."""
    cameras: tuple[Camera, ...]
    warnings: tuple[str, ...]
    files: dict[str, str] = {}  # noqa: RUF012
    """The SHA-256 of every other file in the folder."""


def folder_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file in the folder but `scan.json`, by relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / SCAN_FILE)
    names = [str(path.relative_to(folder)) for path in paths]
    return dict(zip(names, file_digests(paths), strict=True))


def read_scan(folder: Path) -> ScanRecord:
    return read_record(folder / SCAN_FILE, ScanRecord, "Scan again.")


def is_untouched_scan(folder: Path, footage: str) -> bool:
    """Whether `folder` holds an earlier scan of this footage, and may be replaced. The user's work in it is refused."""
    try:
        record = read_scan(folder)
    except InputError:
        return False
    if record.footage != footage:
        return False
    changed = sorted(name for name, digest in folder_digests(folder).items() if record.files.get(name) != digest)
    if changed:
        raise InputError(
            f"{folder / changed[0]} was added or changed since the scan. Move it away, or choose another --out."
        )
    return True
