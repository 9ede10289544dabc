"""The feed behind `--view`, which shows `train`, `eval` or `deploy` while it runs.

The page has a process of its own (`live_process`), at a low priority. The work never waits for it and takes no input
from it, so the page can neither hold up the arm nor command it. `live_simulation` and `live_deployment` decide what is
sent.
"""

import pickle
import queue
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.core.terminal import note
from phys2real.viewer.scene import Moment, Scenery
from phys2real.viewer.serving import Address

MOST_SHOWN = 9
"""The most environments that a page shows side by side."""
MOST_FRAMES = 30_000
"""A page that plays every clip holds about this many frames, or 300 MB, and then forgets its oldest clips."""
START_SECONDS = 60.0
"""The time limit for the page's process to start [s]."""
SILENCE_SECONDS = 20.0
"""Once the work is over, a page whose process says nothing for this long is given up."""
LOADING_SECONDS = 120.0
"""A page that plays every clip has this long for its first word. On a busy machine it builds full tables slowly."""
_LIVE_BACKLOG = 50


class PageSetup(NamedTuple):
    """The first message to the page's process. `live_page` describes the fields."""

    address: Address
    command: str
    introduction: str
    plays_every_clip: bool


class Clip(NamedTuple):
    """The start of a clip: some steps of training, a method's trials, or one trial on the arm."""

    number: int
    title: str
    sceneries: Sequence[Scenery]
    """One for each scene that is shown side by side."""
    seconds: float = 0.0
    """The clip's duration [s], or 0 if it is not known."""


class ClipFrame(NamedTuple):
    """One frame of the latest clip, with a moment for each of its scenes."""

    time: float
    """When it is played, from the clip's start [s]."""
    moments: Sequence[Moment]
    caption: str = ""


class Conclusion(NamedTuple):
    """How the latest clip ended, in a sentence."""

    text: str


class Finished(NamedTuple):
    """The last message: no more clips will come."""


type Message = Clip | ClipFrame | Conclusion | Finished


class LiveFeed:
    """Sends datagrams to the page's process from a thread of its own, so that the caller never waits.

    While `backlog` messages are waiting for that process, further frames are dropped. Nothing else ever is.
    """

    def __init__(self, datagrams: socket.socket, backlog: int = _LIVE_BACKLOG) -> None:
        self._datagrams = datagrams
        self._backlog = backlog
        self._number = 0
        self._waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, daemon=True).start()

    def begin(self, title: str, sceneries: Sequence[Scenery], seconds: float = 0.0) -> None:
        """Start a new clip.

        Args:
            title: A sentence that says what the clip shows.
            sceneries: One for each scene that is shown side by side.
            seconds: The clip's duration [s], or 0 if it is not known.
        """
        self._number += 1
        self._put(Clip(self._number, title, sceneries, seconds))

    def show(self, seconds: float, moments: Sequence[Moment], caption: str = "") -> None:
        """Add a frame to the clip, unless the page has fallen behind.

        Args:
            seconds: The frame's time since the clip's start [s].
            moments: One for each of the clip's scenes.
            caption: A line of text.
        """
        if self._waiting.qsize() < self._backlog:
            self._put(ClipFrame(seconds, moments, caption))

    def conclude(self, text: str) -> None:
        """Say how the clip ended. The page shows that once the clip has been played, and keeps it in sight."""
        self._put(Conclusion(text))

    def finish(self) -> None:
        """Say that no more clips will come, and let the thread end."""
        self._put(Finished())
        self._waiting.put(b"")

    def _put(self, message: Message) -> None:
        self._waiting.put(pickle.dumps(message))

    def _send_all(self) -> None:
        while datagram := self._waiting.get():
            with suppress(OSError):  # the page's process has gone
                self._datagrams.send(datagram)


@contextmanager
def live_page(address: Address, command: str, introduction: str, plays_every_clip: bool = False) -> Iterator[LiveFeed]:
    """Serve a page while the block runs. Afterwards, wait until an open tab has been shown the end.

    That wait is bounded, whether a tab stays open or none is ever opened.

    Args:
        address: Where to serve it. It has passed `require_usable`.
        command: The command whose work is shown, for the tab's title.
        introduction: A sentence or two that say what the page shows.
        plays_every_clip: If set, each clip is played in full and in turn, however fast it was computed, and Ctrl-C
            during the final wait ends only the page. Otherwise a new clip replaces the last one at once.
    """
    control, theirs = Pipe()
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    pipes = theirs, Connection(receiver.detach())
    with control, sender, child("phys2real.viewer.live_process", *pipes, OMP_NUM_THREADS="1") as process:
        feed = LiveFeed(sender, MOST_FRAMES if plays_every_clip else _LIVE_BACKLOG)
        try:
            control.send(PageSetup(address, command, introduction, plays_every_clip))
            address.announce(_port(control))
            try:
                yield feed
            except Phys2RealError:
                if not plays_every_clip:  # a stop that ends a deployment is an outcome too
                    _wait_for_end(feed, control)
                raise
            with suppress(*[KeyboardInterrupt] * plays_every_clip):
                _wait_for_end(feed, control, LOADING_SECONDS if plays_every_clip else SILENCE_SECONDS)
        finally:
            feed.finish()
            process.kill()  # it holds nothing that could be lost, and may be starved of time


def _port(control: Connection) -> int:
    with suppress(EOFError):
        if control.poll(START_SECONDS):
            return control.recv()
    raise Phys2RealError("The viewer did not start. Set PHYS2REAL_DEBUG=1 to see why, or leave out --view.")


def _wait_for_end(feed: LiveFeed, control: Connection, patience: float = SILENCE_SECONDS) -> None:
    """Until it is done, the page's process keeps sending its reason to go on, which the user is told once.

    Args:
        feed: The page's feed, which is finished here.
        control: Where the reasons arrive.
        patience: How long the first one may take [s].
    """
    feed.finish()
    told = ""
    with suppress(EOFError, OSError):
        while control.poll(patience) and (reason := control.recv()) is not None:
            patience = SILENCE_SECONDS
            if reason != told:
                note(told := reason)
