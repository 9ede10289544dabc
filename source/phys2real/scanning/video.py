"""Choosing sharp frames at even steps of the camera's motion. Only one frame is in memory at a time."""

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
from PIL import Image

from phys2real.core.errors import InputError
from phys2real.scanning.sharpness import EDGE, blur
from phys2real.scanning.stages import ShowProgress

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


class _Sample(NamedTuple):
    """What was measured of one frame."""

    number: int
    travel: float
    """How far the picture has shifted since the start, in lengths of its long side."""
    blur: float


def _measure_frames(path: Path, show: ShowProgress) -> list[_Sample]:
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
                shrink = min(1.0, EDGE / max(frame.width, frame.height))
                width, height = (max(2, round(shrink * side)) for side in (frame.width, frame.height))
            small = frame.reformat(width, height, "gray", interpolation="AREA")
            grey = np.ascontiguousarray(small.to_ndarray(), np.uint8)
            shift = 0.0 if keyframe is None else _shift(keyframe, grey)
            if keyframe is None or shift >= _MIN_SHIFT:
                keyframe = grey
                travel += shift
            samples.append(_Sample(number, travel, blur(grey)))
            show("reading the video [s]", min(int(time), total), total)
    if not samples or time < 0.9 * seconds - 1:
        raise InputError(f"{path} is cut off after {time:.0f} of its {seconds:.0f} s. {_COPY_AGAIN}")
    show("reading the video [s]", total, total)
    return samples


def _sharpest_of_each_stretch(samples: list[_Sample], count: int) -> set[int]:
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
    """The times [s] and upright pictures of up to `count` frames. A video of under `least` viewpoints is refused."""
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
