"""The arm as the policy's process sees it: a client that starts the arm's process and sends it requests."""

import pickle
import subprocess
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shapely
from numpy.typing import ArrayLike

from phys2real.control.arranging.move import Move, MoveProgress
from phys2real.control.controller import Controller
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.core.stops import Stop, stop_condition
from phys2real.core.terminal import note
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.cell import FRANKA, Cell
from phys2real.hardware.messages import (
    CalibrationProgress,
    CheckArm,
    Connect,
    DescribeObject,
    Look,
    MeasureTouch,
    PolicyReply,
    Preflight,
    Readiness,
    Recover,
    RunCameraCalibration,
    RunTrial,
    TrialStatus,
    UseObject,
    UseWorkspace,
    Withdraw,
    WithdrawalStatus,
    on_stop_signals,
)
from phys2real.hardware.realtime import off_control_core
from phys2real.hardware.records import TrialRecord
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.touches import Touch
from phys2real.perception.cell_layout import CellWorkspace
from phys2real.perception.observations import SeenShape

if TYPE_CHECKING:
    from phys2real.geometry.arrays import Array
    from phys2real.perception.depth.shape_learning import SeenObject
    from phys2real.perception.frames import DepthFrame

OUTLINE_MARGIN = 0.003
"""The policy's outline is a camera's, grown by this [m]. A camera misses thin edges, which the pusher would catch."""
SILENT_SECONDS = 20.0
"""While the arm moves, its process is killed if it is silent for this long [s]. Starting and braking take less."""
REPLY_SECONDS = 180.0
"""The same while the arm is at rest [s]. A depth camera's search for many objects takes less."""
CLOSING_SECONDS = 12.0
"""The same while the driver disconnects [s]. The arm's own watchdog takes less."""


def require_franka_extra(cell: Cell) -> None:
    """Refuse to go on without those optional libraries that this cell's arm and tracker need."""
    needs = {FRANKA: ("franky", "franky_sim"), "optitrack": ("natnet",), "apriltag": ("pupil_apriltags",)}
    if not all(map(find_spec, (*needs.get(cell.arm.driver, ()), *needs.get(cell.tracker.kind, ())))):
        raise Phys2RealError("The cell's libraries are missing. Use scripts/run, or install phys2real[franka].")


