"""The process behind `--view`. It plays what a `LiveFeed` sends, at a low priority, and ends with its parent."""

import math
import os
import pickle
import socket
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import viser

from phys2real.children import inherited_pipes
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap
from phys2real.viewer.live import Clip, Instant
from phys2real.viewer.moments import Moment
from phys2real.viewer.serving import as_html, serving
from phys2real.viewer.table_scene import LEGEND, TableScene, face_table, grid_spacing

FRAME_SECONDS = 1 / 15
CATCHING_UP_SECONDS = 10.0
"""A simulation that runs ahead is played so much faster that its lead would be gone in this long."""
NICENESS = 12
"""It gets a fifteenth of a busy core. With less, the page loads too slowly while training fills every core."""
_LONGEST_DATAGRAM = 2**18
_MOST_WAITING = 5000
_PATH_POINTS = 200
_JUMP = 0.15
"""A rod that moves farther between two moments has been reset [m]."""


def _between(before: Moment, after: Moment, share: float) -> Moment:
    if before.pose is None or after.pose is None or math.dist(before.tip, after.tip) > _JUMP:
        return before
    change = after.pose - before.pose
    change[2] = wrap(change[2])
    return before._replace(pose=before.pose + share * change, tip=before.tip + share * (after.tip - before.tip))


class LivePage:
    """It has no control that reaches beyond the page."""

    def __init__(self, server: viser.ViserServer) -> None:
        self._server = server
        self._status = server.gui.add_html(as_html("Waiting for the first moment."))
        server.gui.add_html(LEGEND)
        face_table(server)
        self._clip: Clip | None = None
        self._tables: list[TableScene] = []
        self._paths: list[deque[Array]] = []
        self._waiting: deque[Instant] = deque(maxlen=_MOST_WAITING)
        self._time = -math.inf

    def take(self, message: Clip | Instant) -> None:
        """Take in what the feed has sent."""
        if isinstance(message, Clip) and (self._clip is None or message.number != self._clip.number):
            self._begin(message)
        elif isinstance(message, Instant) and self._clip is not None and message.clip == self._clip.number:
            self._waiting.append(message)

    def update(self, seconds: float) -> None:
        """Play on for this long."""
        waiting = self._waiting
        if self._clip is None or not waiting:
            return
        lead = waiting[-1].time - max(self._time, waiting[0].time)
        speed = 1 + lead / CATCHING_UP_SECONDS
        self._time = min(max(self._time + speed * seconds, waiting[0].time), waiting[-1].time)
        while len(waiting) > 1 and waiting[1].time <= self._time:
            for path, moment in zip(self._paths, waiting.popleft().moments, strict=True):
                distance = math.dist(path[-1], moment.tip[:2]) if path else math.inf
                if distance > _JUMP:
                    path.clear()
                if distance > 0.004:
                    path.append(moment.tip[:2])
        if not self._server.get_clients():
            return
        before = waiting[0]
        after = waiting[min(1, len(waiting) - 1)]
        share = (self._time - before.time) / max(after.time - before.time, 1e-9)
        for table, path, first, second in zip(self._tables, self._paths, before.moments, after.moments, strict=True):
            table.show(_between(first, second, share)._replace(path=np.array(path)))
        error = [before.moments[0].error] if len(self._tables) == 1 else []
        self._status.content = as_html(self._clip.title, f"{self._time:.1f} s", *error)

    def _begin(self, clip: Clip) -> None:
        if self._clip is None or list(clip.settings) != list(self._clip.settings):
            for table in self._tables:
                table.remove()
            across = math.ceil(math.sqrt(len(clip.settings)))
            self._tables = [
                TableScene(
                    self._server, f"/table{index}", setting, tuple(grid_spacing() * divmod(index, across)), across == 1
                )
                for index, setting in enumerate(clip.settings)
            ]
            face_table(self._server, across)
        self._clip = clip
        self._paths = [deque(maxlen=_PATH_POINTS) for _ in clip.settings]
        self._waiting.clear()
        self._time = -math.inf


def _give_way() -> None:
    """Lower the priority of each thread, and of the session, since Linux shares time among sessions first."""
    niceness = max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0))  # only root may lower it
    for thread in Path("/proc/self/task").iterdir():
        os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)
    with suppress(OSError):  # not every kernel has autogroups
        Path("/proc/self/autogroup").write_text(str(niceness))


def serve(control: Connection, feed: Connection) -> None:
    """`control` gives the address, is told the port and of the first visitor, and closes when the work is over."""
    datagrams = socket.socket(fileno=os.dup(feed.fileno()))
    with serving(control.recv(), "Phys2Real") as server:
        page = LivePage(server)
        _give_way()
        control.send(server.get_port())
        has_had_visitor = False
        last = time.monotonic()
        while not control.poll():
            datagrams.settimeout(FRAME_SECONDS)
            with suppress(TimeoutError):
                page.take(pickle.loads(datagrams.recv(_LONGEST_DATAGRAM)))
            if (now := time.monotonic()) - last >= FRAME_SECONDS:
                page.update(now - last)
                last = now
            if not has_had_visitor and server.get_clients():
                has_had_visitor = True
                control.send(None)


if __name__ == "__main__":
    serve(*inherited_pipes())
