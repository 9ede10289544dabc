"""`phys2real demo` and `phys2real view`."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TextIO

import tyro

from phys2real.core.errors import InputError
from phys2real.viewer.serving import DEFAULT_PORT, LOOPBACK, Address


@dataclass(frozen=True, kw_only=True)
class PageOptions:
    """The options that say where a page is served."""

    host: str = LOOPBACK
    """The address that the page is served on. Any other than this lets others on the network use it."""
    port: int = DEFAULT_PORT
    """The page's port. If it is busy, the next free one is taken."""


Page = Annotated[PageOptions, tyro.conf.arg(name="")]
"""A command's last field, which gives it --host and --port at the end of its help."""


@dataclass(frozen=True)
class Demo:
    """Watch the shipped policy push, in a browser, and get in its way."""

    object: Annotated[tuple[str, ...], tyro.conf.arg(metavar="OBJECT...")] = ()
    """Object folders to offer too. The first is shown first."""
    push_anyway: bool = False
    """Also take objects, and uploads, that the rod would miss, hit with the wrist or tip over."""
    page: Page = field(default_factory=PageOptions)

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.viewing import demo

        with suppress(KeyboardInterrupt):  # it is the way to end
            demo(self.object, Address(self.page.host, self.page.port), self.push_anyway)


@dataclass(frozen=True)
class View:
    """Replay the trials of an evaluation or a deployment, in a browser or into a video."""

    folder: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="FOLDER")]
    """A folder from `eval` or `deploy`."""
    video: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Write a new MP4 or GIF, and serve no page."""
    trials: Annotated[tuple[int, ...], tyro.conf.arg(metavar="NUMBER...")] = ()
    """For the video: up to 6 trials to show side by side, by their numbers in the page's list. If left out: each
    method of an evaluation on the same trial, or a deployment's first listed."""
    page: Page = field(default_factory=PageOptions)

    def run(self, stdout: TextIO) -> None:
        from phys2real.commands.viewing import film, view

        if self.video is not None:
            film(self.folder, self.video, self.trials)
            print(f"Video: {self.video}", file=stdout)
        elif self.trials:
            raise InputError("--trials is for --video. On the page, choose a trial from the list.")
        else:
            with suppress(KeyboardInterrupt):  # it is the way to end
                view(self.folder, Address(self.page.host, self.page.port))
