"""The arm's process, which serves the requests in `messages`.

It alone talks to the arm and the tracker. If the policy's process dies, this one still stops the arm and writes the
trial's record and the report.
"""

import gc
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from phys2real.core.errors import Phys2RealError
from phys2real.core.files import NO_SPACE
from phys2real.core.processes import DEBUG, inherited_pipes
from phys2real.core.stops import Stop
from phys2real.hardware.arm import make_arm
from phys2real.hardware.arm_calibration import CameraCalibrationMove, measure_touch
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.conformance import ConformanceTest
from phys2real.hardware.messages import (
    STOP_SIGNALS,
    CheckArm,
    DescribeObject,
    Look,
    MeasureTouch,
    PolicyReply,
    Preflight,
    Recover,
    RunCameraCalibration,
    RunTrial,
    UseObject,
    UseWorkspace,
    Withdraw,
)
from phys2real.hardware.preflight import preflight
from phys2real.hardware.records import DeploymentFolder, TrialRecord
from phys2real.hardware.trial import TrialRunner
from phys2real.hardware.watchdog import Watchdog
from phys2real.hardware.withdrawal import Withdrawal
from phys2real.perception.depth.client import FetchSeenObject, RecordFrames

IDLE_POLL_SECONDS = 0.05
"""Between requests, the tracker is read this often [s]."""


def serve(pipe: Connection, simulator: Connection | None = None) -> None:
    """Reply to requests until None asks to disconnect, the pipe closes or a stop signal is received.

    Args:
        pipe: The connection to the policy's process.
        simulator: The pipe on which a simulated cell is told to advance. None for a real arm.
    """
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    watchdog = Watchdog(report=lambda stop: pipe.send(_as_reply(stop)))
    try:
        server = ArmServer(pipe.recv(), make_arm, simulator, watchdog)
    except Exception as error:
        with suppress(OSError):
            pipe.send(_as_reply(error))
        return
    gc.freeze()  # or a full collection would walk every module, in the middle of a tick
    unreported: DeploymentFolder | None = None
    try:
        pipe.send(None)
        while not signals or pipe.poll():
            if not pipe.poll(IDLE_POLL_SECONDS):
                server.tracker.poll()  # keeps Motive sending, and old packets from piling up
                continue
            request = pipe.recv()
            if request is None:
                unreported = None
                pipe.send(_reply(server, request, pipe, signals))
                return
            if isinstance(request, PolicyReply):
                continue  # a late answer, from a trial that has been stopped
            if isinstance(request, RunTrial):
                unreported = request.folder
            pipe.send(_reply(server, request, pipe, signals))
    except (EOFError, OSError):
        # The policy's process has died, so this one writes the report.
        if unreported is not None:
            from phys2real.hardware.report import write_report

            write_report(unreported)
    finally:
        server.close()


def _reply(server: ArmServer, request: object, pipe: Connection, signals: list[int]) -> object:
    try:
        match request:
            case Look():
                return preflight(server, None)
            case Preflight():
                return preflight(server, request)
            case Withdraw():
                return Withdrawal(server, request, pipe, signals).run()
            case RunTrial():
                return _run_trial(server, request, pipe, signals)
            case RunCameraCalibration():
                return CameraCalibrationMove(server, pipe, signals).run()
            case DescribeObject(name):
                return server.camera.call(FetchSeenObject(server.name_of(name)))
            case UseObject(name, obj):
                server.stated_objects[server.name_of(name)] = obj
            case UseWorkspace(workspace):
                server.cell = server.stated_cell = server.stated_cell.model_copy(update={"workspace": workspace})
                server.has_checked_arm = False
            case MeasureTouch():
                return measure_touch(server)
            case Recover():
                server.driver.recover()
            case CheckArm(may_move):
                return ConformanceTest(server, pipe, signals).run(may_move)
            case None:
                server.disconnect_arm()
    except Exception as error:
        return _as_reply(error)
    return None


def _run_trial(server: ArmServer, request: RunTrial, pipe: Connection, signals: list[int]) -> TrialRecord:
    if request.records_frames:
        server.camera.call(RecordFrames(request.folder.frames(request.number)))
    trial = TrialRunner(server, request, pipe, signals).run()
    if request.records_frames:
        with suppress(Phys2RealError):  # a tracker that has gone has already stopped the trial
            if (notice := server.camera.call(RecordFrames(None))) is not None:
                return trial.model_copy(update={"detail": f"{trial.detail} {notice}".strip()})
    return trial


def _as_reply(error: Exception) -> Phys2RealError:
    if isinstance(error, Phys2RealError):
        return error
    if isinstance(error, Stop):
        return Phys2RealError(error.detail)
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return Phys2RealError(f"Cannot write the trial's files ({error.strerror}). Free some disk space.")
    if DEBUG:
        raise error
    return Phys2RealError(
        f"The arm's process failed ({type(error).__name__}: {error}). Set PHYS2REAL_DEBUG=1 for more."
    )


if __name__ == "__main__":
    serve(*inherited_pipes())
