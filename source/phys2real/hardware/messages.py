"""The messages between the policy's process and the arm's, and the signals that stop both.

Each request gets one reply, which may be a `Phys2RealError`. While the arm moves the roles are reversed: the arm's
process sends a status, and the policy's process must answer it in time (`PolicyLink`).
"""

import math
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

from phys2real.core.belief import Belief
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Point, Vector3
from phys2real.geometry.offsets import NO_OFFSET, Offset, without_offset
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import Cell
from phys2real.hardware.records import DeploymentFolder, TrialRecord
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.file import Calibration
from phys2real.perception.cell_layout import CellWorkspace
from phys2real.perception.observations import SeenShape
from phys2real.task.settings import Tolerances
from phys2real.task.surroundings import Layout


@dataclass(frozen=True)
class Connect:
    """Asks to connect to the arm at the address `host`, and to the cell's tracker. It is the first request."""

    host: str
    cell: Cell
    objects: Mapping[str, PushObject]
    """The objects, by name. One that a depth camera has yet to see is left out, and comes with `UseObject`."""
    calibration: Calibration | None
    """It gives the table's plane, and locates each object that has none of its own. None while calibrating."""
    depth_tracker: bytes | None = None
    """For a depth camera: the request that starts its process. It stays pickled, so that the arm's process does not
    load its libraries."""
    marker_calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    """For several markers: each object's own calibration, by name."""


@dataclass(frozen=True)
class DescribeObject:
    """Asks for what a depth camera has learned of an object that has no mesh. The reply is a pickled `SeenObject`."""

    name: str | None = None
    """Here and in the other requests, None names the only object."""


@dataclass(frozen=True)
class UseObject:
    """Adds or replaces an object that the safety checks assume."""

    name: str | None
    obj: PushObject


@dataclass(frozen=True)
class UseWorkspace:
    """Narrows the workspace, for a tall object that a depth camera has found. A `Look` or a `Preflight` must follow."""

    workspace: CellWorkspace


@dataclass(frozen=True)
class RunCameraCalibration:
    """Asks to move the pusher through the poses of a depth camera's calibration.

    Each `CalibrationProgress` must get a `PolicyReply`. The final reply is the `Stop` that cut the motion short, or the
    pickled depth frames, each with the arm's posture.
    """


@dataclass(frozen=True)
class CalibrationProgress:
    """At how many of the calibration's poses the camera has taken its picture."""

    done: int
    total: int


@dataclass(frozen=True)
class CheckArm:
    """Asks for the conformance test of the arm's driver.

    Each `CalibrationProgress` must get a `PolicyReply`. The final reply is a `Readiness` with the clauses' outcomes.
    """

    may_move: bool
    """False tries only the clauses that read."""


@dataclass(frozen=True)
class Look:
    """Asks to check the arm at rest, and to find all the objects. The reply is a `Readiness`."""


@dataclass(frozen=True)
class Preflight:
    """Asks for a `Look`, and for the checks that precede a trial of one object. The reply is a `Readiness`."""

    period: float
    """The policy's control period [s]."""
    pushed: str | None = None
    """The name of the object that is to be pushed."""
    landing: Point | None = None
    """As in `RunTrial`."""
    looks_again: bool = True
    """False keeps the force's tare and a depth camera's search and survey, from a `Look` that was just made."""
    absent: tuple[str, ...] = ()
    """The objects that are known to be off the table. Any other whose marker is missing fails the checks."""


@dataclass(frozen=True)
class PreflightCheck:
    """The outcome of one pre-flight check."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@dataclass(frozen=True)
class Readiness:
    """The outcome of all the pre-flight checks."""

    checks: list[PreflightCheck]
    pose: Pose | None = None
    """The tracked pose of the object that is to be pushed, if the checks came that far."""
    landing: Point | None = None
    """Where the pusher will come down, if the checks came that far."""
    cell: Cell | None = None
    """The cell with what a depth camera sees of it, if the checks came that far. No object is among its obstacles."""
    shape: SeenShape | None = None
    """The shape of the object that is to be pushed, if it has no mesh."""
    poses: Mapping[str, Pose] = field(default_factory=dict)
    """The tracked pose of every object on the table."""
    shapes: Mapping[str, SeenShape] = field(default_factory=dict)
    """The shapes of those that have no mesh."""
    hidden: frozenset[str] = frozenset()
    """Those of `poses` that are not seen now, and are taken to lie where they were last seen."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """For each object that was not found: sentences that say so, with the remedy."""
    passed_over: tuple[str, ...] = ()
    """A sentence on each thing that a depth camera could not take for an object."""
    tip: Vector3 | None = None
    """The position of the pusher's tip in the base frame [m]."""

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
    """Asks to clear a reflex. It is sent only when the operator says so."""


@dataclass(frozen=True)
class MeasureTouch:
    """Asks for one touch of a calibration. The reply is a `Touch`."""


