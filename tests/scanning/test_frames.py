import shutil
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from rendered_video import write_video

from phys2real.core.errors import InputError
from phys2real.scanning.frames import blur, footage_files, read_frames, spread_frames, write_frames

MURAL = cv2.resize(np.random.default_rng(0).integers(0, 256, (15, 120, 3), np.uint8), (1920, 240), interpolation=0)


def window(left, sigma=0):
    picture = MURAL[:, left : left + 320]
    return cv2.GaussianBlur(picture, (0, 0), sigma) if sigma else picture


@pytest.fixture
def frames_of(tmp_path, quietly):
    def frames(footage, count=12, **options):
        shutil.rmtree(out := tmp_path / "frames", ignore_errors=True)
        out.mkdir()
        write_frames(footage, out, count, quietly, **options)
        return [(frame, np.asarray(Image.open(out / frame.file))) for frame in read_frames(out)]

    return frames


def place_of(picture):
    return cv2.minMaxLoc(cv2.matchTemplate(MURAL, picture, cv2.TM_SQDIFF))[2][0]


@pytest.mark.parametrize("sigma", [5, 8, 11])
def test_blur_is_the_spread_of_an_edge_whatever_its_contrast_and_noise(sigma):
    squares = np.kron(np.indices((6, 8)).sum(axis=0) % 2, np.ones((200, 200)))
    for contrast in (220, 90):
        noise = np.random.default_rng(0).normal(20, 2, squares.shape)
        picture = (cv2.GaussianBlur(contrast * squares, (0, 0), sigma) + noise).astype(np.uint8)
        assert 1600 * blur(picture) == pytest.approx(sigma, rel=0.3)


def test_frames_are_sharp_and_follow_the_motion_not_the_clock(tmp_path, frames_of):
    lefts = [0] * 90 + list(range(0, 720, 8))  # half of the time is a pause
    write_video(tmp_path / "clip.mp4", (window(left, 3 * (number % 3 > 0)) for number, left in enumerate(lefts)))
    frames = frames_of(tmp_path / "clip.mp4")
    assert len(frames) == 12 and all(320 * frame.blur < 2 for frame, _ in frames)
    steps = np.diff([place_of(picture) for _, picture in frames])
    assert steps.min() > 20 and steps.max() < 110


@pytest.mark.parametrize(
    ("name", "codec", "rotation"), [("a.mp4", "libx264", 90), ("B.MOV", "libx265", -90), ("c.mov", "libx264", 180)]
)
def test_a_rotation_tag_is_obeyed(tmp_path, frames_of, name, codec, rotation):
    write_video(tmp_path / name, (np.rot90(window(8 * n), -rotation // 90) for n in range(30)), codec, rotation)
    _, picture = frames_of(tmp_path / name)[0]
    assert np.abs(picture.astype(int) - window(place_of(picture))).mean() < 12


@pytest.mark.slow
def test_memory_does_not_grow_with_the_video(tmp_path):
    code = (
        "import sys, pathlib, resource; from phys2real.scanning.frames import spread_frames;"
        "sum(1 for _ in spread_frames(pathlib.Path(sys.argv[1]), 12, 10, lambda *_: None));"
        "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    )
    peaks = []
    for count in (40, 400):  # 400 frames would be 92 MB
        write_video(path := tmp_path / f"{count}.mp4", (window(4 * n) for n in range(count)))
        peaks.append(int(subprocess.check_output([sys.executable, "-c", code, path])))
    assert peaks[1] - peaks[0] < 15_000  # kB


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        (lambda: (window(8 * n) for n in range(5)), "too few frames"),
        (lambda: (window(n % 3) for n in range(60)), "hardly moves"),
        (lambda: (window(8 * n, 6) for n in range(60)), "too blurred"),
        (lambda: (window(8 * n)[:120] for n in range(60)), "720p"),
    ],
)
def test_a_useless_video_is_told_how_to_film_again(tmp_path, frames_of, pictures, message):
    write_video(tmp_path / "clip.mp4", pictures())
    with pytest.raises(InputError, match=message):
        frames_of(tmp_path / "clip.mp4")


@pytest.mark.parametrize("index_first", [False, True])
@pytest.mark.parametrize("kept", [0.0, 0.01, 0.6])
def test_a_cut_off_video_is_refused(tmp_path, frames_of, index_first, kept):
    write_video(path := tmp_path / "clip.mp4", (window(8 * n) for n in range(150)))
    if index_first:
        with (
            av.open(path) as source,
            av.open(path := tmp_path / "web.mp4", "w", options={"movflags": "faststart"}) as web,
        ):
            stream = web.add_stream_from_template(source.streams.video[0])
            for packet in (packet for packet in source.demux() if packet.dts is not None):
                packet.stream = stream
                web.mux(packet)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="cut off"):
        frames_of(path)


def test_a_playlist_is_not_followed_and_a_long_video_is_refused(tmp_path, frames_of, monkeypatch):
    write_video(tmp_path / "clip.mp4", (window(8 * n) for n in range(60)))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    with pytest.raises(InputError, match="not an MP4 or MOV"):
        frames_of(tmp_path / "list.mp4")
    monkeypatch.setattr("phys2real.scanning.frames.MAX_SECONDS", 3)
    with pytest.raises(InputError, match="Trim it"):
        frames_of(tmp_path / "clip.mp4")


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "my photos").mkdir()
    for number, suffix in enumerate([".JPG", ".png", ".heic", ".webp"] * 3):
        Image.fromarray(window(50 * number)).save(folder / f"IMG {number:02d}{suffix}", quality=95)
    for clutter in ("._IMG 00.JPG", "Thumbs.db", "notes.txt"):
        (folder / clutter).write_bytes(b"\0")
    (folder / "old.jpg").mkdir()
    return folder


