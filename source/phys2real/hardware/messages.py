"""What passes between the policy's process and the arm's. Each request gets one reply, which may be an error.

The arm's process's end of its exchange with the policy during a trial.

The signals that ask a deployment to stop: Ctrl-C, SIGTERM and SIGHUP.
"""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal

from phys2real.core.belief import Belief
from phys2real.geometry.arrays import Point
from phys2real.geometry.offsets import NO_OFFSET, Offset, without_offset
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.records import DeploymentFolder
from phys2real.hardware.safety import Stop
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.file import Calibration
from phys2real.perception.observations import SeenShape
from phys2real.task.settings import Tolerances
from phys2real.task.surroundings import Layout


@dataclass(frozen=True)
class Connect:
    """Asks to connect to the arm at `host`, and to the cell's tracker. It is the first request."""

    host: str
    cell: Cell
    obj: PushObject | None
    """None until a depth camera has seen it, and while that is calibrated."""
    calibration: Calibration | None
    """None while calibrating."""
    depth_tracker: bytes | None = None
    """For a depth camera: the pickled request that starts its process, whose libraries the arm's does not load."""


@dataclass(frozen=True)
class DescribeObject:
    """Asks for what a depth camera has learned of an object that has no mesh. The reply is a pickled `SeenObject`."""


@dataclass(frozen=True)
class UseObject:
    """Says what the object is from now on."""

    obj: PushObject


@dataclass(frozen=True)
class RunCameraCalibration:
    """Asks to move the rod through the poses of a calibration. Each `CalibrationProgress` must get a `PolicyReply`.

    The reply is the `Stop` that cut it short; or the pickled still pictures, each with the arm's joint angles.
    """


@dataclass(frozen=True)
class CalibrationProgress:
    """How many of its poses the rod has been shown at."""

    done: int
    total: int


@dataclass(frozen=True)
class Preflight:
    """Asks for the checks that precede a trial. The reply is a `Readiness`."""

    period: float
    """The policy's control period [s]."""


@dataclass(frozen=True)
class PreflightCheck:
    """The outcome of one check of the preflight."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@dataclass(frozen=True)
class Readiness:
    """What the preflight found."""

    checks: list[PreflightCheck]
    pose: Pose | None = None
    """The object's tracked pose, if the checks came that far."""
    landing: Point | None = None
    """Where the rod will come down, if the checks came that far."""
    cell: Cell | None = None
    """The cell with what a depth camera sees of it, if the checks came that far."""
    shape: SeenShape | None = None
    """That of an object that has no mesh."""

    @property
    def failure(self) -> PreflightCheck | None:
        """The first check that failed, or None if a trial may start."""
        return next((check for check in self.checks if check.status == "failed"), None)

    @property
    def warnings(self) -> set[str]:
        """The names of the checks that gave a warning."""
        return {check.name for check in self.checks if check.status == "warning"}


@dataclass(frozen=True)
class Recover:
    """Asks to clear a reflex. Only an operator's word leads to this."""


@dataclass(frozen=True)
class MeasureTouch:
    """Asks for one touch of a calibration. The reply is a `Touch`."""


@dataclass(frozen=True)
class RunTrial:
    """Asks for a trial. Until its `Trial` comes back, each `TrialStatus` must get an `PolicyReply`."""

    folder: DeploymentFolder
    number: int
    goals: tuple[Pose, ...]
    """The goals in turn, as the tracker would report them."""
    seconds: float
    """The time limit for each."""
    period: float
    """Seconds between two targets of the policy."""
    tolerances: Tolerances
    correction: Offset = NO_OFFSET
    """The offset that the run takes off every tracked pose."""
    true_com: Point | None = None
    """In the simulated cell, the object's centre of mass. It only goes into the record."""
    equal_yaws: float = 1
    centroid: Point = (0.0, 0.0)
    """These two say which yaws satisfy a goal, as they do in a `Scene`."""
    probing_seconds: float = 0.0
    """The longest that the policy may probe before the first goal's time begins."""
    records_frames: bool = False
    """Whether a depth camera's frames are written beside the log."""

    def corrected(self, tracked: Pose) -> Pose:
        """Where the run takes an object to be that is tracked at this pose."""
        x, y, yaw = without_offset(tracked, self.correction).tolist()
        return x, y, yaw


@dataclass(frozen=True)
class TrialStatus:
    """How a running trial stands."""

    phase: str
    """A leg of the approach, "pushing", or "waiting" while something changes on the table."""
    time: float
    """Seconds since the pushing began; 0 before."""
    pose: Pose
    """The object's tracked pose."""
    rod: Point
    force: float
    """The magnitude of the force on the rod [N]."""
    wants_target: bool
    goal_index: int
    """Which of the trial's goals is being pushed for."""
    goal: Pose
    """That goal, as the tracker would report it."""
    shape: SeenShape | None = None
    """That of an object that has no mesh, whenever the camera has refined it."""
    height: float = 0.0
    """That of the rod's tip above the table [m]."""
    obstacles: Layout | None = None
    """All of them, whenever a depth camera has found more."""


@dataclass(frozen=True)
class PolicyReply:
    """The reply to a `TrialStatus`. Without a target, it only shows that the policy's process is alive."""

    target: Point | None = None
    prior: Belief | None = None
    ensemble: Belief | None = None
    """The students' own estimate of the centre of mass, if the method uses them."""
    com: Belief | None = None
    """The belief that the policy was given."""
    stop: Stop | None = None
    """Set to end the trial."""
    is_probing: bool = False
    """Whether the target was chosen to learn from, and not to reach the goal."""


class PolicyLink[Question]:
    """Asks one question at a time, so that a stopped policy process can never fill the pipe and block the arm.

    An answer may take `timeout` seconds of the arm's clock. `wait` is how long `ask` may block for it, by the wall
    clock, which is 0 on a real arm.
    """

    def __init__(self, pipe: Connection, timeout: float, wait: float) -> None:
        self._pipe = pipe
        self._timeout = timeout
        self._wait = wait
        self.question: Question | None = None
        """The question that has not been answered yet."""
        self.asked_at = -math.inf
        self._deadline = math.inf

    def ask(self, status: Question, now: float, extra_seconds: float = 0.0) -> None:
        """Send a question, at this time of the arm's clock [s]. Its answer may take `extra_seconds` longer."""
        self._deadline = now + self._timeout + extra_seconds
        self.question = status
        self.asked_at = now
        with suppress(OSError):  # `receive` finds the pipe closed
            self._pipe.send(status)
            self._pipe.poll(self._wait * (1 + extra_seconds))  # on a busy machine, planning is slower too

    def receive(self, now: float) -> tuple[Question, PolicyReply] | None:
        """The open question and its answer, if that has come. Raises `Stop` if the policy is late, gone or failed."""
        try:
            answer = self._pipe.recv() if self._pipe.poll() else None
        except (EOFError, OSError):
            raise Stop("policy_dead", "The policy's process ended.") from None
        question = self.question
        if question is None:
            return None
        if answer is None:
            if now > self._deadline:
                raise Stop("policy_stalled", "The policy's process stopped answering. Close other programs.")
            return None
        self.question = None
        if answer.stop is not None:
            raise answer.stop
        return question, answer


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def on_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Within the block, a stop signal calls `handle` with its number and interrupts nothing."""
    previous = {}
    for number in STOP_SIGNALS:
        previous[number] = signal.signal(number, lambda received, _: handle(received))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
