"""The first stage: from a video or a folder of photos to upright frames of a workable size."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from phys2real.errors import InputError
from phys2real.files import Record, read_record, write_record
from phys2real.objects.scan.sharpness import blur
from phys2real.objects.scan.stages import Show
from phys2real.objects.scan.video import spread_frames
from phys2real.photos import open_photo, plain_rgb

MIN_FRAMES = 10
MAX_PHOTOS = 2000
MAX_VIDEO_BYTES = 20 * 10**9
EDGE, MIN_EDGE = 1600, 200
MAX_BLUR = 0.005
"""As `blur` gives it: 8 pixels in 1,600."""
_PIXEL_BLUR = 3.0
"""What pixels and compression alone may cause [px]."""
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif")
_LIST = "frames.json"


class Frame(Record):
    file: str
    origin: str
    """The photo's name, or the time in the video."""
    size: tuple[int, int]
    shrink: float
    """Its width over the original's."""
    blur: float
    lens: str = ""
    """Frames of one lens and size share their intrinsics."""
    focal: float | None = None
    """In pixels, if the photo says."""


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


def _save(image: Image.Image, folder: Path, number: int, origin: str, shrunk: float = 1.0) -> Frame:
    """`shrunk` is by how much `image` is smaller than the original already."""
    if min(image.size) < MIN_EDGE:
        raise InputError(f"{origin} is only {image.width} x {image.height} pixels. Film at 720p or more.")
    small, file = plain_rgb(image, min(1.0, EDGE / max(image.size))), f"{number:03d}.jpg"
    small.save(folder / file, quality=97, subsampling=0)
    sharpness = blur(np.asarray(small.convert("L")))
    return Frame(file=file, origin=origin, size=small.size, shrink=shrunk * small.width / image.width, blur=sharpness)


def _photo(path: Path, folder: Path, number: int, upright: bool) -> Frame:
    with open_photo(path) as image:
        tags, width = image.getexif(), image.width
        camera = [tags.get(ExifTags.Base.Model), tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLength)]
        on_film = tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLengthIn35mmFilm)
        image.draft("RGB", (EDGE, EDGE))
        picture, shrunk = ImageOps.exif_transpose(image) if upright else image.copy(), image.width / width
    frame = _save(picture, folder, number, path.name, shrunk)
    focal = on_film * math.hypot(*frame.size) / math.hypot(36, 24) if isinstance(on_film, int) and on_film else None
    return frame.model_copy(update={"lens": repr([*camera, on_film]), "focal": focal})


def _photos(paths: list[Path], folder: Path, count: int, upright: bool, show: Show) -> Iterator[Frame]:
    """Of more than `count`, the sharpest of each run of names."""
    for run in np.array_split(np.arange(len(paths)), min(count, len(paths))):
        frames = sorted((_photo(paths[index], folder, int(index) + 1, upright) for index in run), key=lambda f: f.blur)
        for spare in frames[1:]:
            (folder / spare.file).unlink()
        show("frames", int(run[-1]) + 1, len(paths))
        yield frames[0]


def write_frames(footage: Path, folder: Path, count: int, show: Show, upright: bool = True) -> None:
    """Without `upright`, photos stay as they are stored, which is how COLMAP reads them."""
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
    write_record(folder / _LIST, Frames(frames=frames))


def read_frames(folder: Path) -> tuple[Frame, ...]:
    return read_record(folder / _LIST, Frames, f"Delete {folder}, and it is made again.").frames
