"""Showing work as it runs. The page has a process of its own, which is sent moments and cannot affect the work."""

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
from phys2real.viewer.moments import Moment, Setting
from phys2real.viewer.serving import Address

MOST_SHOWN = 9
MOST_INSTANTS = 30_000
"""A page that plays every clip holds about this many instants, or 300 MB, and then forgets its oldest clips."""
START_SECONDS = 60.0
SILENCE_SECONDS = 20.0
"""Once the work is over, a page whose process says nothing for this long is given up."""
_LIVE_BACKLOG = 50


class PageSetup(NamedTuple):
    """What the page's process is told first."""

    address: Address
    command: str
    introduction: str
    plays_every_clip: bool


class Clip(NamedTuple):
    """Tables that are shown side by side: some steps of training, a method's trials, or one trial on the arm."""

    number: int
    title: str
    settings: Sequence[Setting]
    seconds: float = 0.0
    """How long it will last, if that is known."""


class Instant(NamedTuple):
    """A moment for each table of the latest clip."""

    time: float
    """When it is played, from the clip's start [s]."""
    moments: Sequence[Moment]
    caption: str = ""


class Conclusion(NamedTuple):
    """How the latest clip ended, in a sentence."""

    text: str


class Finished(NamedTuple):
    """The last message: no more clips will come."""


type Message = Clip | Instant | Conclusion | Finished


class LiveFeed:
    """Sends datagrams to the page's process from a thread of its own, so that the caller never waits.

    While `backlog` messages are waiting for that process, further instants are dropped. Nothing else ever is.
    """

    def __init__(self, datagrams: socket.socket, backlog: int = _LIVE_BACKLOG) -> None:
        self._datagrams = datagrams
        self._backlog = backlog
        self._number = 0
        self._waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, daemon=True).start()

    def begin(self, title: str, settings: Sequence[Setting], seconds: float = 0.0) -> None:
        """Start a new clip, with a table for each of `settings`. It will last for `seconds`, if that is known."""
        self._number += 1
        self._put(Clip(self._number, title, settings, seconds))

    def show(self, seconds: float, moments: Sequence[Moment], caption: str = "") -> None:
        """Add the tables' moments at this time of the clip, with a line of text."""
        if self._waiting.qsize() < self._backlog:
            self._put(Instant(seconds, moments, caption))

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
        feed = LiveFeed(sender, MOST_INSTANTS if plays_every_clip else _LIVE_BACKLOG)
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
                _wait_for_end(feed, control)
        finally:
            feed.finish()
            process.kill()  # it holds nothing that could be lost, and may be starved of time


def _port(control: Connection) -> int:
    with suppress(EOFError):
        if control.poll(START_SECONDS):
            return control.recv()
    raise Phys2RealError("The viewer did not start. Set PHYS2REAL_DEBUG=1 to see why, or leave out --view.")


def _wait_for_end(feed: LiveFeed, control: Connection) -> None:
    """Until it is done, the page's process keeps sending its reason to go on, which the user is told once."""
    feed.finish()
    told = ""
    with suppress(EOFError, OSError):
        while control.poll(SILENCE_SECONDS) and (reason := control.recv()) is not None:
            if reason != told:
                note(told := reason)
