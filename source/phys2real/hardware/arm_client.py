"""The arm as the policy's process sees it: a client that starts the arm's process and sends it requests."""

import pickle
import subprocess
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shapely
from numpy.typing import ArrayLike

from phys2real.control.controller import Controller
from phys2real.control.routing.planner import NoRouteError
from phys2real.core.errors import Phys2RealError
from phys2real.core.processes import child
from phys2real.core.stops import Stop, stop_condition
from phys2real.geometry.arrays import Point
from phys2real.geometry.poses import Pose
from phys2real.hardware.messages import (
    CalibrationProgress,
    Connect,
    DescribeObject,
    MeasureTouch,
    PolicyReply,
    Preflight,
    Readiness,
    Recover,
    RunCameraCalibration,
    RunTrial,
    TrialStatus,
    UseObject,
    on_stop_signals,
)
from phys2real.hardware.realtime import off_control_core
from phys2real.hardware.records import TrialRecord
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.touches import Touch
from phys2real.perception.observations import SeenShape

if TYPE_CHECKING:
    from phys2real.geometry.arrays import Array
    from phys2real.perception.depth.shape_learning import SeenObject
    from phys2real.perception.frames import DepthFrame

OUTLINE_MARGIN = 0.003
"""The policy's outline is a camera's, grown by this [m]. A camera misses thin edges, which the pusher would catch."""
SILENT_SECONDS = 20.0
"""While the arm moves, its process is killed if it is silent for this long [s]. Starting and braking take less."""


def require_franka_extra() -> None:
    """Refuse to go on without the libraries of the arm, its simulator and its trackers."""
    if not all(map(find_spec, ("franky", "franky_sim", "natnet", "pupil_apriltags"))):
        raise Phys2RealError("The arm's libraries are missing. Use scripts/run, or install phys2real[franka].")


class ArmClient:
    """Each method sends one request to the arm's process and waits. Only `push` and `show_pusher` move the arm."""

    def __init__(self, process: "subprocess.Popen[bytes]", pipe: Connection) -> None:
        self.process = process
        self._pipe = pipe

    def connect(self, request: Connect) -> None:
        """Connect to the arm and the tracker. This comes before any other request."""
        self._call(request)

    def preflight(self, period: float) -> Readiness:
        """Check, with the arm at rest, whether a trial with this control period [s] can start."""
        return self._call(Preflight(period))

    def measure(self) -> Touch:
        """Record one touch of a calibration."""
        return self._call(MeasureTouch())

    def recover(self) -> None:
        """Clear a reflex."""
        self._call(Recover())

    def seen_object(self) -> "SeenObject":
        """What a depth camera has learned so far of an object that has no mesh."""
        return pickle.loads(self._call(DescribeObject()))

    def use_object(self, obj: PushObject) -> None:
        """Replace the object that the safety checks assume."""
        self._call(UseObject(None, obj))

    def show_pusher(self, show: Callable[[CalibrationProgress], None]) -> "list[tuple[DepthFrame, Array]]":
        """Move through the poses of a camera's calibration. Return a still frame and the joint angles (7,) of each."""
        with on_stop_signals(self.process.send_signal):
            message = self._call(RunCameraCalibration(), SILENT_SECONDS)
            while isinstance(message, CalibrationProgress):
                show(message)
                message = self._call(PolicyReply(), SILENT_SECONDS)
        if isinstance(message, Stop):
            raise Phys2RealError(f"The arm was stopped ({message.reason}), and nothing was saved. {message.detail}")
        return pickle.loads(message)

    def push(self, request: RunTrial, controller: Controller, show: Callable[[TrialStatus], None]) -> TrialRecord:
        """Run a trial, and return its record once the arm is at rest.

        Ctrl-C and SIGTERM are passed straight to the arm's process, and come back as the trial's stop.

        Args:
            request: The trial's goals, limits and folder.
            controller: Chooses the targets.
            show: Called with each status. It must not block, since the arm's process awaits an answer.

        Raises:
            Phys2RealError: The controller raised an exception. The trial has stopped as `policy_error`, and its
                record is written.
        """
        controller.reset(request.corrected(request.goals[0]), controller.obstacles)
        goal_index = 0
        since_step: list[TrialStatus] = []
        received: list[int] = []
        failure: Phys2RealError | None = None

        def pass_on(number: int) -> None:
            received.append(number)
            self.process.send_signal(number)

        with on_stop_signals(pass_on):
            message = self._call(request, SILENT_SECONDS)
            while isinstance(message, TrialStatus):
                try:
                    with _method_failures():
                        if message.shape is not None:
                            set_shape(controller, message.shape)
                        if message.obstacles is not None:
                            controller.set_obstacles(message.obstacles)
                        if message.goal_index != goal_index:
                            goal_index = message.goal_index
                            controller.set_goal(request.corrected(request.goals[goal_index]))
                    answer = _answer(controller, message, since_step)
                except NoRouteError as error:
                    answer = PolicyReply(stop=Stop("no_route", str(error)))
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

    def _call(self, request: object, timeout: float | None = None) -> Any:
        with suppress(OSError):  # a process that has ended may still have left a reply
            self._pipe.send(request)
        try:
            if not self._pipe.poll(timeout):
                self.process.kill()
                raise Phys2RealError("The arm's process hung and was ended, which stops the arm. Check the tracker.")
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


def set_shape(controller: Controller, shape: SeenShape) -> None:
    """Give the controller the outline that a camera has seen, and a footprint that includes its hidden parts."""
    grown = shapely.Polygon(shape.outline).buffer(OUTLINE_MARGIN, join_style="mitre", mitre_limit=1.5)
    controller.set_outline(grown.exterior.coords[:-1], footprint=shape.envelope)


def _answer(controller: Controller, status: TrialStatus, since_step: list[TrialStatus]) -> PolicyReply:
    """The reply to a status. `since_step` collects the statuses between two targets, which the estimator uses."""
    if not status.wants_target:
        if status.phase == "pushing":
            since_step.append(status)
        return PolicyReply()
    between = [(status.time - each.time, *each.pose, *each.pusher_xy) for each in (*since_step, status)]
    since_step.clear()
    target = next_target(controller, status.pose, status.pusher_xy, between)
    with _method_failures():
        beliefs = controller.prior, controller.ensemble_belief, controller.belief
        return PolicyReply(target, *beliefs, is_probing=controller.is_probing)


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
        yield ArmClient(process, ours)
        with suppress(OSError):
            ours.send(None)
