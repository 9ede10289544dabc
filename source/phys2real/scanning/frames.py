"""Frame selection: from a video or a folder of photos to sharp, upright frames of at most 1,600 pixels a side.

A video is cut into stretches of equal camera motion, measured by optical flow, and the sharpest frame of each is kept.
Only one frame is in memory at a time. It may be MP4 or MOV, in H.264 or HEVC; its rotation tag is obeyed, and HDR is
tone-mapped. Photos may be JPEG, PNG, WebP or HEIC, in any order. The saved frames carry no metadata.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from phys2real.core.errors import InputError
from phys2real.core.files import Record, read_record, write_record
from phys2real.core.photos import open_photo, plain_rgb
from phys2real.scanning.stages import ShowProgress, digest, file_digests

BLUR_EDGE = 640
"""Pictures are judged with their long side at this size [px]. In larger ones, noise passes for sharp edges."""
_REBLUR = 2.0
_EDGE_PERCENTILE = 99.7


def _strongest_slopes(image: np.ndarray) -> np.ndarray:
    """The slope of the strongest edges across, down and along both diagonals."""
    across = cv2.Sobel(image, cv2.CV_32F, 1, 0)[::2, ::2]
    down = cv2.Sobel(image, cv2.CV_32F, 0, 1)[::2, ::2]
    slopes = np.abs([across, down, across + down, across - down])
    return np.percentile(slopes, _EDGE_PERCENTILE, axis=(1, 2))


def blur(grey: NDArray[np.uint8]) -> float:
    """Measure a grey image's blur, independently of its content and contrast.

    Blurring an edge of width s with a Gaussian of width r lowers its slope by sqrt(1 + r² / s²), which gives s.

    Returns:
        The Gaussian sigma of the strongest edges in their worst direction, as a fraction of the image's long side.
    """
    shrink = min(1.0, BLUR_EDGE / max(grey.shape))
    small = cv2.resize(grey.astype(np.float32), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    fine = cv2.GaussianBlur(small, (0, 0), 0.7)
    reblurred = cv2.GaussianBlur(fine, (0, 0), _REBLUR)
    ratio = (_strongest_slopes(fine) / np.maximum(_strongest_slopes(reblurred), 1e-6)).min()
    return float(_REBLUR / np.sqrt(max(ratio**2 - 1, 1e-3)) / max(small.shape))


MAX_SECONDS = 20 * 60
MAX_PIXELS = 40 * 10**6
_SAMPLES_PER_SECOND = 15
_MIN_SHIFT = 0.015
"""A shift of the picture by less than this share of its long side is taken for a trembling hand."""
_COPY_AGAIN = "Copy it from the phone again, or film again."


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Iterator[av.VideoFrame], float]]:
    """The frames, and the seconds that the file says they last (0 if it does not say)."""
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty: it was cut off. {_COPY_AGAIN}")
    try:
        # Given a file object and these formats, FFmpeg follows no playlist or address.
        with path.open("rb") as file, av.open(file, "r", options={"format_whitelist": "mov,matroska,avi"}) as container:
            if not container.streams.video or container.streams.video[0].cctx is None:
                raise InputError(f"{path} has no picture that can be decoded. Export it as H.264 or HEVC.")
            stream = container.streams.video[0]
            seconds = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0.0
            if max(seconds, (container.duration or 0) / av.time_base) > MAX_SECONDS:
                raise InputError(f"{path} is longer than {MAX_SECONDS // 60} minutes. Trim it: one minute is enough.")
            if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
                raise InputError(f"{path} is larger than 8K. Export it at 1080p or 4K.")
            stream.cctx.thread_type = "AUTO"
            yield container.decode(stream), seconds
    except av.FFmpegError:
        raise InputError(
            f"{path} is cut off, damaged, or not an MP4 or MOV video. {_COPY_AGAIN} For photos, give their folder."
        ) from None


def _shift(before: NDArray[np.uint8], after: NDArray[np.uint8]) -> float:
    """How far the picture's details moved, as a share of its long side."""
    corners = cv2.goodFeaturesToTrack(before, 150, 0.01, 8)
    if corners is None:
        has_gained_detail = after.std() > 2 * before.std() + 1  # which is how a blank picture is left behind
        return _MIN_SHIFT if has_gained_detail else 0.0
    moved, is_tracked, _ = cv2.calcOpticalFlowPyrLK(before, after, corners, corners.copy())
    distances = np.linalg.norm(moved - corners, axis=-1).ravel()
    shifts = np.where(is_tracked.ravel(), distances, np.inf) / max(before.shape)
    return min(float(np.median(shifts)), 4 * _MIN_SHIFT)


