"""The simulated cell's trackers, at the simulator's end. Both send over UDP on loopback.

`SimulatedMocap` measures the object with the sensor model of `phys2real.sim.sensors`, and sends the marker's pose in
the documented JSON message. `CameraFeed` sends the true state, which `rendering` draws in the tracker's process.
"""

import json
import math
import socket
from collections import deque
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array, Matrix4, Vector3
from phys2real.geometry.transforms import transform
from phys2real.hardware.simulated_cell.faults import Fault, Flaws, PropName
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_TRACKER, TrialSetup, object_from_marker
from phys2real.objects.model import PushObject
from phys2real.sim.sensors import FAULT_PERIOD, PoseSensor, SensorModel

if TYPE_CHECKING:  # the tracker's process reads snapshots, and does without the simulator
    from phys2real.hardware.simulated_cell.physics import CellPhysics


FRAME_SECONDS = 0.01
"""The trackers sample the cell this often [s]."""
CAMERA_RATE = 30.0
"""The depth camera's frame rate, unless a lower one is planted [Hz]."""
CAMERA_LATENCY = 0.1
"""The time from a depth frame's capture to its delivery, unless another is planted [s]."""
FAULT_SHIFTS: dict[Fault | None, Vector3] = {"jump": (0.06, 0.0, 0.0), "lifted": (0.0, 0.0, 0.05)}


def free_port(address: str) -> tuple[str, int]:
    """The address, with a UDP port that is free there."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind((address, 0))
        return probe.getsockname()


class SimulatedMocap:
    """A motion-capture system that tracks a marker on `obj`. It sends to `destination`, a free port at `address`."""

    def __init__(self, address: str, obj: PushObject) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        self.destination = free_port(address)
        self._object_from_marker = object_from_marker(obj)
        self._tracker_from_robot = np.linalg.inv(ROBOT_FROM_TRACKER)
        self._frame = 0
        self._packets: deque[bytes] = deque(maxlen=2)
        self._frames_due = 0.0

    def stage(self, setup: TrialSetup, physics: "CellPhysics") -> None:
        """Take on a trial's noise, latency and flaws. `physics` already has the object in its place."""
        flaws = setup.flaws
        model = SensorModel(
            position_noise=setup.position_noise,
            yaw_noise=setup.yaw_noise,
            latency=setup.pose_latency,
            offset=flaws.offset,
            dropout=flaws.blink,
            glitch=(flaws.glitch, 0.0, 0.0),
        )
        self._rate = flaws.tracker_rate
        self._true_pose = _as_coordinates(physics.robot_from_object)
        self._sensor = PoseSensor(model, FRAME_SECONDS, self._true_pose[None], np.random.default_rng(setup.seed))

    def send(self, now: float, physics: "CellPhysics", fault: Fault | None, is_pushing: bool) -> None:
        """Measure the object, and send a frame if one is due. Call it every `FRAME_SECONDS`.

        Args:
            now: The simulated time [s].
            physics: The cell's true state.
            fault: The fault that is in force.
            is_pushing: Whether the pushing has begun. Only then does the time to the next blink or glitch run.
        """
        if fault != "stuck":
            self._true_pose = _as_coordinates(physics.robot_from_object)
        measured = self._sensor.read(self._true_pose[None, None], faults_advance=is_pushing)[0, 0]
        self._frames_due += self._rate * FRAME_SECONDS
        if self._frames_due < 1:
            return
        self._frames_due -= 1
        if fault == "stutter":
            self._packets.rotate()
        elif fault != "frozen":
            self._frame += 1
            self._packets.append(json.dumps({"frame": self._frame, **self._marker_pose(measured, fault)}).encode())
        if fault != "silence":
            self._socket.sendto(self._packets[-1], self.destination)

    def _marker_pose(self, measured: Array, fault: Fault | None) -> dict[str, list[float] | None]:
        """The message's fields for an object that was measured at these coordinates (6,)."""
        if fault == "untracked" or np.isnan(measured).any():
            return {"position": None, "quaternion": None}
        x, y, yaw, z, roll, pitch = measured
        position = np.add((x, y, z), FAULT_SHIFTS.get(fault, 0.0))
        robot_from_object = transform(position, Rotation.from_euler("xyz", (roll, pitch, yaw)))
        tracker_from_marker = self._tracker_from_robot @ robot_from_object @ self._object_from_marker
        return {
            "position": [math.nan] * 3 if fault == "nan" else tracker_from_marker[:3, 3].tolist(),
            "quaternion": Rotation.from_matrix(tracker_from_marker[:3, :3]).as_quat().tolist(),
        }


def _as_coordinates(robot_from_object: Array) -> Array:
    """A pose (4, 4) as x, y, yaw, z, roll and pitch, which is how `PoseSensor` takes it."""
    x, y, z = robot_from_object[:3, 3]
    roll, pitch, yaw = Rotation.from_matrix(robot_from_object[:3, :3]).as_euler("xyz", suppress_warnings=True)
    return np.array([x, y, yaw, z, roll, pitch])


class Snapshot(BaseModel):
    """All that determines one depth frame."""

    time: float
    joints: list[float]
    robot_from_object: Matrix4
    props: dict[PropName, Vector3]
    seed: int
    flaws: Flaws
    fault: Fault | None


class CameraFeed:
    """Sends `Snapshot`s, after the camera's latency, to `destination`, a free port at the loopback `address`."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        self.destination = free_port(address)
        self._frames_due = 0.0

    def stage(self, setup: TrialSetup, physics: "CellPhysics") -> None:
        """Take on a trial's seed and flaws."""
        self._setup = setup
        self._delayed: deque[Snapshot] = deque()
        self._pushing_time = 0.0

    def send(self, now: float, physics: "CellPhysics", fault: Fault | None, is_pushing: bool) -> None:
        """Take a snapshot if a frame is due, and send those whose latency has passed. Call it every `FRAME_SECONDS`.

        Args:
            now: The simulated time [s].
            physics: The cell's true state.
            fault: The fault that is in force.
            is_pushing: Whether the pushing has begun. Only then does the time to the next blink run.
        """
        flaws = self._setup.flaws
        self._pushing_time += FRAME_SECONDS * is_pushing
        if self._pushing_time >= FAULT_PERIOD and self._pushing_time % FAULT_PERIOD < flaws.blink:
            fault = fault or "untracked"
        if fault != "stuck":
            self._shown = transform(FAULT_SHIFTS.get(fault, (0.0, 0.0, 0.0))) @ physics.robot_from_object
        self._frames_due += min(flaws.tracker_rate, CAMERA_RATE) * FRAME_SECONDS
        if self._frames_due >= 1 and fault != "silence":
            self._frames_due %= 1
            snapshot = Snapshot(
                time=now,
                joints=physics.joints.tolist(),
                robot_from_object=self._shown.tolist(),
                props=physics.prop_places,
                seed=self._setup.seed,
                flaws=flaws,
                fault=fault,
            )
            self._delayed.append(snapshot)
        latency = CAMERA_LATENCY if flaws.pose_latency is None else flaws.pose_latency
        while self._delayed and self._delayed[0].time + latency <= now + FRAME_SECONDS / 2:
            self._socket.sendto(self._delayed.popleft().model_dump_json().encode(), self.destination)
