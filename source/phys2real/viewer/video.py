"""Writing trials into a video, one or several side by side."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from phys2real.core.episode import Episode
from phys2real.core.errors import InputError
from phys2real.core.files import require_new_file
from phys2real.core.text import printable
from phys2real.viewer.moments import Moment, Setting, moment_at

MOST_PANELS = 6
LAST_SECONDS = 1.0
"""A video goes on this long after everything has come to rest."""
_AT_REST = 0.002
"""A rod that stays within this of where it ends is at rest [m]."""


class Format(NamedTuple):
    width: int
    height: int
    rate: int
    speed: float
    """Seconds of the trial for each of the video."""


FORMATS = {".mp4": Format(1280, 720, 30, 1.0), ".gif": Format(640, 360, 10, 1.5)}


class Panel(NamedTuple):
    """One trial in a video."""

    title: str
    setting: Setting
    episode: Episode


def require_video(path: Path) -> None:
    """Refuse now, before any trial is run, a video that could not be written."""
    from phys2real.viewer.rendering import open_gl

    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--video writes MP4 or GIF, and {path.name} is neither. End its name in .mp4 or .gif.")
    require_new_file(path, "--video")
    open_gl().free()


def moving_seconds(episode: Episode) -> float:
    """How long after its start the rod last moved."""
    is_away = np.linalg.norm(episode.rod - episode.rod[-1], axis=1) > _AT_REST
    last = min(int(np.flatnonzero(is_away).max(initial=-1)) + 1, len(episode.t) - 1)
    return float(episode.t[last] - episode.t[0])


def write_video(
    path: Path, panels: Sequence[Panel], note: str, show: Callable[[int, int], object] = lambda *done: None
) -> None:
    """Write the file whole or not at all. `note` stands in a corner; `show` is told the frames done and in all."""
    form = FORMATS[path.suffix.lower()]
    seconds = max(moving_seconds(panel.episode) for panel in panels) + LAST_SECONDS
    times = np.arange(0, seconds, form.speed / form.rate)
    note += f", {form.speed:g} times as fast" * (form.speed != 1)

    def pictures() -> Iterator[Image.Image]:
        for done, picture in enumerate(_pictures(panels, times, form, note), start=1):
            yield picture
            show(done, len(times))

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with closing(pictures()) as frames:  # type: ignore[type-var]
            (_write_gif if path.suffix.lower() == ".gif" else _write_mp4)(partial, frames, form)
        require_new_file(path, "--video")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_mp4(path: Path, pictures: Iterator[Image.Image], form: Format) -> None:
    with av.open(os.fspath(path.absolute()), "w", format="mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=form.rate, options={"preset": "veryfast", "crf": "20"})
        stream.width = form.width
        stream.height = form.height
        stream.pix_fmt = "yuv420p"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())


def _write_gif(path: Path, pictures: Iterator[Image.Image], form: Format) -> None:
    """All frames share one palette, without dithering, so that what stands still is stored once."""
    frames = list(pictures)
    sample = Image.fromarray(np.vstack([np.asarray(each) for each in frames[:: math.ceil(len(frames) / 4)]]))
    palette = sample.quantize(127, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=1000 // form.rate, loop=0, optimize=True)


def _pictures(panels: Sequence[Panel], times: np.ndarray, form: Format, note: str) -> Iterator[Image.Image]:
    from phys2real.viewer.rendering import Renderer, open_gl

    rows = 1 if len(panels) <= 3 else 2
    columns = math.ceil(len(panels) / rows)
    width = form.width // columns
    height = form.height // rows
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), max(11, min(height, width) // 28))
    with ExitStack() as stack:
        stack.callback(open_gl().free)
        settings = {id(panel.setting): panel.setting for panel in panels}
        renderers = {key: stack.enter_context(closing(Renderer(each, width, height))) for key, each in settings.items()}
        for time in times:
            whole = Image.new("RGB", (form.width, form.height))
            for index, panel in enumerate(panels):
                moment = moment_at(panel.episode, time)
                picture = Image.fromarray(renderers[id(panel.setting)].render(moment))
                _caption(picture, font, [printable(panel.title), *_figures(moment)], at_top=True)
                whole.paste(picture, (index % columns * width, index // columns * height))
            _caption(whole, font, [f"{time:.1f} s. {note}"], at_top=False)
            yield whole


def _figures(moment: Moment) -> list[str]:
    if moment.belief is None:
        return [moment.error]
    sigma_x, sigma_y = moment.belief.sigma
    return [moment.error, f"centre of mass ± {100 * max(sigma_x, sigma_y):.1f} cm"]


def _caption(picture: Image.Image, font: ImageFont.FreeTypeFont, lines: list[str], at_top: bool) -> None:
    draw = ImageDraw.Draw(picture, "RGBA")
    text = "\n".join(" ".join(line.split())[:90] for line in lines)
    margin = font.size / 2
    _, _, width, _ = draw.multiline_textbbox((0, 0), text, font)
    height = 1.2 * font.size * len(lines)
    top = margin if at_top else picture.height - height - 2 * margin
    draw.rectangle((margin, top, width + 2 * margin, top + height + margin), fill=(20, 24, 30, 190))
    draw.multiline_text((1.5 * margin, top + margin / 2), text, "white", font, spacing=0.25 * font.size)
