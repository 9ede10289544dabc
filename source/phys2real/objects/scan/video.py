"""Choosing sharp frames at even steps of the camera's motion. Only one frame is in memory at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from phys2real.errors import InputError
from phys2real.objects.scan.sharpness import EDGE, blur
from phys2real.objects.scan.stages import Show

MAX_SECONDS = 20 * 60
MAX_PIXELS = 40 * 10**6
_LOOKS_PER_SECOND = 15
_STEP = 0.015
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
        return _STEP * (after.std() > 2 * before.std() + 1)  # a blank picture is left behind once there is detail
    moved, found, _ = cv2.calcOpticalFlowPyrLK(before, after, corners, corners.copy())
    shifts = np.where(found.ravel(), np.linalg.norm(moved - corners, axis=-1).ravel(), np.inf) / max(before.shape)
    return min(float(np.median(shifts)), 4 * _STEP)


def _survey(path: Path, show: Show) -> NDArray[np.float64]:
    """Rows of a frame's number, the camera's travel until then, and its blur."""
    rows, anchor, travel, start, time, looked = [], None, 0.0, None, 0.0, -math.inf
    with _opened(path) as (frames, seconds):
        for number, frame in enumerate(frames):
            start = frame.time if start is None else start
            time = frame.time - start if frame.time is not None and start is not None else number / 30
            if abs(time - looked) < 0.9 / _LOOKS_PER_SECOND:
                continue
            if anchor is None:
                shrink = min(1.0, EDGE / max(frame.width, frame.height))
                width, height = (max(2, round(shrink * side)) for side in (frame.width, frame.height))
            grey = np.ascontiguousarray(
                frame.reformat(width, height, "gray", interpolation="AREA").to_ndarray(), np.uint8
            )
            shift = _shift(anchor, grey) if anchor is not None else 0.0
            if anchor is None or shift >= _STEP:
                anchor, travel = grey, travel + shift
            rows.append((number, travel, blur(grey)))
            looked = time
            show("reading the video [s]", min(int(time), math.ceil(seconds)), math.ceil(seconds))
    if not rows or time < 0.9 * seconds - 1:
        raise InputError(f"{path} is cut off after {time:.0f} of its {seconds:.0f} s. {_COPY_AGAIN}")
    show("reading the video [s]", math.ceil(seconds), math.ceil(seconds))
    return np.array(rows)


def spread_frames(path: Path, count: int, least: int, show: Show) -> Iterator[tuple[float, Image.Image]]:
    """The times [s] and upright pictures of up to `count` frames."""
    numbers, travel, blurs = _survey(path, show).T
    if len(numbers) < least:
        raise InputError(f"{path} has too few frames. Film for 30 to 60 s while you walk twice around the object.")
    if len(np.unique(travel)) < least:
        raise InputError(
            f"The camera hardly moves in {path}. Leave the object still and walk around it; a turntable does not work."
        )
    place = travel / travel[-1] * (count - 1)
    stretch = place.round()
    cost = blurs * (1 + 0.5 * np.abs(place - stretch))  # of equally sharp frames, the one in mid-stretch
    chosen = {int(numbers[stretch == each][cost[stretch == each].argmin()]) for each in np.unique(stretch)}
    with _opened(path) as (frames, _):
        done = 0
        for number, frame in zip(range(max(chosen) + 1), frames, strict=False):
            if number in chosen:
                yield frame.time or 0.0, frame.to_image().rotate(frame.rotation, expand=True)
                show("frames", done := done + 1, len(chosen))
