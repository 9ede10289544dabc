"""The process behind `--view`. It plays what a `LiveFeed` sends, at a low priority, and ends with its parent.

For `train` and `deploy`, a new clip replaces the last one at once. For `eval`, which computes far faster than real
time, every clip is played in turn while a tab is open. The page then stops by itself, so a script never hangs on it:
`HOLD_SECONDS` after the last clip, `RELOAD_SECONDS` after the last tab has closed, or `VISITOR_SECONDS` after its start
if no tab was ever opened.
"""

import math
import os
import pickle
import select
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import viser

from phys2real.core.processes import inherited_pipes
from phys2real.core.text import one_line
from phys2real.geometry.arrays import Array
from phys2real.viewer.live import MOST_FRAMES, Clip, ClipFrame, Conclusion, Finished, Message, PageSetup
from phys2real.viewer.scene import Moment, pose_between
from phys2real.viewer.scene_view import SceneView, aim_cameras, grid_origins
from phys2real.viewer.serving import serving
from phys2real.viewer.side_panel import Inputs, as_html, describe_objects, legend

FRAME_SECONDS = 1 / 15
CATCHING_UP_SECONDS = 10.0
"""If live work runs ahead of the page, it is played at the speed that would catch up in this long [s]."""
LONGEST_CLIP_SECONDS = 20.0
"""Where every clip is played, a longer one is sped up to take this long."""
HOLD_SECONDS = 3.0
"""The end of a clip stays in sight this long, before the next one begins or the page stops."""
VISITOR_SECONDS = 30.0
"""A page that plays every clip waits this long from its start for a first tab, even if the work is over sooner."""
RELOAD_SECONDS = 5.0
"""The page waits this long after its last tab has closed, in case the tab is only being reloaded."""
NICENESS = 12
"""The process gets a fifteenth of a busy core. With less, the page loads too slowly while training fills every core."""
_LONGEST_DATAGRAM = 2**18
_MOST_CONCLUSIONS = 8
_PATH_POINTS = 200
_SENDING_SECONDS = 0.5
"""The time that the last frame is given to reach the tabs."""
_JUMP = 0.15
"""A pusher that moves farther between two moments has been reset [m]."""


def _between(before: Moment, after: Moment, share: float) -> Moment:
    """The moment at this share of the way from one to the next. A reset is not interpolated."""
    if math.dist(before.tip, after.tip) > _JUMP:
        return before
    objects = [
        first
        if first.pose is None or second.pose is None
        else first._replace(pose=pose_between(first.pose, second.pose, share))
        for first, second in zip(before.objects, after.objects, strict=True)
    ]
    return before._replace(objects=objects, tip=before.tip + share * (after.tip - before.tip))


@dataclass
class _ReceivedClip:
    """A clip, with the frames that have arrived so far."""

    clip: Clip
    frames: list[ClipFrame] = field(default_factory=list)

    @property
    def name(self) -> str:
        return one_line(f"{self.clip.number}. {self.clip.title}")


