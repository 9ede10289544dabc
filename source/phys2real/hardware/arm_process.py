"""The arm's process. It alone talks to the arm and the tracker, and it outlives the policy's to stop the arm."""

import gc
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from phys2real.core.errors import Phys2RealError
from phys2real.core.files import NO_SPACE
from phys2real.core.processes import DEBUG, inherited_pipes
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.calibration import CameraCalibrationMove, measure
from phys2real.hardware.messages import (
    STOP_SIGNALS,
    DescribeObject,
    MeasureTouch,
    PolicyReply,
    Preflight,
    Recover,
    RunCameraCalibration,
    RunTrial,
    UseObject,
)
from phys2real.hardware.preflight import preflight
from phys2real.hardware.records import DeploymentFolder, TrialRecord
from phys2real.hardware.safety import Stop
from phys2real.hardware.trial import TrialRunner
from phys2real.perception.depth.client import FetchSeenObject, RecordFrames

IDLE_POLL_SECONDS = 0.05
"""Between requests, the tracker is read this often."""


def serve(pipe: Connection, simulator: Connection | None = None) -> None:
    """Reply to the requests on `pipe` until it sends None or closes, or a stop signal comes."""
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        station = ArmServer(pipe.recv(), simulator)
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
                station.tracker.poll()  # keeps Motive sending, and old packets from piling up
                continue
            request = pipe.recv()
            if request is None:
                return
            if isinstance(request, PolicyReply):
                continue  # it is late, from a trial that has been stopped
            if isinstance(request, RunTrial):
                unreported = request.folder
            pipe.send(_reply(station, request, pipe, signals))
    except (EOFError, OSError):
        # The policy's process has gone without a word, so its report falls to this one.
        if unreported is not None:
            from phys2real.hardware.report import write_report

            write_report(unreported)
    finally:
        station.close()


def _reply(station: ArmServer, request: object, pipe: Connection, signals: list[int]) -> object:
    try:
        match request:
            case Preflight(period):
                return preflight(station, period)
            case RunTrial():
                return _run_trial(station, request, pipe, signals)
            case RunCameraCalibration():
                return CameraCalibrationMove(station, pipe, signals).run()
            case DescribeObject():
                return station.camera.call(FetchSeenObject())
            case UseObject(obj):
                station.known_object = obj
            case MeasureTouch():
                return measure(station)
            case Recover():
                station.driver.recover()
    except Exception as error:
        return _as_reply(error)
    return None


def _run_trial(station: ArmServer, request: RunTrial, pipe: Connection, signals: list[int]) -> TrialRecord:
    if request.records_frames:
        station.camera.call(RecordFrames(request.folder.frames(request.number)))
    trial = TrialRunner(station, request, pipe, signals).run()
    if request.records_frames:
        with suppress(Phys2RealError):  # a tracker that has gone has already stopped the trial
            if (notice := station.camera.call(RecordFrames(None))) is not None:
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
