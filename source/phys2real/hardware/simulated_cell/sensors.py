"""The simulated cell's trackers, at the simulator's end. Both send over UDP on loopback.

`SimulatedMocap` measures the objects with the sensor model of `phys2real.sim.sensors`, and sends each marker's pose in
the documented JSON message. `CameraFeed` sends the true state, which `rendering` draws in the tracker's process.
"""

import json
import math
import socket
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array, Matrix4, Vector3
from phys2real.geometry.transforms import transform
from phys2real.hardware.simulated_cell.faults import ActiveFault, Fault, Flaws, PropName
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
    """A motion-capture system that tracks a marker on each object. A marker's id is its object's place in the list.

    Args:
        address: A loopback address. The messages go to `destination`, a free port there.
        objects: The objects, by name.
    """

    def __init__(self, address: str, objects: Mapping[str, PushObject]) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        self.destination = free_port(address)
        self._object_from_marker = {name: object_from_marker(obj) for name, obj in objects.items()}
        self._tracker_from_robot = np.linalg.inv(ROBOT_FROM_TRACKER)
        self._frame = 0
        self._frames: deque[list[bytes]] = deque(maxlen=2)
        self._frames_due = 0.0

    def stage(self, setup: TrialSetup, physics: "CellPhysics") -> None:
        """Take on a trial's noise, latency and flaws. `physics` already has the objects in their places."""
        flaws = setup.flaws
        self._model = SensorModel(
            position_noise=setup.position_noise,
            yaw_noise=setup.yaw_noise,
            latency=setup.pose_latency,
            offset=flaws.offset,
            dropout=flaws.blink,
            glitch=(flaws.glitch, 0.0, 0.0),
        )
        self._rate = flaws.tracker_rate
        self._random = np.random.default_rng(setup.seed)
        self._true_poses = np.zeros((len(self._object_from_marker), 6))
        self.forget_past(physics)

    def forget_past(self, physics: "CellPhysics") -> None:
        """Go on as if the objects had always been where they are, so that none is reported on its way there."""
        self._sample(physics.object_poses)
        self._sensor = PoseSensor(self._model, FRAME_SECONDS, self._true_poses, self._random)

    def send(self, now: float, physics: "CellPhysics", fault: ActiveFault, is_pushing: bool) -> None:
        """Measure the objects, and send a frame if one is due. Call it every `FRAME_SECONDS`.

        Args:
            now: The simulated time [s].
            physics: The cell's true state.
            fault: The fault that is in force.
            is_pushing: Whether the pushing has begun. Only then does the time to the next blink or glitch run.
        """
        present = physics.object_poses
        self._sample({name: pose for name, pose in present.items() if fault.of(name) != "stuck"})
        measured = self._sensor.read(self._true_poses[:, None], faults_advance=is_pushing)[:, 0]
        self._frames_due += self._rate * FRAME_SECONDS
        if self._frames_due < 1:
            return
        self._frames_due -= 1
        if fault.kind == "stutter":
            self._frames.rotate()
        elif fault.kind != "frozen":
            self._frame += 1
            markers = [
                self._marker_pose(name, pose, fault.of(name) if name in present else "untracked")
                for name, pose in zip(self._object_from_marker, measured, strict=True)
            ]
            messages = ({"frame": self._frame, "id": index, **marker} for index, marker in enumerate(markers))
            self._frames.append([json.dumps(message).encode() for message in messages])
        if fault.kind != "silence":
            for packet in self._frames[-1]:
                self._socket.sendto(packet, self.destination)

    def _sample(self, poses: Mapping[str, Array]) -> None:
        for index, name in enumerate(self._object_from_marker):
            if name in poses:
                self._true_poses[index] = _as_coordinates(poses[name])

    def _marker_pose(self, name: str, measured: Array, fault: Fault | None) -> dict[str, list[float] | None]:
        """The message's fields for an object that was measured at these coordinates (6,)."""
        if fault == "untracked" or np.isnan(measured).any():
            return {"position": None, "quaternion": None}
        x, y, yaw, z, roll, pitch = measured
        position = np.add((x, y, z), FAULT_SHIFTS.get(fault, 0.0))
        robot_from_object = transform(position, Rotation.from_euler("xyz", (roll, pitch, yaw)))
        tracker_from_marker = self._tracker_from_robot @ robot_from_object @ self._object_from_marker[name]
        return {
            "position": [math.nan] * 3 if fault == "nan" else tracker_from_marker[:3, 3].tolist(),
            "quaternion": Rotation.from_matrix(tracker_from_marker[:3, :3]).as_quat().tolist(),
        }


def _as_coordinates(robot_from_object: Array) -> Array:
    """A pose (4, 4) as x, y, yaw, z, roll and pitch, which is how `PoseSensor` takes it."""
    x, y, z = robot_from_object[:3, 3]
    (xx, _, _), (yx, _, _), (zx, zy, zz) = robot_from_object[:3, :3].tolist()
    roll, pitch, yaw = math.atan2(zy, zz), math.atan2(-zx, math.hypot(zy, zz)), math.atan2(yx, xx)
    return np.array([x, y, yaw, z, roll, pitch])


def _shifted(robot_from_object: Array, fault: Fault | None) -> Array:
    return transform(FAULT_SHIFTS[fault]) @ robot_from_object if fault in FAULT_SHIFTS else robot_from_object


class Snapshot(BaseModel):
    """All that determines one depth frame."""

    time: float
    joints: list[float]
    objects: dict[str, Matrix4]
    """The pose of each object that is on the table."""
    props: dict[PropName, Vector3]
    seed: int
    flaws: Flaws
    fault: ActiveFault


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
        self._shown: dict[str, Array] = {}

    def forget_past(self, physics: "CellPhysics") -> None:
        """Drop the frames that are still on their way, which show the objects where they were."""
        self._delayed.clear()

    def send(self, now: float, physics: "CellPhysics", fault: ActiveFault, is_pushing: bool) -> None:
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
            fault = fault if fault.kind else ActiveFault("untracked", physics.last_pushed)
        self._shown = {
            name: self._shown.get(name, pose) if fault.of(name) == "stuck" else _shifted(pose, fault.of(name))
            for name, pose in physics.object_poses.items()
        }
        self._frames_due += min(flaws.tracker_rate, CAMERA_RATE) * FRAME_SECONDS
        if self._frames_due >= 1 and fault.kind != "silence":
            self._frames_due %= 1
            snapshot = Snapshot(
                time=now,
                joints=physics.joints.tolist(),
                objects={name: pose.tolist() for name, pose in self._shown.items()},
                props=physics.prop_places,
                seed=self._setup.seed,
                flaws=flaws,
                fault=fault,
            )
            self._delayed.append(snapshot)
        latency = CAMERA_LATENCY if flaws.pose_latency is None else flaws.pose_latency
        while self._delayed and self._delayed[0].time + latency <= now + FRAME_SECONDS / 2:
            self._socket.sendto(self._delayed.popleft().model_dump_json().encode(), self.destination)