def test_photos_are_read_as_phones_save_them_and_lose_their_metadata(photos, frames_of, tmp_path):
    tags = Image.Exif()
    tags[0x0112], tags.get_ifd(0x8769)[0xA405], tags.get_ifd(0x8825)[1] = 6, 26, "N"  # on its side; 26 mm; a place
    Image.fromarray(np.rot90(window(0))).save(photos / "IMG 00.JPG", exif=tags, quality=95)
    frames = frames_of(photos)
    assert [place_of(picture) for _, picture in frames] == list(range(0, 600, 50))
    assert frames[0][0].focal == pytest.approx(26 / 43.27 * 400, rel=1e-3)
    assert not Image.open(tmp_path / "frames" / frames[0][0].file).getexif()
    assert frames_of(photos, upright=False)[0][0].size == (240, 320)


def test_of_too_many_photos_the_sharp_ones_are_kept(photos, frames_of):
    for number in range(12):
        Image.fromarray(window(50 * number, 3)).save(photos / f"IMG {number:02d} again.png")
    assert not any("again" in frame.origin for frame, _ in frames_of(photos))


def test_a_damaged_photo_or_too_few_are_named(photos, frames_of):
    (damaged := photos / "IMG 00.JPG").write_bytes(damaged.read_bytes()[:900])
    with pytest.raises(InputError, match=r"IMG 00\.JPG is not a whole"):
        frames_of(photos)
    for path in footage_files(photos)[:3]:
        path.unlink()
    with pytest.raises(InputError, match="too few photos: 9"):
        frames_of(photos)


def test_an_hdr_video_is_tone_mapped(tmp_path, quietly):
    """The mural as HDR10 encodes it, by BT.2087 and ST 2084, with white at 203 cd/m²."""
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = ((MURAL / 255) ** 2.2 @ to_2020.T * 0.0203) ** 0.1593
    signal = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.84
    with av.open(tmp_path / "hdr.mkv", "w") as container:
        stream = container.add_stream("ffv1", 15, width=320, height=240, pix_fmt="yuv444p10le")
        codec = stream.cctx
        codec.color_trc, codec.color_primaries, codec.colorspace, codec.color_range = 16, 9, 9, 1
        for left in range(0, 320, 16):
            frame = av.VideoFrame.from_ndarray((65535 * signal[:, left : left + 320]).astype(np.uint16), "rgb48le")
            container.mux(stream.encode(frame.reformat(format="yuv444p10le", dst_colorspace=9, dst_color_range=1)))
        container.mux(stream.encode())
    time, picture = next(spread_frames(tmp_path / "hdr.mkv", 8, 4, quietly))
    expected = window(16 * round(15 * time))
    assert np.abs(np.asarray(picture, float) - expected).mean() < 20
    assert np.asarray(picture).std() > 0.85 * expected.std()