class ArmClient:
    """Sends the arm's process one request at a time. Only `push`, `withdraw` and `show_pusher` move the arm."""

    def __init__(self, process: "subprocess.Popen[bytes]", pipe: Connection) -> None:
        self.process = process
        self._pipe = pipe

    def connect(self, request: Connect) -> None:
        """Connect to the arm and the tracker. This comes before any other request."""
        self._call(request)

    def look(self) -> Readiness:
        """Check the arm at rest, and find all the objects."""
        return self._call(Look())

    def preflight(self, period: float, pushed: str | None = None, **details: Any) -> Readiness:
        """Check, with the arm at rest, whether a trial can start. The arguments are the fields of `Preflight`."""
        return self._call(Preflight(period, pushed, **details))

    def measure(self) -> Touch:
        """Record one touch of a calibration."""
        return self._call(MeasureTouch())

    def recover(self) -> None:
        """Clear a reflex."""
        self._call(Recover())

    def seen_object(self, name: str | None = None) -> "SeenObject":
        """What a depth camera has learned so far of an object that has no mesh."""
        return pickle.loads(self._call(DescribeObject(name)))

    def use_object(self, obj: PushObject, name: str | None = None) -> None:
        """Add or replace an object that the safety checks assume. None names the only object."""
        self._call(UseObject(name, obj))

    def use_workspace(self, workspace: CellWorkspace) -> None:
        """Narrow the workspace that the pusher keeps to. Nothing moves until the arm has been checked again."""
        self._call(UseWorkspace(workspace))

    def show_pusher(self, show: Callable[[CalibrationProgress], None]) -> "list[tuple[DepthFrame, Array]]":
        """Move through the poses of a camera's calibration. Return a still frame and the arm's posture at each."""
        with on_stop_signals(self.process.send_signal):
            message = self._call(RunCameraCalibration(), SILENT_SECONDS)
            while isinstance(message, CalibrationProgress):
                show(message)
                message = self._call(PolicyReply(), SILENT_SECONDS)
        if isinstance(message, Stop):
            raise Phys2RealError(f"The arm was stopped ({message.reason}), and nothing was saved. {message.detail}")
        return pickle.loads(message)

    def withdraw(self, aside: bool) -> Stop | None:
        """Lift the pusher clear of the objects, and if `aside`, out of the camera's way. Return the stop, if any."""
        return self._attend(Withdraw(aside))

    def check_conformance(self, may_move: bool) -> Readiness:
        """Run the conformance test of the arm's driver, or unless it `may_move`, the part that only reads."""
        return self._attend(CheckArm(may_move))

    def disconnect(self) -> None:
        """End the connection. The work is done by then, so a failure of the driver is only a warning."""
        with suppress(EOFError, OSError):  # the arm's process has ended, as it does after a stop signal
            self._pipe.send(None)
            if self._pipe.poll(CLOSING_SECONDS):
                reply = self._pipe.recv()
            else:
                self.process.kill()
                reply = Phys2RealError("Its process hung and was ended. See that the arm is at rest.")
            if isinstance(reply, Phys2RealError):
                note(f"Warning: the arm's connection did not close cleanly. {reply}")

    def _attend(self, request: object) -> Any:
        """Make a request that moves the arm, give signs of life until it is at rest, and return the final reply."""
        received: list[int] = []
        with on_stop_signals(partial(self._pass_on, received)):
            message = self._call(request, SILENT_SECONDS)
            while isinstance(message, WithdrawalStatus | CalibrationProgress):
                message = self._call(PolicyReply(), SILENT_SECONDS)
        if received:
            raise KeyboardInterrupt
        return message

    def push(
        self, request: RunTrial, controller: Controller, show: Callable[[TrialStatus], None], move: Move | None = None
    ) -> TrialRecord:
        """Run a trial, and return its record once the arm is at rest.

        Ctrl-C and SIGTERM are passed straight to the arm's process, and come back as the trial's stop.

        Args:
            request: The trial's goals, limits and folder.
            controller: Chooses the targets.
            show: Called with each status. It must not block, since the arm's process awaits an answer.
            move: The move of an arrangement that the trial carries out. Its controller has been reset already, and
                the trial ends once the move has done its work or has stalled.

        Raises:
            Phys2RealError: The controller raised an exception. The trial has stopped as `policy_error`, and its
                record is written.
        """
        if move is None:
            controller.reset(request.corrected(request.goals[0]), controller.obstacles)
        policy = _TrialPolicy(request, controller, move)
        received: list[int] = []
        failure: Phys2RealError | None = None
        with on_stop_signals(partial(self._pass_on, received)):
            message = self._call(request, SILENT_SECONDS)
            while isinstance(message, TrialStatus):
                try:
                    answer = policy.answer(message)
                except NoRouteError as error:  # a move then only ends off its goal, and the next is planned anew
                    answer = PolicyReply(stop=Stop("no_route" if move is None else "settled", str(error)))
                except Phys2RealError as error:
                    failure = error
                    answer = PolicyReply(stop=Stop("policy_error", str(error)))
                else:
                    show(message)
                message = self._call(answer, SILENT_SECONDS)
        if received and stop_condition(message.stop).kind != "signal":
            raise KeyboardInterrupt  # it came while the arm was already stopping
        if failure is not None:
            raise failure
        return message

    def _pass_on(self, received: list[int], number: int) -> None:
        received.append(number)
        self.process.send_signal(number)

    def _call(self, request: object, timeout: float | None = REPLY_SECONDS) -> Any:
        with suppress(OSError):  # a process that has ended may still have left a reply
            self._pipe.send(request)
        try:
            if not self._pipe.poll(timeout):
                self.process.kill()
                raise Phys2RealError(
                    "The arm's process hung and was ended, which stops the arm. Check the driver and the tracker."
                )
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise Phys2RealError(
                "The arm's process ended. Without its commands the arm stops by itself. "
                "Set PHYS2REAL_DEBUG=1 to see why."
            ) from None
        if isinstance(reply, Phys2RealError):
            raise reply
        return reply


