"""The depth tracker as the arm's process sees it: a process of its own, which can never hold up the arm's loop."""

from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import Pipe
from typing import Any

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.geometry.arrays import Array
from phys2real.hardware.cell import Cell
from phys2real.perception.observations import Disturbance, SeenShape, Surroundings
from phys2real.perception.trackers.depth_messages import Locate, Look, Pause, Report, Survey
from phys2real.perception.trackers.sighting import Sighting

REPLY_SECONDS = 60.0
"""The tracker's process is taken to hang after this long."""
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MOST_POSTURES = 200
_ENDED = "The depth tracker's process has ended. Set PHYS2REAL_DEBUG=1 to see why."


class DepthTracker:
    """A `Tracker` that `opening`, a pickled `Open`, starts. With `in_lock_step`, `poll` waits for the process.

    One `Look` is open at a time, so the pipe can never fill.
    """

    def __init__(self, opening: bytes, in_lock_step: bool) -> None:
        self._in_lock_step = in_lock_step
        self._stack = ExitStack()
        self._pipe, theirs = Pipe()
        self._process = self._stack.enter_context(
            child("phys2real.perception.trackers.depth_process", theirs, **_ONE_THREAD)
        )
        self._stack.enter_context(self._pipe)
        self._postures: deque[tuple[float, Array]] = deque(maxlen=_MOST_POSTURES)
        self._now = 0.0
        self._is_looking = False
        self.owes_still = False
        """Whether a still picture is to be kept at the next `Look`."""
        self._hint = "Check the camera's cable."
        self.has_still = False
        """Whether enough frames for a still picture have come."""
        self.shape: SeenShape | None = None
        """The newest shape of an object that has no mesh."""
        self.surroundings: Surroundings | None = None
        """What the newest survey since `pause` found."""
        self.disturbance: Disturbance | None = None
        """What has changed on the table since that survey."""
        try:
            self._pipe.send_bytes(opening)
            self._reply()
        except BaseException:
            self.close()
            raise

    def note_arm(self, now: float, joints: Array) -> None:
        """Take in the joint angles (7,) at this time of the frames' clock. Frames are read only while these come."""
        self._now = now
        self._postures.append((now, joints))

    def keep_still(self) -> None:
        """Have the still picture kept, without waiting, and begin the next."""
        self.owes_still = True
        self.has_still = False

    def poll(self) -> Sighting | None:
        try:
            report = None
            if self._is_looking and self._pipe.poll():
                report = self._receive()
            if self._postures and not self._is_looking:
                self._pipe.send(Look(list(self._postures), self.owes_still))
                self._postures.clear()
                self.owes_still = False
                self._is_looking = True
                if self._in_lock_step and self._pipe.poll(REPLY_SECONDS):
                    report = self._receive()
        except (EOFError, OSError):
            self._hint = _ENDED
            return None
        if report is None or report.sighting is None:
            return None
        return replace(report.sighting, delay=max(self._now - report.captured_at, 0.0))

    def pause(self) -> None:
        """Stop following, and begin a still picture. Like `call`, this waits."""
        self.call(Pause())
        self.surroundings = self.disturbance = None
        self.has_still = False

    def locate(self) -> None:
        """Find the object in the still picture, or else learn its `shape` there, and follow it from now on."""
        self.shape = self.call(Locate())

    def survey(self, cell: Cell) -> Surroundings:
        """Find what the still picture shows beside the object and the cell's obstacles, and watch for more."""
        surroundings = self.surroundings = self.call(Survey(cell))
        return surroundings

    def call(self, request: object) -> Any:
        """Send a request and wait for its reply. The arm must be at rest, and not under our control."""
        if self._is_looking:
            self._is_looking = False
            self._reply()
        with suppress(OSError):  # `_reply` finds the pipe closed
            self._pipe.send(request)
        return self._reply()

    def hint(self) -> str:
        return self._hint

    def close(self) -> None:
        self._stack.close()

    def _receive(self) -> Report:
        report: Report = self._pipe.recv()
        self._is_looking = False
        self._hint = report.hint
        self.has_still = report.has_still and not self.owes_still
        self.shape = report.shape or self.shape
        self.surroundings = report.surroundings or self.surroundings
        self.disturbance = report.disturbance
        return report

    def _reply(self) -> Any:
        try:
            if not self._pipe.poll(REPLY_SECONDS):
                self._process.kill()
                raise Phys2RealError("The depth tracker's process hung and was ended. Check the camera's cable.")
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise Phys2RealError(_ENDED) from None
        if isinstance(reply, Phys2RealError):
            raise reply
        return reply
