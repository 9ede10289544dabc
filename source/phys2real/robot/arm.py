"""The arm as the policy's process sees it: a separate process to send requests to."""

import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from phys2real.children import child
from phys2real.errors import Phys2RealError
from phys2real.methods.controller import Controller
from phys2real.robot.messages import Answer, Connect, Measure, Preflight, Push, Readiness, Recover, Status, Touch
from phys2real.robot.realtime import use_control_core
from phys2real.robot.records import Trial
from phys2real.robot.safety import Stop

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SILENT_SECONDS = 20.0
"""In a trial, the arm's process is taken to hang after this; taking control and braking each need less."""


def require_franka_extra() -> None:
    if not all(map(find_spec, ("franky", "franky_sim", "natnet", "pupil_apriltags"))):
        raise Phys2RealError("The arm's libraries are missing. Use scripts/run, or install phys2real[franka].")


@contextmanager
def on_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Within the block, Ctrl-C, SIGTERM and SIGHUP call `handle` and interrupt nothing."""
    handlers = {number: signal.signal(number, lambda received, _: handle(received)) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Arm:
    def __init__(self, process: "subprocess.Popen[bytes]", pipe: Connection) -> None:
        self.process, self._pipe = process, pipe

    def connect(self, request: Connect) -> None:
        self._call(request)

    def preflight(self, period: float) -> Readiness:
        return self._call(Preflight(period))

    def measure(self) -> Touch:
        return self._call(Measure())

    def recover(self) -> None:
        self._call(Recover())

    def push(self, order: Push, controller: Controller, show: Callable[[Status], None]) -> Trial:
        """Run a trial. Ctrl-C and SIGTERM go straight on to the arm's process, and come back as its stop reason."""
        controller.reset(order.corrected(order.goal))
        received: list[int] = []

        def pass_on(number: int) -> None:
            received.append(number)
            self.process.send_signal(number)

        with on_stop_signals(pass_on):
            message = self._call(order, SILENT_SECONDS)
            while isinstance(message, Status):
                answer = _answer(controller, message)
                show(message)
                message = self._call(answer, SILENT_SECONDS)
        if received and message.stop not in ("interrupted", "terminated"):
            raise KeyboardInterrupt  # it came while the arm was already stopping
        return message

    def _call(self, request: object, timeout: float | None = None) -> Any:
        with suppress(OSError):  # a process that has ended may still have left its last word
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


def _answer(controller: Controller, status: Status) -> Answer:
    if not status.wants_target:
        return Answer()
    try:
        target = controller.step(status.pose, status.rod)
        return Answer(target, (controller.prior, controller.ensemble_belief, controller.belief))
    except Phys2RealError as error:
        return Answer(stop=Stop("policy_error", str(error)))


@contextmanager
def start_arm(simulator: Connection | None = None) -> Iterator[Arm]:
    """`simulator` is the pipe on which a simulated cell lets its time pass."""
    if simulator is None:
        use_control_core(False)
    ours, theirs = Pipe()
    with child("phys2real.robot.arm_process", theirs, *filter(None, [simulator])) as process, ours:
        yield Arm(process, ours)
        with suppress(OSError):
            ours.send(None)
