"""The depth tracker's process. It alone talks to the camera, and it ends when the arm's process closes its pipe."""

import math
import pickle
from collections import deque
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import cv2
import numpy as np

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.processes import DEBUG, inherited_pipes
from phys2real.geometry.arrays import Array
from phys2real.perception.depth.client import (
    FetchSeenObject,
    FetchStills,
    FindObjects,
    FrameReport,
    InspectCamera,
    PauseTracking,
    RecordFrames,
    SurveyTable,
    TrackFrame,
)
from phys2real.perception.depth.following import FollowedObject
from phys2real.perception.depth.pipeline import DepthPipeline, OpenCamera
from phys2real.perception.depth.plane import find_table
from phys2real.perception.depth.recordings import ArmInFrame, BopWriter
from phys2real.perception.frames import DepthFrame
from phys2real.perception.observations import Disturbance
from phys2real.perception.trackers.interface import Detection

_POSTURES = 400
"""The arm's postures are remembered for this many ticks."""
_NO_FRAMES = "The camera gives no frames. Check its cable, and that no other program is using it."
_FROZEN = "The camera repeats one frame, so its stream has frozen. Unplug it, and plug it in again."
_DOUBTS = {
    "absent": "The object is not where it was. Keep hands and other things away.",
    "hidden": (
        "Too little of the object is in view, or something covers or touches it. Keep hands away, and put the camera "
        "to the side that the arm leaves free."
    ),
    None: "Nothing in view fixes the object's yaw. Put a few stickers on it.",
}


class _Service:
    """Answers the requests of `client.DepthTracker`."""

    def __init__(self, request: OpenCamera) -> None:
        self._pipeline: DepthPipeline = request.pipeline()
        self._camera = request.camera()
        self._postures: deque[tuple[float, Array]] = deque(maxlen=_POSTURES)
        self._last: DepthFrame | None = None
        self._posture: Array = np.zeros((1, 3, 4))
        self._stills: list[tuple[DepthFrame, Array]] = []
        self._writer: BopWriter | None = None
        self._hint = _NO_FRAMES
        self._doubts: dict[str, str] = {}

    def reply(self, request: object) -> object:
        pipeline = self._pipeline
        match request:
            case TrackFrame():
                return self._track(request)
            case PauseTracking():
                pipeline.pause()
                self._hint, self._doubts = _NO_FRAMES, {}
            case InspectCamera() if pipeline.is_calibrated:
                return pipeline.check_camera()
            case InspectCamera():
                return f"it sees a table {find_table(pipeline.still())[2, 3]:.2f} m below it"
            case FindObjects(obstacles):
                return pipeline.look(obstacles), pipeline.inventory.passed_over
            case SurveyTable(cell):
                return pipeline.survey(cell)
            case FetchSeenObject(name):
                return pickle.dumps(pipeline.seen_object(name))
            case FetchStills():
                return pickle.dumps(self._stills)
            case RecordFrames(folder):
                notice = self._writer.close() if self._writer else None
                self._writer = BopWriter(folder) if folder else None
                return notice
        return None

    @property
    def disturbance(self) -> Disturbance | None:
        return self._pipeline.disturbance

    def close(self) -> None:
        self.reply(RecordFrames(None))
        self._camera.close()

    def _track(self, request: TrackFrame) -> FrameReport:
        pipeline = self._pipeline
        self._postures.extend(request.postures)
        if request.keeps_still:
            self._stills.append((pipeline.still(), self._posture))
            pipeline.pause()
        detections = {}
        frame = self._new_frame(since=request.postures[0][0])
        if frame is not None:
            self._posture = self._posture_at(frame.time)
            if self._writer is not None:
                camera = pipeline.camera
                self._writer.add(frame, ArmInFrame(camera.robot_from_camera, self._posture, camera.pusher))
            objects = pipeline.process(frame, self._posture)
            detections = {name: self._detection(each) for name, each in objects.items()}
            self._hint = _NO_FRAMES
            self._doubts = {name: _DOUBTS[each.estimate.doubt] for name, each in objects.items() if not each.is_usable}
        captured_at = frame.time if frame else -math.inf
        updates = pipeline.shape_updates(), pipeline.disturbance, pipeline.surroundings_update()
        return FrameReport(detections, captured_at, pipeline.has_still, self._hint, self._doubts, *updates)

    def _new_frame(self, since: float) -> DepthFrame | None:
        """The camera's next frame, unless it fails or repeats itself. `since` is when it was last asked, or later."""
        try:
            frame = self._camera.read()
        except InputError as error:
            self._hint, self._doubts = str(error), {}
            return None
        if frame is None:
            if self._last is not None and self._hint != _FROZEN and since - self._last.time > 0.2:
                self._hint, self._doubts = _NO_FRAMES, {}
            return None
        # A live sensor has noise. A driver that has hung repeats its last frame exactly.
        if self._last is not None and frame.depth.any() and np.array_equal(frame.depth, self._last.depth):
            self._hint, self._doubts = _FROZEN, {}
            return None
        self._last = frame
        return frame

    def _posture_at(self, time: float) -> Array:
        """The posture nearest in time. Two are a tick apart, in which the pusher moves a millimetre at most."""
        return min(self._postures, key=lambda posture: abs(posture[0] - time))[1]

    def _detection(self, obj: FollowedObject) -> Detection:
        pose, confidence = obj.estimate.pose, obj.estimate.confidence
        if pose is None or not obj.is_usable:
            return Detection(None, confidence=confidence if pose is None else 0.0, is_hidden=obj.is_on_table)
        camera_from_table = np.linalg.inv(self._pipeline.camera.table_from_camera)
        level = obj.surface.table_from_object(pose * (1, 1, 1, 0, 0, 0))
        return Detection(camera_from_table @ level, confidence=confidence, tilt=math.hypot(*pose[4:]), is_hidden=False)


def _as_reply(error: Exception) -> Phys2RealError:
    if isinstance(error, Phys2RealError):
        return error
    if DEBUG:
        raise error
    return Phys2RealError(
        f"The depth tracker failed ({type(error).__name__}: {error}). Set PHYS2REAL_DEBUG=1 for more."
    )


def serve(pipe: Connection) -> None:
    """Reply to the requests on `pipe` until it closes."""
    cv2.setNumThreads(1)
    try:
        service = _Service(pipe.recv())
    except Exception as error:
        pipe.send(_as_reply(error))
        return
    with closing(service), suppress(EOFError, BrokenPipeError, ConnectionResetError):
        pipe.send(None)
        while True:
            request = pipe.recv()
            try:
                reply = service.reply(request)
            except Exception as error:
                reply = _as_reply(error)
                if isinstance(request, TrackFrame):
                    reply = FrameReport({}, -math.inf, False, str(reply), disturbance=service.disturbance)
            pipe.send(reply)


if __name__ == "__main__":
    serve(*inherited_pipes())
