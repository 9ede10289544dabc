"""Showing work as it runs. The page has a process of its own, which hears of moments and can say nothing back."""

import pickle
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

from phys2real.children import child
from phys2real.errors import Phys2RealError
from phys2real.viewer.moments import Moment, Setting
from phys2real.viewer.serving import Address

MOST_TABLES = 9
START_SECONDS = 60.0
VISITOR_SECONDS = 30.0
"""Work that is over quickly waits this long for a browser to open the page."""
_REPEAT_SECONDS = 1.0
"""What a clip shows is sent again this often, in case it was dropped."""


class Clip(NamedTuple):
    """Tables that are shown side by side, from now on."""

    number: int
    title: str
    settings: Sequence[Setting]


class Instant(NamedTuple):
    """A moment for each table of a clip."""

    clip: int
    time: float
    moments: Sequence[Moment]


class LiveFeed:
    """Sends datagrams to the page's process. It never waits: what that process is too slow for is dropped."""

    def __init__(self, datagrams: socket.socket) -> None:
        self._datagrams = datagrams
        self._number = 0
        self._clip = b""
        self._announced_at = 0.0

    def begin(self, title: str, settings: Sequence[Setting]) -> None:
        """Start a new clip."""
        self._number += 1
        self._clip = pickle.dumps(Clip(self._number, title, settings))
        self._announced_at = -_REPEAT_SECONDS

    def show(self, seconds: float, moments: Sequence[Moment]) -> None:
        """Add the tables' moments at this time of the clip."""
        with suppress(OSError):  # the socket is full, or the page's process has gone
            if time.monotonic() - self._announced_at > _REPEAT_SECONDS:
                self._datagrams.send(self._clip, socket.MSG_DONTWAIT)
                self._announced_at = time.monotonic()
            self._datagrams.send(pickle.dumps(Instant(self._number, seconds, moments)), socket.MSG_DONTWAIT)


@contextmanager
def live_page(address: Address, waits_for_visitor: bool = False) -> Iterator[LiveFeed]:
    """Serve a page for as long as the block lasts, at an address that has passed `require_usable`."""
    control, theirs = Pipe()
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with child("phys2real.viewer.live_process", theirs, Connection(receiver.detach()), OMP_NUM_THREADS="1") as process:
        try:
            with control, sender:
                control.send(address)
                address.announce(_port(control))
                if waits_for_visitor:
                    control.poll(VISITOR_SECONDS)
                yield LiveFeed(sender)
        finally:
            process.kill()  # it holds nothing that could be lost, and may be starved of time


def _port(control: Connection) -> int:
    with suppress(EOFError):
        if control.poll(START_SECONDS):
            return control.recv()
    raise Phys2RealError("The viewer did not start. Set PHYS2REAL_DEBUG=1 to see why, or leave out --view.")
