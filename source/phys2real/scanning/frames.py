"""The first stage: from a video or a folder of photos to upright frames of a workable size."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record, write_record
from phys2real.core.photos import open_photo, plain_rgb
from phys2real.scanning.sharpness import blur
from phys2real.scanning.stages import ShowProgress, digest, file_digests
from phys2real.scanning.video import spread_frames

MIN_FRAMES = 10
MAX_PHOTOS = 2000
MAX_VIDEO_BYTES = 20 * 10**9
MAX_EDGE = 1600
"""Frames are shrunk until their long side is at most this [px]."""
MIN_EDGE = 200
"""A picture whose short side is less is refused [px]."""
MAX_BLUR = 0.005
"""The most blur in a sharp frame, as a share of its long side: 8 pixels in 1,600."""
_PIXEL_BLUR = 3.0
"""The blur that pixels and compression alone may cause [px]."""
_FILM_DIAGONAL = math.hypot(36, 24)
"""The diagonal of the 35 mm film to which EXIF relates a focal length [mm]."""
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif")
_FRAMES_FILE = "frames.json"


class Frame(Record):
    """One picture that the scan works from."""

    file: str
    origin: str
    """The photo's name, or the time in the video."""
    size: tuple[int, int]
    shrink: float
    """Its width over the original's."""
    blur: float
    lens: str = ""
    """What EXIF says of the camera. Frames of one lens and size share their intrinsics."""
    focal: float | None = None
    """The focal length [px], if the photo states it."""


class Frames(Record):
    frames: tuple[Frame, ...]


def footage_files(footage: Path) -> list[Path]:
    """The video, or the folder's photos."""
    if footage.is_file():
        if footage.suffix.lower() in PHOTO_SUFFIXES:
            raise InputError(f"{footage} is one photo. Give a video, or a folder of 40 to 80 photos from all around.")
        if footage.stat().st_size > MAX_VIDEO_BYTES:
            raise InputError(f"{footage} is larger than {MAX_VIDEO_BYTES // 10**9} GB. Trim it: one minute is enough.")
        return [footage]
    if not footage.is_dir():
        raise InputError(f"{footage} is neither a file nor a folder. Give a video, or a folder of photos.")
    named = (path for path in footage.iterdir() if path.suffix.lower() in PHOTO_SUFFIXES)
    photos = sorted(path for path in named if not path.name.startswith(".") and not path.is_dir())
    if len(photos) < MIN_FRAMES:
        raise InputError(
            f"{footage} has too few photos: {len(photos)} (JPEG, PNG, WebP or HEIC). Take 40 to 80, a small step "
            "apart, all around the object and from two heights."
        )
    if len(photos) > MAX_PHOTOS:
        raise InputError(f"{footage} has more than {MAX_PHOTOS:,} photos. Keep 40 to 80, from all around the object.")
    return photos


def footage_digest(footage: Path) -> str:
    """A digest of the names and contents of the video or the photos, by which a scan of them is known again."""
    files = footage_files(footage)
    contents = file_digests(files)
    if len(set(contents)) < len(files) / 2:
        raise InputError(f"Most photos in {footage} are copies. Keep one of each, from all around the object.")
    return digest([file.name for file in files], contents)


def _save(image: Image.Image, folder: Path, number: int, origin: str, shrunk: float = 1.0) -> Frame:
    """Save a picture as frame `number`. `shrunk` is its width over the original's, if it was decoded smaller."""
    if min(image.size) < MIN_EDGE:
        raise InputError(f"{origin} is only {image.width} x {image.height} pixels. Film at 720p or more.")
    small = plain_rgb(image, min(1.0, MAX_EDGE / max(image.size)))
    file = f"{number:03d}.jpg"
    small.save(folder / file, quality=97, subsampling=0)
    shrink = shrunk * small.width / image.width
    return Frame(file=file, origin=origin, size=small.size, shrink=shrink, blur=blur(np.asarray(small.convert("L"))))


def _photo(path: Path, folder: Path, number: int, upright: bool) -> Frame:
    with open_photo(path) as image:
        tags = image.getexif()
        exposure_tags = tags.get_ifd(ExifTags.IFD.Exif)
        focal_on_film = exposure_tags.get(ExifTags.Base.FocalLengthIn35mmFilm)
        lens = [tags.get(ExifTags.Base.Model), exposure_tags.get(ExifTags.Base.FocalLength), focal_on_film]
        full_width = image.width
        image.draft("RGB", (MAX_EDGE, MAX_EDGE))
        picture = ImageOps.exif_transpose(image) if upright else image.copy()
        shrunk = image.width / full_width
    frame = _save(picture, folder, number, path.name, shrunk)
    focal = None
    if isinstance(focal_on_film, int) and focal_on_film:
        focal = focal_on_film * math.hypot(*frame.size) / _FILM_DIAGONAL
    return frame.model_copy(update={"lens": repr(lens), "focal": focal})


def _photos(paths: list[Path], folder: Path, count: int, upright: bool, show: ShowProgress) -> Iterator[Frame]:
    """Split the photos into at most `count` runs of consecutive names, and keep the sharpest of each."""
    for run in np.array_split(np.arange(len(paths)), min(count, len(paths))):
        frames = [_photo(paths[index], folder, int(index) + 1, upright) for index in run]
        sharpest, *spares = sorted(frames, key=lambda frame: frame.blur)
        for spare in spares:
            (folder / spare.file).unlink()
        show("frames", int(run[-1]) + 1, len(paths))
        yield sharpest


def write_frames(footage: Path, folder: Path, count: int, show: ShowProgress, upright: bool = True) -> None:
    """Write up to `count` frames into `folder`. Without `upright`, photos stay as stored, as COLMAP reads them."""
    if footage.is_dir():
        frames = list(_photos(footage_files(footage), folder, count, upright, show))
    else:
        chosen = enumerate(spread_frames(footage, count, MIN_FRAMES, show), start=1)
        frames = [_save(image, folder, number, f"{footage.name} at {time:.2f} s") for number, (time, image) in chosen]
    sharp = sum(frame.blur < max(MAX_BLUR, _PIXEL_BLUR / max(frame.size)) for frame in frames)
    if sharp < max(len(frames) / 3, MIN_FRAMES / 2):
        raise InputError(
            f"{footage} is too blurred or too dark. Add light, tap the object to focus on it, and move more slowly."
        )
    write_record(folder / _FRAMES_FILE, Frames(frames=frames))


def read_frames(folder: Path) -> tuple[Frame, ...]:
    return read_record(folder / _FRAMES_FILE, Frames, f"Delete {folder}, and it is made again.").frames
