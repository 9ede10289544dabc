"""Reading photos as phones save them, and making copies without metadata."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from phys2real.core.errors import InputError

MAX_BYTES = 200 * 10**6
MAX_PIXELS = 250 * 10**6
SENT_EDGE = 1568
SENT_PIXELS = 1_150_000
"""The longest side and the area of a photo that is sent to a model. The API scales anything larger down by itself."""

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below a 200-megapixel phone's; `MAX_PIXELS` takes its place


@dataclass(frozen=True)
class Photo:
    name: str
    jpeg: bytes
    """The picture: upright, small enough for the API, and with no metadata."""


@contextmanager
def open_photo(path: Path) -> Iterator[Image.Image]:
    """Open a JPEG, PNG, WebP or HEIC file. Pillow decodes lazily, so errors in the block are blamed on the file."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the paths of the photos.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Save a smaller copy.")
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP", "HEIF")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Save a smaller copy.")
            yield image
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"Cannot read {path}. Check its permissions.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        raise InputError(
            f"{path} is not a whole JPEG, PNG, WebP or HEIC image. Leave it out, or save it again."
        ) from None


def plain_rgb(image: Image.Image, shrink: float) -> Image.Image:
    """An RGB copy, scaled by `shrink`. Only pixels are copied, so it holds no location, comment or serial number."""
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    size = max(1, int(shrink * image.width)), max(1, int(shrink * image.height))
    small = image.convert("RGBA").resize(size, Image.Resampling.LANCZOS)
    clean = Image.new("RGB", size, "white")
    clean.paste(small, mask=small)
    return clean


def read_photo(path: Path) -> Photo:
    """The photo at `path`, made ready to send to a vision-language model."""
    with open_photo(path) as image:
        image.draft("RGB", (SENT_EDGE, SENT_EDGE))
        shrink = min(1.0, SENT_EDGE / max(image.size), (SENT_PIXELS / (image.width * image.height)) ** 0.5)
        clean = plain_rgb(ImageOps.exif_transpose(image), shrink)
    jpeg = io.BytesIO()
    clean.save(jpeg, "JPEG", quality=90)
    return Photo(path.name, jpeg.getvalue())
