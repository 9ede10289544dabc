"""Turning a photo as a phone saves it into what may be sent."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from phys2real.errors import InputError

MAX_BYTES = 200 * 10**6
MAX_PIXELS = 250 * 10**6
SENT_EDGE, SENT_PIXELS = 1568, 1_150_000
"""The API scales anything larger down by itself."""

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below a 200-megapixel phone's; `MAX_PIXELS` takes its place


@dataclass(frozen=True)
class Photo:
    name: str
    jpeg: bytes
    """Upright, small enough for the API, and with no metadata."""


def read_photo(path: Path) -> Photo:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the paths of the photos.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Save a smaller copy.")
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP", "HEIF")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Save a smaller copy.")
            image.draft("RGB", (SENT_EDGE, SENT_EDGE))
            return Photo(path.name, _as_jpeg(ImageOps.exif_transpose(image)))
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"Cannot read {path}. Check its permissions.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError):
        raise InputError(
            f"{path} is not a whole JPEG, PNG, WebP or HEIC image. Leave it out, or save it again."
        ) from None


def _as_jpeg(image: Image.Image) -> bytes:
    if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    shrink = min(1.0, SENT_EDGE / max(image.size), (SENT_PIXELS / (image.width * image.height)) ** 0.5)
    size = max(1, int(shrink * image.width)), max(1, int(shrink * image.height))
    small = image.convert("RGBA").resize(size, Image.Resampling.LANCZOS)
    clean = Image.new("RGB", size, "white")  # only pixels are copied, so no location, comment or serial number is
    clean.paste(small, mask=small)
    jpeg = io.BytesIO()
    clean.save(jpeg, "JPEG", quality=90)
    return jpeg.getvalue()