class _FrameMeasures(NamedTuple):
    """What was measured of one frame."""

    number: int
    travel: float
    """How far the picture has shifted since the start, in lengths of its long side."""
    blur: float


def _measure_frames(path: Path, show: ShowProgress) -> list[_FrameMeasures]:
    """Measure the camera's travel and the blur all through the video."""
    samples = []
    keyframe = None
    start = None
    travel = 0.0
    time = 0.0
    sampled_at = -math.inf
    with _opened(path) as (frames, seconds):
        total = math.ceil(seconds)
        for number, frame in enumerate(frames):
            if start is None:
                start = frame.time
            time = number / 30 if frame.time is None or start is None else frame.time - start
            if abs(time - sampled_at) < 0.9 / _SAMPLES_PER_SECOND:
                continue
            sampled_at = time
            if keyframe is None:
                shrink = min(1.0, BLUR_EDGE / max(frame.width, frame.height))
                width, height = (max(2, round(shrink * side)) for side in (frame.width, frame.height))
            small = frame.reformat(width, height, "gray", interpolation="AREA")
            grey = np.ascontiguousarray(small.to_ndarray(), np.uint8)
            shift = 0.0 if keyframe is None else _shift(keyframe, grey)
            if keyframe is None or shift >= _MIN_SHIFT:
                keyframe = grey
                travel += shift
            samples.append(_FrameMeasures(number, travel, blur(grey)))
            show("reading the video [s]", min(int(time), total), total)
    if not samples or time < 0.9 * seconds - 1:
        raise InputError(f"{path} is cut off after {time:.0f} of its {seconds:.0f} s. {_COPY_AGAIN}")
    show("reading the video [s]", total, total)
    return samples


def _sharpest_of_each_stretch(samples: list[_FrameMeasures], count: int) -> set[int]:
    """The numbers of the sharpest frames in `count` equal stretches of the camera's travel."""
    numbers, travel, blurs = np.array(samples).T
    progress = travel / travel[-1] * (count - 1)
    stretches = progress.round()
    costs = blurs * (1 + 0.5 * np.abs(progress - stretches))  # of equally sharp frames, the one in mid-stretch wins
    chosen = set()
    for stretch in np.unique(stretches):
        within = stretches == stretch
        chosen.add(int(numbers[within][costs[within].argmin()]))
    return chosen


def _picture(frame: av.VideoFrame, reformatter: VideoReformatter) -> Image.Image:
    """The frame in ordinary colours. Phones film in HDR by default, which would look washed out as it is."""
    if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
        frame = reformatter.reformat(
            frame, format="rgb24", dst_color_trc=ColorTrc.IEC61966_2_1, dst_color_primaries=ColorPrimaries.BT709
        )
    return frame.to_image()


