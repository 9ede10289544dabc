"""What a scan stores: the cache of its stages' results, and `scan.json` in the finished object folder.

Each stage's result is a folder that is named by a digest of its inputs, so only what has changed is computed again. The
cache survives Ctrl-C, and may be deleted at any time.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from phys2real.core.errors import InputError
from phys2real.core.files import Record, is_free, new_folder, read_record
from phys2real.geometry.arrays import Matrix4, Vector3

REVISION = 1
"""Raise it when a stage's results change, so that kept ones are not taken for them."""

type ShowProgress = Callable[[str, int, int], None]
"""A function that reports progress, given the name of the work, the steps done, and the steps in all."""


def digest(*inputs: object) -> str:
    """A short hash of the inputs' `repr`. Renaming an input's class or field changes it, and loses kept stages."""
    return hashlib.sha256(repr((REVISION, inputs)).encode()).hexdigest()[:10]


def file_digests(paths: Iterable[Path]) -> list[str]:
    """The SHA-256 of each file's content."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


class Stages:
    """The cached results of a scan's stages.

    Args:
        folder: The cache's folder. No other process may be using it.
        on_kept: Called with a stage's name when its result is found in the cache.
    """

    def __init__(self, folder: Path, on_kept: Callable[[str], None]) -> None:
        self.folder = folder
        self._on_kept = on_kept
        for abandoned in folder.glob(".*-*.*.partial"):  # left by a kill
            shutil.rmtree(abandoned, ignore_errors=True)

    def result(self, name: str, inputs: tuple[object, ...], make: Callable[[Path], None]) -> Path:
        """The folder of a stage's result, which is computed unless it is cached. It exists whole or not at all.

        Args:
            name: The stage's name.
            inputs: Everything that the result depends on. Their `repr` makes the cache key.
            make: Fills the empty folder that it is given.
        """
        path = self.folder / f"{name}-{digest(*inputs)}"
        if is_free(path):
            with new_folder(path) as scratch:
                make(scratch)
        else:
            self._on_kept(name)
        return path


SCAN_FILE = "scan.json"
SPLAT_FILE = "splat.ply"
PHOTOS_FOLDER = "photos"

type Role = Literal["fitted", "held out", "left out"]
"""Whether a view shaped the splat, only scored it, or had a mask that disagrees with the rest."""


class CameraRecord(Record):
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
    from_unit: Matrix4
    """The similarity from the stages' unit frame, in which the object is one unit long, to the object's frame."""
    from_sheet: Matrix4 | None = None
    """The similarity from the marker sheet's frame, as if printed at 100%, to the object's."""
    gaussians: int
    psnr: float
    """The mean PSNR over the held-out views [dB]."""
    cameras: tuple[CameraRecord, ...]
    warnings: tuple[str, ...]
    files: dict[str, str] = {}  # noqa: RUF012
    """The SHA-256 of every other file in the folder."""


def folder_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file in the folder but `scan.json`, by relative path."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / SCAN_FILE)
    names = [str(path.relative_to(folder)) for path in paths]
    return dict(zip(names, file_digests(paths), strict=True))


def read_scan(folder: Path) -> ScanRecord:
    """The `scan.json` of an object folder."""
    return read_record(folder / SCAN_FILE, ScanRecord, "Scan again.")


def is_untouched_scan(folder: Path, footage: str) -> bool:
    """Whether `folder` holds an earlier scan of the footage with this digest, and so may be replaced.

    Raises:
        InputError: It does, but the user has added or changed a file in it.
    """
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
