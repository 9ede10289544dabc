"""What the demo's two pages share, and `Demo`, which shows one of them at a time.

All tabs show and change the same simulation, and it runs only while a tab is open.
"""

import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import viser

from phys2real.core.errors import Phys2RealError
from phys2real.core.text import printable
from phys2real.viewer.side_panel import as_banner, as_html

FRAME_SECONDS = 1 / 30
LONGEST_FRAME = 0.25
"""The most time that one frame simulates [s]. After a longer pause, the simulation falls behind real time."""


class InteractivePage(ABC):
    """A page whose controls change a simulation.

    Only `update` changes the simulation, so that it is changed from one thread. A button's callback queues its work.
    """

    def __init__(self, server: viser.ViserServer, introduction: str) -> None:
        self._server = server
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        server.gui.add_html(as_html(introduction, name="introduction"))
        self._message = server.gui.add_html("")

    @abstractmethod
    def update(self, seconds: float) -> None:
        """Apply the user's input, simulate this many seconds, and show the result."""

    def close(self) -> None:  # noqa: B027 (most pages have nothing to end)
        """End any work that goes on beside the page's thread."""

    def _add_overlay(self, legend: str) -> None:
        """Add the status and the legend, in a panel that stays in sight while the controls are scrolled."""
        overlay = self._server.gui.add_panel()
        with overlay.add_tab("Status and legend"):
            self._status = self._server.gui.add_html("")
            self._server.gui.add_html(legend)
        overlay.float(x=8, y=8, width=310)

    def _take_input(self, *entries: Callable[[], object]) -> None:
        """Call the functions that follow the controls, and then do the queued work. A refusal becomes the message."""
        clicks = [self._work.get() for _ in range(self._work.qsize())]  # an entry that preceded a click is taken first
        for work in (*entries, *clicks):
            try:
                work()
            except Phys2RealError as error:
                self._say(str(error))

    def _queued(self, work: Callable[[], object]) -> Callable[[Any], None]:
        """A callback that queues `work`, unless it was this page that changed the control."""
        return lambda event: None if event.client is None else self._work.put(work)

    def _download(self, make: Callable[[], tuple[str, bytes]]) -> Callable[[Any], None]:
        """A callback that sends a file, whose name and content `make` gives, to the tab that clicked."""
        return lambda event: self._work.put(lambda: event.client.send_file_download(*make(), save_immediately=True))

    def _say(self, *lines: str) -> None:
        """Show these lines in place of the last message. With none, that is removed."""
        self._message.content = as_banner(*lines)


def as_comments(lines: Iterable[str]) -> str:
    """The lines as comments of a TOML file."""
    return "".join(f"# {line}\n" for line in printable("\n".join(lines)).split("\n"))


class Demo:
    """Shows one page, under a button for each of the others.

    Args:
        server: The server that shows the pages.
        pages: A function that builds each page, by the label of the button that leads to it. The first is shown first.
    """

    def __init__(self, server: viser.ViserServer, pages: Mapping[str, Callable[[], InteractivePage]]) -> None:
        self._server = server
        self._pages = pages
        self._wanted = next(iter(pages))
        self._open()

    def run(self) -> None:
        """Push in real time while any tab is open, until Ctrl-C."""
        last = time.monotonic()
        try:
            while True:
                now = time.monotonic()
                self.update(min(now - last, LONGEST_FRAME) if self._server.get_clients() else 0.0)
                last = now
                time.sleep(max(0.0, now + FRAME_SECONDS - time.monotonic()))
        finally:
            self.page.close()

    def update(self, seconds: float) -> None:
        """Turn to the page whose button was clicked, if any, and run the present one for this many seconds."""
        if self._wanted != self._shown:
            self.page.close()
            self._server.scene.reset()
            self._server.gui.reset()
            self._server.gui.main_panel.dock_right()
            self._open()
        self.page.update(seconds)

    def _open(self) -> None:
        self._shown = shown = self._wanted
        for label in self._pages:
            if label != shown:
                self._server.gui.add_button(label, color="green").on_click(self._asking_for(label))
        self.page = self._pages[shown]()

    def _asking_for(self, label: str) -> Callable[[Any], None]:
        return lambda event: setattr(self, "_wanted", label)