@dataclass(frozen=True)
class RunTrial:
    """Asks for a trial. Until its `TrialRecord` comes back, each `TrialStatus` must get a `PolicyReply`."""

    folder: DeploymentFolder
    number: int
    goals: tuple[Pose, ...]
    """The goals in turn, as the tracker would report them."""
    seconds: float
    """The time limit for each goal [s]."""
    period: float
    """Seconds between two targets of the policy."""
    tolerances: Tolerances
    correction: Offset = NO_OFFSET
    """The offset that the run takes off every tracked pose."""
    true_com: Point | None = None
    """In the simulated cell, the object's centre of mass. It only goes into the record."""
    equal_yaws: float = 1
    """How many evenly spaced yaws satisfy a goal, as in a `Scene`."""
    centroid: Point = (0.0, 0.0)
    """The point of the object's frame about which those yaws turn [m]."""
    probing_seconds: float = 0.0
    """The longest that the policy may probe before the first goal's time begins."""
    records_frames: bool = False
    """Whether a depth camera's frames are written beside the log."""
    pushed: str | None = None
    """The name of the object to push. All the others are obstacles."""
    landing: Point | None = None
    """Where the pusher should come down, in the base frame [m]. If that is not safe, it lands as near as is."""
    may_touch: tuple[str, ...] = ()
    """The names of the other objects that the pusher and the pushed object may nudge."""
    settle_seconds: float = 2.0
    """A goal is finished once the object has been within the tight tolerance for this long [s]."""
    record: TrialRecord | None = None
    """A record whose fields the trial's own begins with."""

    def corrected(self, tracked: Pose) -> Pose:
        """A tracked pose, less the calibration offset that the run corrects."""
        if self.correction == NO_OFFSET:
            return tracked
        x, y, yaw = without_offset(tracked, self.correction).tolist()
        return x, y, yaw


@dataclass(frozen=True)
class TrialStatus:
    """The state of a running trial, which the arm's process sends about every 20 ms."""

    phase: str
    """A leg of the approach, "pushing", or "waiting" while something changes on the table."""
    time: float
    """Seconds since the pushing began; 0 before."""
    pose: Pose
    """The object's tracked pose."""
    pusher_xy: Point
    """The measured position of the pusher's axis, in the base frame [m]."""
    force: float
    """The magnitude of the force on the pusher [N]."""
    wants_target: bool
    """Whether a control step is due. Otherwise the reply only shows that the policy's process is alive."""
    goal_index: int
    """Which of the trial's goals is being pushed for."""
    goal: Pose
    """That goal, as the tracker would report it."""
    shape: SeenShape | None = None
    """The shape of an object that has no mesh, whenever the camera has refined it."""
    height: float = 0.0
    """The height of the pusher's tip above the table [m]."""
    obstacles: Layout | None = None
    """All the fixed obstacles, whenever a depth camera has found more."""
    others: Mapping[str, Pose] = field(default_factory=dict)
    """The tracked pose of each other object. One that is hidden keeps its last."""


@dataclass(frozen=True)
class Withdraw:
    """Asks to lift the pusher clear of all the objects. A `Look` or a `Preflight` must have checked the arm.

    Each `WithdrawalStatus` must get a `PolicyReply`. The final reply is the `Stop` that cut the motion short, or None.
    """

    aside: bool = False
    """Whether the arm then also gets out of the camera's way, if it hides an object."""


@dataclass(frozen=True)
class WithdrawalStatus:
    """The state of a running `Withdraw`. Its fields are those of a `TrialStatus`."""

    phase: str
    pusher_xy: Point
    height: float


@dataclass(frozen=True)
class PolicyReply:
    """The reply to a `TrialStatus`. Without a target, it only shows that the policy's process is alive."""

    target: Point | None = None
    prior: Belief | None = None
    ensemble: Belief | None = None
    """The adaptation ensemble's estimate of the centre of mass, if the method uses the ensemble."""
    com: Belief | None = None
    """The belief that the policy was given."""
    stop: Stop | None = None
    """Set to end the trial. With the reason "settled", it counts as completed."""
    is_probing: bool = False
    """Whether the target was chosen to learn about the object, rather than to reach the goal."""


class SimulatorProgress(NamedTuple):
    """The simulated cell's reply to the arm's process, once it has advanced by the time that was asked."""

    clock: float
    """Simulated time [s]."""
    is_controlled: bool | None
    """Whether the simulated arm is following its driver. None if it has no handshake to wait for."""
    tip: Vector3 | None = None
    """Where the pusher's tip really is, in the base frame [m]."""


SIGN_OF_LIFE_SECONDS = 0.05
"""While the arm moves outside a trial, the policy's process must answer this often [s]."""


class PolicyLink[Question]:
    """The arm's end of its exchange with the policy's process, while the arm moves.

    Only one question is open at a time, so a frozen policy process can never fill the pipe and block the arm.

    Args:
        pipe: The connection to the policy's process.
        timeout: How long an answer may take, by the arm's clock [s].
        wait: How long `ask` may block for the answer, by the wall clock [s]. It is 0 on a real arm.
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
        """Send a question.

        Args:
            status: The question.
            now: The time by the arm's clock [s].
            extra_seconds: How much longer than usual its answer may take.
        """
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

    def require_sign_of_life(self, status: Question, now: float) -> None:
        """`receive`, and then `ask` if a question is due. It is for a motion that needs nothing from the answers."""
        self.receive(now)
        if self.question is None and now - self.asked_at >= SIGN_OF_LIFE_SECONDS:
            self.ask(status, now)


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
