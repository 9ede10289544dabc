"""The arm's side of the depth tracker, and the messages that pass between their two processes.

The tracker runs in a process of its own, so that it can never hold up the arm's loop. Each request gets exactly one
reply, which may be an error. A still is the median of the last frames of a static scene.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.geometry.arrays import Array, Point
from phys2real.perception.cell_layout import CellLayout
from phys2real.perception.observations import Disturbance, SeenShape, SeenSurroundings, Sighting
from phys2real.perception.trackers.interface import Detection
from phys2real.task.surroundings import Layout

if TYPE_CHECKING:
    from phys2real.perception.depth.surface import SurfaceModel


class WantedObject(NamedTuple):
    """An object that the depth camera is to find."""

    surface: "SurfaceModel | None" = None
    """The surface of its mesh. With None, the camera learns the shape of the thing that it sees."""
    point: Point | None = None
    """Roughly where it is at first, in the base frame [m], if other things could be taken for it."""


@dataclass(frozen=True)
class TrackFrame:
    """Asks for the camera's next frame to be tracked. The reply is a `FrameReport`."""

    postures: list[tuple[float, Array]]
    """The time on the frames' clock and the arm's posture at each tick since the last `TrackFrame`."""
    keeps_still: bool = False
    """Whether to keep a still of the last frames for `FetchStills`, and begin the next."""


@dataclass(frozen=True)
class FrameReport:
    """The reply to a `TrackFrame`."""

    detections: Mapping[str, Detection]
    """A measurement of each object that has been found; none if no new frame came, or none is being followed."""
    captured_at: float
    has_still: bool
    """Whether enough frames for a still picture have come."""
    hint: str
    """What the user should check if no frame comes."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """What the user should check for each object that has no pose in the last frame."""
    shapes: Mapping[str, SeenShape] = field(default_factory=dict)
    """The learned shapes that have changed appreciably since they were last reported."""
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
class FindObjects:
    """Asks to account for every object in the still picture, and to follow them from now on.

    The reply is their `Sighting`s by name, and a sentence on each thing that could not be taken as an object.
    """

    obstacles: Layout
    """What the user has listed as obstacles, and so is no object."""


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
    """Asks for the still pictures that were kept, each with the arm's posture at that time, pickled."""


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
        opening: A pickled `pipeline.OpenCamera`. It is passed on unread, so the arm's process loads no vision library.
        in_lock_step: Whether `poll` waits for each frame's result, as it does in the simulated cell.
    """

    def __init__(self, opening: bytes, in_lock_step: bool) -> None:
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
        self._doubts: Mapping[str, str] = {}
        self.has_still = False
        """Whether enough frames for a still picture have come."""
        self.sightings: dict[str, Sighting] = {}
        """What the last `look` found."""
        self.passed_over: list[str] = []
        """For the user, a sentence on each thing that the last `look` could not take as an object."""
        self.shapes: Mapping[str, SeenShape] = {}
        """The newest shape of each object that has no mesh. The mapping is replaced whenever one changes."""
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

    def note_arm(self, now: float, posture: Array) -> None:
        """Record the arm's posture at the time `now` on the frames' clock. No frame is read without one."""
        self._now = now
        self._postures.append((now, posture))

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
            self._hint, self._doubts = _ENDED, {}
            return {}
        if report is None:
            return {}
        delay = max(self._now - report.captured_at, 0.0)
        return {name: replace(detection, delay=delay) for name, detection in report.detections.items()}

    def pause(self) -> None:
        """Stop following, and begin a new still. This blocks, as `call` does."""
        self.call(PauseTracking())
        self.surroundings = self.disturbance = None
        self.has_still = False

    def look(self, obstacles: Layout = ()) -> dict[str, Sighting]:
        """Account for every object in the still picture, and follow them from now on.

        An object keeps its name and its frame from one look to the next. What lies in the `obstacles` is no object.
        """
        self.sightings, self.passed_over = self.call(FindObjects(obstacles))
        self.shapes = {name: each.shape for name, each in self.sightings.items() if each.shape is not None}
        return self.sightings

    def survey(self, cell: CellLayout) -> SeenSurroundings:
        """Find what the still picture shows beside the objects and the cell's obstacles, and watch for more."""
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
        doubts = (doubt for each, doubt in self._doubts.items() if name in (None, each))
        return next(doubts, self._hint)

    def close(self) -> None:
        self._stack.close()

    def _receive(self) -> FrameReport:
        report: FrameReport = self._pipe.recv()
        self._is_looking = False
        self._hint, self._doubts = report.hint, report.doubts
        self.has_still = report.has_still and not self.owes_still
        if report.shapes:
            self.shapes = {**self.shapes, **report.shapes}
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