def spread_frames(path: Path, count: int, least: int, show: ShowProgress) -> Iterator[tuple[float, Image.Image]]:
    """Select sharp frames of a video, at even steps of the camera's motion.

    Args:
        path: The video.
        count: The most frames to select.
        least: A video with fewer distinct viewpoints than this is refused.
        show: Reports progress.

    Yields:
        Each frame's time [s] and its upright picture.
    """
    samples = _measure_frames(path, show)
    if len(samples) < least:
        raise InputError(f"{path} has too few frames. Film for 30 to 60 s while you walk twice around the object.")
    if len({sample.travel for sample in samples}) < least:
        raise InputError(
            f"The camera hardly moves in {path}. Leave the object still and walk around it; a turntable does not work."
        )
    chosen = _sharpest_of_each_stretch(samples, count)
    reformatter = VideoReformatter()  # one for all the frames, since it takes seconds to set up its tone mapping
    with _opened(path) as (frames, _):
        done = 0
        for number, frame in enumerate(itertools.islice(frames, max(chosen) + 1)):
            if number in chosen:
                yield frame.time or 0.0, _picture(frame, reformatter).rotate(frame.rotation, expand=True)
                done += 1
                show("frames", done, len(chosen))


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


class ScanFrame(Record):
    """One selected frame: its file, its origin and its size [px]."""

    file: str
    origin: str
    """The photo's name, or the time in the video."""
    size: tuple[int, int]
    shrink: float
    """Its width divided by the original's."""
    blur: float
    """As `blur` measures it."""
    lens: str = ""
    """What EXIF says of the camera. Frames of one lens and size share their intrinsics."""
    focal: float | None = None
    """The focal length [px], if the photo states it."""


class _FrameList(Record):
    frames: tuple[ScanFrame, ...]


def footage_files(footage: Path) -> list[Path]:
    """The video, or the photos in the folder. Footage that is too small or too large is refused."""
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
    """A digest of the names and contents of the video or the photos, which identifies a scan of them."""
    files = footage_files(footage)
    contents = file_digests(files)
    if len(set(contents)) < len(files) / 2:
        raise InputError(f"Most photos in {footage} are copies. Keep one of each, from all around the object.")
    return digest([file.name for file in files], contents)


def _save(image: Image.Image, folder: Path, number: int, origin: str, shrunk: float = 1.0) -> ScanFrame:
    """Save a picture as frame `number`. `shrunk` is its width over the original's, if it was decoded smaller."""
    if min(image.size) < MIN_EDGE:
        raise InputError(f"{origin} is only {image.width} x {image.height} pixels. Film at 720p or more.")
    small = plain_rgb(image, min(1.0, MAX_EDGE / max(image.size)))
    file = f"{number:03d}.jpg"
    small.save(folder / file, quality=97, subsampling=0)
    shrink = shrunk * small.width / image.width
    return ScanFrame(
        file=file, origin=origin, size=small.size, shrink=shrink, blur=blur(np.asarray(small.convert("L")))
    )


def _photo(path: Path, folder: Path, number: int, upright: bool) -> ScanFrame:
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


def _photos(paths: list[Path], folder: Path, count: int, upright: bool, show: ShowProgress) -> Iterator[ScanFrame]:
    """Split the photos into at most `count` runs of consecutive names, and keep the sharpest of each."""
    for run in np.array_split(np.arange(len(paths)), min(count, len(paths))):
        frames = [_photo(paths[index], folder, int(index) + 1, upright) for index in run]
        sharpest, *spares = sorted(frames, key=lambda frame: frame.blur)
        for spare in spares:
            (folder / spare.file).unlink()
        show("frames", int(run[-1]) + 1, len(paths))
        yield sharpest


def write_frames(footage: Path, folder: Path, count: int, show: ShowProgress, upright: bool = True) -> None:
    """Select frames of the footage and save them, for `read_frames`. Footage that is mostly blurred is refused.

    Args:
        footage: A video, or a folder of photos.
        folder: An empty folder for the frames.
        count: The most frames to select.
        show: Reports progress.
        upright: Whether to apply the photos' EXIF orientation. COLMAP does not, so a user's model needs False.
    """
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
    write_record(folder / _FRAMES_FILE, _FrameList(frames=frames))


def read_frames(folder: Path) -> tuple[ScanFrame, ...]:
    """The frames that `write_frames` saved in `folder`."""
    return read_record(folder / _FRAMES_FILE, _FrameList, f"Delete {folder}, and it is made again.").frames
