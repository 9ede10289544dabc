import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from phys2real.core import photos
from phys2real.core.errors import InputError
from phys2real.core.photos import read_photo


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sent(path):
    return Image.open(io.BytesIO(read_photo(Path(path)).jpeg))


@pytest.mark.parametrize("name", ["a.JPG", "a.png", "a.webp", "my photo.HEIC"])
def test_a_photo_is_sent_upright_and_without_its_location(name):
    sideways = Image.new("RGB", (300, 200), "blue")
    sideways.paste("red", (0, 0, 150, 200))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the left edge is the top
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSMapDatum: "secret place"}
    sideways.save(name, exif=exif.tobytes(), comment="secret place", xmp=b"<x>secret place</x>")
    assert b"secret place" in Path(name).read_bytes()

    image = sent(name)
    assert image.size == (200, 300)
    assert image.getpixel((100, 20)) == pytest.approx((255, 0, 0), abs=12)
    assert not image.getexif()
    assert b"secret" not in read_photo(Path(name)).jpeg


@pytest.mark.parametrize("size", [(4032, 3024), (9000, 1000), (40, 30)])
def test_a_photo_is_shrunk_to_the_limits_and_never_enlarged(size):
    Image.new("RGB", size).save("a.jpg")
    width, height = sent("a.jpg").size
    assert width <= min(1568, size[0])
    assert width * height <= 1_150_000
    assert width / height == pytest.approx(size[0] / size[1], rel=0.01)


def test_transparent_deep_and_print_images_keep_their_look():
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("clear.png")
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save("deep.png")
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save("print.jpg")
    for name, colour in (("clear.png", (255, 255, 255)), ("deep.png", (128, 128, 128)), ("print.jpg", (255, 0, 0))):
        assert sent(name).getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.heic"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_photo_that_is_cut_off_is_refused(name, share):
    Image.effect_noise((200, 200), 80).convert("RGB").save(name)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match="not a whole JPEG"):
        read_photo(Path(name))


@pytest.mark.parametrize(("limit", "cause"), [("MAX_BYTES", "larger than"), ("MAX_PIXELS", "megapixels")])
def test_limits_are_enforced(monkeypatch, limit, cause):
    Image.new("RGB", (20, 20)).save("a.png")
    monkeypatch.setattr(photos, limit, 10)
    with pytest.raises(InputError, match=cause):
        read_photo(Path("a.png"))