def next_target(controller: Controller, pose: Pose, pusher_xy: Point, between: ArrayLike | None = None) -> Point:
    """One step of the controller. Any failure of the method becomes a `Phys2RealError`.

    Args:
        controller: The controller.
        pose: The object's tracked pose.
        pusher_xy: The pusher's position in the base frame [m].
        between: The measurements since the last step, as `Controller.step` takes them.
    """
    with _method_failures():
        x, y = controller.step(pose, pusher_xy, between)
        return float(x), float(y)


def pushed_outline(shape: SeenShape) -> tuple[Point, ...]:
    """The outline that the policy is given of an object whose shape a camera has measured."""
    grown = shapely.Polygon(shape.outline).buffer(OUTLINE_MARGIN, join_style="mitre", mitre_limit=1.5)
    return tuple(grown.exterior.coords[:-1])


class _TrialPolicy:
    """Answers the statuses of one trial. The arguments are those of `ArmClient.push`."""

    def __init__(self, request: RunTrial, controller: Controller, move: Move | None) -> None:
        self._request = request
        self._controller = controller
        self._move = move
        self._progress = None if move is None else MoveProgress(move)
        fixed = controller.obstacles if move is None else controller.run.surroundings.obstacles
        self._neighbours = [each for each in controller.obstacles if each not in fixed]
        self._goal_index = 0
        self._since_step: list[TrialStatus] = []
        """The statuses since the last target, which the estimator uses."""

    def answer(self, status: TrialStatus) -> PolicyReply:
        controller = self._controller
        with _method_failures():
            self._take_changes(status)
        if not status.wants_target:
            if status.phase == "pushing":
                self._since_step.append(status)
            return PolicyReply()
        if self._move is not None and self._progress is not None and self._progress.is_over(status.pose):
            return PolicyReply(stop=Stop("settled" if self._move.is_reached(status.pose) else "time_limit", ""))
        between = [(status.time - each.time, *each.pose, *each.pusher_xy) for each in (*self._since_step, status)]
        self._since_step.clear()
        target = next_target(controller, status.pose, status.pusher_xy, between)
        with _method_failures():
            beliefs = controller.prior, controller.ensemble_belief, controller.belief
            return PolicyReply(target, *beliefs, is_probing=controller.is_probing)

    def _take_changes(self, status: TrialStatus) -> None:
        controller = self._controller
        if status.shape is not None:
            controller.set_outline(pushed_outline(status.shape), status.shape.footprint)
        if status.obstacles is not None:
            controller.set_obstacles([*status.obstacles, *self._neighbours])
        if status.goal_index != self._goal_index:
            self._goal_index = status.goal_index
            controller.set_goal(self._request.corrected(self._request.goals[status.goal_index]))


@contextmanager
def _method_failures() -> Iterator[None]:
    """A method may be a user's own code, which can raise anything, and even call `sys.exit`."""
    try:
        yield
    except (KeyboardInterrupt, NoRouteError):
        raise
    except Phys2RealError as error:
        raise Phys2RealError(str(error)) from error  # never an `InputError`: the options were accepted
    except BaseException as error:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        file = Path(frame.f_code.co_filename).name
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise Phys2RealError(
            f"The method failed in {file}, line {line} ({cause:.300}). Fix it, and rehearse with --robot sim."
        ) from error


@contextmanager
def start_arm(simulator: Connection | None = None) -> Iterator[ArmClient]:
    """Start the arm's process. `simulator` is the pipe on which a simulated cell is told to advance."""
    ours, theirs = Pipe()
    pipes = [theirs] if simulator is None else [theirs, simulator]
    # The child starts before this process leaves the control core, or it would inherit a set of cores without it.
    cores = off_control_core() if simulator is None else nullcontext()
    with child("phys2real.hardware.arm_process", *pipes) as process, ours, cores:
        client = ArmClient(process, ours)
        yield client
        client.disconnect()
