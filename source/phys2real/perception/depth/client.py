"""The arm's side of the depth tracker, and the messages that pass between their two processes.

The tracker runs in a process of its own, so that it can never hold up the arm's loop. Each request gets exactly one
reply, which may be an error. A still is the median of the last frames of a static scene.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.geometry.arrays import Array
from phys2real.perception.cell_layout import CellLayout
from phys2real.perception.observations import Disturbance, SeenShape, SeenSurroundings, Sighting
from phys2real.perception.trackers.interface import Detection

if TYPE_CHECKING:
    from phys2real.perception.depth.pipeline import DepthPipeline
    from phys2real.perception.frames import DepthCamera


@dataclass(frozen=True)
class OpenCamera:
    """The first request: the factories of the camera and of the pipeline, which the tracker's process calls."""

    camera: "Callable[[], DepthCamera]"
    pipeline: "Callable[[], DepthPipeline]"


@dataclass(frozen=True)
class TrackFrame:
    """Asks for the camera's next frame to be tracked. The reply is a `FrameReport`."""

    postures: list[tuple[float, Array]]
    """The time on the frames' clock and the joint angles (7,) of each tick since the last `TrackFrame`."""
    keeps_still: bool = False
    """Whether to keep a still of the last frames for `FetchStills`, and begin the next."""


@dataclass(frozen=True)
class FrameReport:
    """The reply to a `TrackFrame`."""

    detection: Detection | None
    """The measurement; None if no new frame came, or no object is being followed."""
    captured_at: float
    has_still: bool
    """Whether enough frames for a still picture have come."""
    hint: str
    """What the user should check if no pose comes."""
    shape: SeenShape | None = None
    """The shape of an object that has no mesh, if it has changed appreciably since it was last reported."""
    disturbance: Disturbance | None = None
    surroundings: SeenSurroundings | None = None
    """All that is on the table, if it has just been surveyed again after a disturbance."""


@dataclass(frozen=True)
class PauseTracking:
    """Asks to stop following, and to begin a still picture."""


@dataclass(frozen=True)
class InspectCamera:
    """Asks to check that the still shows a table, and agrees with the calibration. The reply is a phrase about it."""


@dataclass(frozen=True)
class LocateObject:
    """Asks to find or learn the object in the still picture. The reply is its `SeenShape`, if it has no mesh."""


@dataclass(frozen=True)
class SurveyTable:
    """Asks to survey the still for obstacles and edges, and to watch for changes. The reply is `SeenSurroundings`."""

    cell: CellLayout
    """The cell as the user states it, without what earlier surveys found."""


@dataclass(frozen=True)
class FetchSeenObject:
    """Asks for what has been learned of an object that has no mesh. The reply is a pickled `SeenObject`."""

    name: str


@dataclass(frozen=True)
class FetchStills:
    """Asks for the still pictures that were kept, each with the joint angles (7,) that it was taken at, pickled."""


@dataclass(frozen=True)
class RecordFrames:
    """Asks to record frames into a new folder, or with None to stop recording.

    If frames are missing from the recording that this ends, the reply is a sentence for the user that says so.
    """

    folder: Path | None


REPLY_SECONDS = 60.0
"""The tracker's process is taken to have hung if it does not reply within this time [s]."""
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MOST_POSTURES = 200
_ENDED = "The depth tracker's process has ended. Set PHYS2REAL_DEBUG=1 to see why."


class DepthTracker:
    """A `Tracker` that starts the depth tracker's process, and exchanges messages with it.

    Only one `TrackFrame` is outstanding at a time, so the pipe can never fill.

    Args:
        opening: A pickled `OpenCamera`. It is passed on unread, so that the arm's process loads no vision library.
        in_lock_step: Whether `poll` waits for each frame's result, as it does in the simulated cell.
    """

    def __init__(self, opening: bytes, in_lock_step: bool, name: str) -> None:
        self._name = name
        self._in_lock_step = in_lock_step
        self._stack = ExitStack()
        self._pipe, theirs = Pipe()
        self._process = self._stack.enter_context(child("phys2real.perception.depth.process", theirs, **_ONE_THREAD))
        self._stack.enter_context(self._pipe)
        self._postures: deque[tuple[float, Array]] = deque(maxlen=_MOST_POSTURES)
        self._now = 0.0
        self._is_looking = False
        self.owes_still = False
        """Whether a still picture is to be kept at the next `TrackFrame`."""
        self._hint = "Check the camera's cable."
        self.has_still = False
        """Whether enough frames for a still picture have come."""
        self.shape: SeenShape | None = None
        """The newest shape of an object that has no mesh."""
        self.surroundings: SeenSurroundings | None = None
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
        """Record the joint angles (7,) at the time `now` on the frames' clock. No frame is read without them."""
        self._now = now
        self._postures.append((now, joints))

    def keep_still(self) -> None:
        """Ask for the current still to be kept, and for the next to begin. This does not block."""
        self.owes_still = True
        self.has_still = False

    def poll(self) -> dict[str, Detection]:
        try:
            report = None
            if self._is_looking and self._pipe.poll():
                report = self._receive()
            if self._postures and not self._is_looking:
                self._pipe.send(TrackFrame(list(self._postures), self.owes_still))
                self._postures.clear()
                self.owes_still = False
                self._is_looking = True
                if self._in_lock_step and self._pipe.poll(REPLY_SECONDS):
                    report = self._receive()
        except (EOFError, OSError):
            self._hint = _ENDED
            return {}
        if report is None or report.detection is None:
            return {}
        return {self._name: replace(report.detection, delay=max(self._now - report.captured_at, 0.0))}

    def pause(self) -> None:
        """Stop following, and begin a new still. This blocks, as `call` does."""
        self.call(PauseTracking())
        self.surroundings = self.disturbance = None
        self.has_still = False

    def look(self, obstacles: object = ()) -> dict[str, Sighting]:
        """Find the object in the still picture, or else learn its `shape` there, and follow it from now on."""
        self.shape = self.call(LocateObject())
        return {self._name: Sighting(self._name, "seen", None, self.shape)}

    @property
    def shapes(self) -> dict[str, SeenShape]:
        """The newest shape of each object that has no mesh."""
        return {} if self.shape is None else {self._name: self.shape}

    def survey(self, cell: CellLayout) -> SeenSurroundings:
        """Find what the still picture shows beside the object and the cell's obstacles, and watch for more."""
        surroundings = self.surroundings = self.call(SurveyTable(cell))
        return surroundings

    def call(self, request: object) -> Any:
        """Send a request and wait for its reply. The arm must be at rest, and not under our control."""
        if self._is_looking:
            self._is_looking = False
            self._reply()
        with suppress(OSError):  # `_reply` finds the pipe closed
            self._pipe.send(request)
        return self._reply()

    def hint(self, name: str | None = None) -> str:
        return self._hint

    def close(self) -> None:
        self._stack.close()

    def _receive(self) -> FrameReport:
        report: FrameReport = self._pipe.recv()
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
