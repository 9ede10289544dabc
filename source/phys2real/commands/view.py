"""`phys2real view`, and the videos that `eval` and `deploy` write with --video."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from phys2real.commands.config import (
    CommandConfig,
    host_option,
    port_option,
)
from phys2real.core.errors import InputError
from phys2real.core.options import (
    option,
)
from phys2real.core.terminal import Progress, note
from phys2real.viewer.serving import Address, serving


@dataclass(frozen=True, kw_only=True)
class ViewConfig(CommandConfig):
    """Replay the trials of an evaluation or a deployment in a browser, or render them into a video."""

    folder: Path = option("A folder that `eval` or `deploy` wrote.", metavar="FOLDER", positional=True)
    video: Path | None = option("Write a new MP4 or GIF in place of serving a page.", None, metavar="FILE")
    trials: tuple[int, ...] = option(
        "With --video: up to 6 trials to show side by side, by their numbers in the page's list. Default: each method "
        "of an evaluation on the same trial, or the first listed trial of a deployment.",
        (),
        metavar="NUMBER...",
    )
    host: str = host_option()
    port: int = port_option()

    def check(self) -> None:
        super().check()
        if self.trials and self.video is None:
            raise InputError("--trials is for --video. On the page, choose a trial from the list.")

    def main(self, stdout: TextIO) -> None:
        if self.video is not None:
            film(self.folder, self.video, self.trials)
            print(f"Video: {self.video}", file=stdout)
            return
        with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to end
            self._serve()

    def _serve(self) -> None:
        from phys2real.viewer.replay_page import ReplayPage
        from phys2real.viewer.replays import read_replays

        address = Address(self.host, self.port)
        address.require_usable()
        replays = read_replays(self.folder)
        with serving(address, "Phys2Real replay") as server:
            page = ReplayPage(server, replays)
            address.announce(server.get_port())
            note(f"{page.summary} Ctrl-C ends the replay.")
            page.run()


def require_film(video: Path, out: str | Path | None) -> None:
    """Refuse, before the trials run, a video that could not be written after them. `out` is the trials' folder."""
    from phys2real.viewer.video import require_video

    if out is not None and Path(out).resolve() == video.resolve():
        raise InputError("--video and --out are the same path. Give each its own.")
    require_video(video)


def film(folder: Path, video: Path, numbers: Sequence[int] = ()) -> None:
    """Render stored trials side by side into a video.

    Args:
        folder: A folder that `eval` or `deploy` wrote.
        video: A new MP4 or GIF file.
        numbers: The trials' numbers in the viewer's list. By default, each method of an evaluation on one trial of its
            first scenario, or the first listed trial of a deployment.
    """
    from phys2real.viewer.replays import read_replays
    from phys2real.viewer.video import MOST_PANELS, Panel, require_video, write_video

    replays = read_replays(folder)
    trials = replays.trials
    if len(numbers) > MOST_PANELS or not all(1 <= number <= len(trials) for number in numbers):
        raise InputError(f"--trials takes up to {MOST_PANELS} numbers from 1 to {len(trials)}, as the page lists them.")
    require_video(video)
    chosen = [trials[number - 1] for number in numbers] or replays.compared[:MOST_PANELS] or trials[:1]
    panels = [Panel(trial.title, trial.scenery, trial.episode()) for trial in chosen]
    with Progress() as progress:
        label = "Simulated" if replays.is_simulated else "Drawn from a real arm's log"
        write_video(video, panels, label, partial(progress.show, "video frames"))