class LivePage:
    """Plays the clips of a `LiveFeed`. It has no control that reaches beyond the page."""

    def __init__(self, server: viser.ViserServer, setup: PageSetup) -> None:
        self._server = server
        self._plays_every_clip = setup.plays_every_clip
        gui = server.gui
        gui.add_html(as_html(setup.introduction, name="introduction"))
        self._list = gui.add_dropdown("Showing", [""], visible=False)
        self._choice = Inputs(self._list)
        self._status = gui.add_html(as_html("Waiting for the first frame."))
        self._outcomes = gui.add_html("")
        self._has_route = setup.command == "deploy"
        self._legend = gui.add_html(legend(self._has_route, has_push_map=False))
        aim_cameras(server)
        self._clips: list[_ReceivedClip] = []
        self._playing: _ReceivedClip | None = None
        self._conclusions: dict[int, str] = {}
        self._views: list[SceneView] = []
        self._paths: list[deque[Array]] = []
        self._row = 0
        self._time = 0.0
        self._held = 0.0
        self._unwatched = 0.0
        self._has_been_watched = False
        self.is_finished = False
        """Whether the feed has sent its last clip."""

    def take(self, message: Message) -> None:
        """Store a message from the feed."""
        if isinstance(message, Clip):
            self._add(_ReceivedClip(message))
        elif isinstance(message, ClipFrame) and self._clips:
            self._clips[-1].frames.append(message)
        elif isinstance(message, Conclusion) and self._clips:
            self._conclusions[self._clips[-1].clip.number] = message.text
        elif isinstance(message, Finished):
            self.is_finished = True

    @property
    def reason_to_go_on(self) -> str | None:
        """Why the page stays up though the feed `is_finished`, for the terminal; or None once it can stop."""
        if self._playing is None or self._has_shown_all:
            return None
        if not self._plays_every_clip:
            return None if self._unwatched else ""
        if not self._has_been_watched:
            waiting = f"Waiting up to {VISITOR_SECONDS:g} s for the page to be opened. Ctrl-C skips that."
            return waiting if self._unwatched < VISITOR_SECONDS else None
        playing = "The page is still playing the trials. Ctrl-C or closing its tab ends that."
        return playing if self._unwatched < RELOAD_SECONDS else None

    @property
    def _has_shown_all(self) -> bool:
        return self.is_finished and self._held > HOLD_SECONDS and self._playing is self._clips[-1]

    def update(self, seconds: float) -> None:
        """Play on for this long. Where every clip is played, time passes only while a tab is open."""
        is_watched = bool(self._server.get_clients())
        self._has_been_watched |= is_watched
        self._unwatched = 0.0 if is_watched else self._unwatched + seconds
        if self._playing is None or (self._plays_every_clip and not is_watched):
            return
        number = self._playing.clip.number
        following = next((each for each in self._clips if each.clip.number > number), None)
        if entered := self._choice.entered():
            self._play(next((each for each in self._clips if each.name == entered[0]), self._playing))
        elif following is not None and self._held > HOLD_SECONDS:
            self._play(following)
        else:
            self._advance(self._playing, seconds, is_complete=self.is_finished or following is not None)
        if is_watched:
            self._show(self._playing)

    def _add(self, received: _ReceivedClip) -> None:
        clips = self._clips
        while clips and (not self._plays_every_clip or sum(len(each.frames) for each in clips) > MOST_FRAMES):
            clips.pop(0)
        clips.append(received)
        if self._plays_every_clip:
            self._list.options = [each.name for each in clips]
            self._list.visible = len(clips) > 1
            self._choice.entered()  # viser changes the value if it is no longer listed
        if self._playing is None or not self._plays_every_clip:
            self._play(received)

    def _play(self, received: _ReceivedClip) -> None:
        sceneries = received.clip.sceneries
        if list(sceneries) != [view.scenery for view in self._views]:
            count = len(sceneries)
            is_arrangement = any(scenery.is_arrangement for scenery in sceneries)
            if count != len(self._views):
                aim_cameras(self._server, count, is_arrangement)
            for view in self._views:
                view.remove()
            self._views = [
                SceneView(self._server, f"/scene{index}", scenery, tuple(origin))
                for index, (scenery, origin) in enumerate(zip(sceneries, grid_origins(count), strict=True))
            ]
            for view in self._views:
                view.shows_push_map = count == 1  # in a grid it is too small to make out
            self._legend.content = legend(self._has_route, has_push_map=count == 1, is_arrangement=is_arrangement)
        self._playing = received
        self._paths = [deque(maxlen=_PATH_POINTS) for _ in sceneries]
        self._row = 0
        self._time = self._held = 0.0

    def _speed(self, received: _ReceivedClip) -> float:
        if self._plays_every_clip:
            return max(1.0, (received.clip.seconds or received.frames[-1].time) / LONGEST_CLIP_SECONDS)
        return 1 + (received.frames[-1].time - self._time) / CATCHING_UP_SECONDS

    def _advance(self, received: _ReceivedClip, seconds: float, is_complete: bool) -> None:
        frames = received.frames
        if is_complete and self._row >= len(frames) - 1:
            self._held += seconds
        if not frames:
            return
        self._time = min(max(self._time + self._speed(received) * seconds, frames[0].time), frames[-1].time)
        while self._row + 1 < len(frames) and frames[self._row + 1].time <= self._time:
            before, now = frames[max(self._row - 1, 0)], frames[self._row]
            for path, earlier, moment in zip(self._paths, before.moments, now.moments, strict=True):
                distance = math.dist(path[-1], moment.tip) if path else math.inf
                if distance > _JUMP or moment.pushed != earlier.pushed:
                    path.clear()
                if distance > 0.004:
                    path.append(moment.tip)
            self._row += 1

    def _show(self, received: _ReceivedClip) -> None:
        clip = received.clip
        is_at_end = self._row >= len(received.frames) - 1
        ended = [text for number, text in self._conclusions.items() if number < clip.number + is_at_end]
        farewell = "That was all, and this page has stopped. The terminal has the results." * self._has_shown_all
        self._outcomes.content = as_html(*ended[-_MOST_CONCLUSIONS:], farewell, name="outcomes", is_bold=True)
        if self._plays_every_clip and received.name in self._list.options:
            self._choice.show(received.name)
        if not received.frames:
            return
        before = received.frames[self._row]
        after = before if is_at_end else received.frames[self._row + 1]
        share = (self._time - before.time) / max(after.time - before.time, 1e-9)
        for view, path, first, second in zip(self._views, self._paths, before.moments, after.moments, strict=True):
            view.show(_between(first, second, share)._replace(path=np.array(path)))
        lines = [clip.title, before.caption]
        if self._plays_every_clip and (speed := self._speed(received)) > 1:
            lines.append(f"Played {speed:.2g} times as fast.")
        if len(self._views) == 1:
            lines += describe_objects(self._views[0].scenery, before.moments[0])
        self._status.content = as_html(*lines)


def _give_way() -> None:
    """Lower the priority of each thread, and of the session, since Linux shares time among sessions first."""
    niceness = max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0))  # only root may lower it
    for thread in Path("/proc/self/task").iterdir():
        os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)
    with suppress(OSError):  # not every kernel has autogroups
        Path("/proc/self/autogroup").write_text(str(niceness))


def serve(control: Connection, feed: Connection) -> None:
    """Play the feed until `control` closes.

    Args:
        control: Gives the `PageSetup`, and is sent the port. Once the feed is finished, it is sent
            `LivePage.reason_to_go_on` in every frame.
        feed: The datagram socket that a `LiveFeed` sends to.
    """
    datagrams = socket.socket(fileno=os.dup(feed.fileno()))
    setup = control.recv()
    with serving(setup.address, f"Phys2Real {setup.command}") as server:
        page = LivePage(server, setup)
        _give_way()
        control.send(server.get_port())
        last = time.monotonic()
        while not control.poll(max(0.0, last + FRAME_SECONDS - time.monotonic())):
            reading_until = time.monotonic() + FRAME_SECONDS
            while time.monotonic() < reading_until and select.select([datagrams], [], [], 0.002)[0]:
                page.take(pickle.loads(datagrams.recv(_LONGEST_DATAGRAM)))
            now = time.monotonic()
            page.update(now - last)
            last = now
            if page.is_finished:
                if (reason := page.reason_to_go_on) is None and server.get_clients():
                    time.sleep(_SENDING_SECONDS)
                control.send(reason)


if __name__ == "__main__":
    serve(*inherited_pipes())
