"""A simulated motion-capture system, which sends the documented UDP message.

The simulator's end of its depth camera: it sends how things stand, and the tracker's process draws that.
"""

import json
import math
import socket
from collections import deque
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array, Vector3
from phys2real.geometry.transforms import planar_transform, transform
from phys2real.hardware.simulated_cell.faults import GLITCH_SECONDS, SPELL_EVERY, Fault, Flaws, PropName
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_TRACKER, TrialSetup, object_from_marker
from phys2real.objects.model import PushObject, Transform

if TYPE_CHECKING:
    from phys2real.hardware.simulated_cell.physics import CellPhysics


FRAME_SECONDS = 0.01
"""The time between two frames, unless a lower rate is planted."""
FAULT_SHIFTS: dict[Fault | None, Vector3] = {"jump": (0.06, 0.0, 0.0), "lifted": (0.0, 0.0, 0.05)}


def free_port(address: str) -> tuple[str, int]:
    """The address, with a UDP port that is free there."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind((address, 0))
        return probe.getsockname()


class SimulatedMocap:
    """Sends to `destination`, a free port at the loopback `address`."""

    def __init__(self, address: str, obj: PushObject) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        self.destination = free_port(address)
        self._object_from_marker = object_from_marker(obj)
        self._tracker_from_robot = np.linalg.inv(ROBOT_FROM_TRACKER)
        self._frame = 0
        self._packets: deque[bytes] = deque(maxlen=2)
        self._frames_due = 0.0

    def stage(self, staging: TrialSetup) -> None:
        """Take on a trial's noise, latency and flaws."""
        flaws = staging.flaws
        self._staging = staging
        self._random = np.random.default_rng(staging.seed)
        self._delayed: deque[Array] = deque(maxlen=1 + round(staging.pose_latency / FRAME_SECONDS))
        self._tracker_offset = transform((flaws.offset_x, flaws.offset_y, 0.0))
        self._marker_offset = planar_transform((flaws.marker_x, flaws.marker_y, flaws.marker_yaw), 0.0)
        self._pushing_time = 0.0

    def send(self, robot_from_object: Array, fault: Fault | None, is_pushing: bool) -> None:
        """Send the next frame for an object at this true pose (4, 4), as the `fault` in force allows."""
        if fault != "stuck":
            robot_from_object = self._tracker_offset @ robot_from_object @ self._marker_offset
            self._delayed.append(robot_from_object @ self._object_from_marker)
        if is_pushing:
            self._pushing_time += FRAME_SECONDS
        self._frames_due += self._staging.flaws.tracker_rate * FRAME_SECONDS
        if self._frames_due < 1:
            return
        self._frames_due -= 1
        if fault == "stutter":
            self._packets.rotate()
        elif fault != "frozen":
            self._frame += 1
            self._packets.append(json.dumps({"frame": self._frame, **self._measure(self._delayed[0], fault)}).encode())
        if fault != "silence":
            self._socket.sendto(self._packets[-1], self.destination)

    def _measure(self, robot_from_marker: Array, fault: Fault | None) -> dict[str, list[float] | None]:
        staging = self._staging
        if fault == "untracked" or self._is_in_spell(staging.flaws.blink):
            return {"position": None, "quaternion": None}
        glitch = staging.flaws.glitch if self._is_in_spell(GLITCH_SECONDS) else 0.0
        shift = FAULT_SHIFTS.get(fault, (glitch, 0.0, 0.0))
        position = robot_from_marker[:3, 3] + shift + self._random.normal(0, staging.position_noise, 3)
        rotation_noise = Rotation.from_rotvec(self._random.normal(0, staging.yaw_noise, 3))
        rotation = rotation_noise * Rotation.from_matrix(robot_from_marker[:3, :3])
        tracker_from_marker = self._tracker_from_robot @ transform(position, rotation)
        return {
            "position": [math.nan] * 3 if fault == "nan" else tracker_from_marker[:3, 3].tolist(),
            "quaternion": Rotation.from_matrix(tracker_from_marker[:3, :3]).as_quat().tolist(),
        }

    def _is_in_spell(self, seconds: float) -> bool:
        """Whether a flaw that lasts this long, and comes after every `SPELL_EVERY` of pushing, is now in force."""
        return self._pushing_time >= SPELL_EVERY and self._pushing_time % SPELL_EVERY < seconds


RATE = 30.0
LATENCY = 0.1
"""From a frame's capture to its delivery, unless another is planted [s]."""


class Snapshot(BaseModel):
    """All that decides one frame."""

    time: float
    joints: list[float]
    robot_from_object: Transform
    props: dict[PropName, Vector3]
    seed: int
    flaws: Flaws
    fault: Fault | None


class CameraFeed:
    """Sends `Snapshot`s to `destination`, a free port at the loopback `address`, once they are due."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        self.destination = free_port(address)
        self._frames_due = 0.0

    def stage(self, staging: TrialSetup) -> None:
        """Take on a trial's looks and flaws."""
        self._staging = staging
        self._on_the_way: deque[Snapshot] = deque()
        self._pushing_time = 0.0

    def send(self, now: float, physics: "CellPhysics", fault: Fault | None, is_pushing: bool) -> None:
        """Take in the cell's true state. It is called every `FRAME_SECONDS`."""
        flaws = self._staging.flaws
        self._pushing_time += FRAME_SECONDS * is_pushing
        if self._pushing_time >= SPELL_EVERY and self._pushing_time % SPELL_EVERY < flaws.blink:
            fault = fault or "untracked"
        if fault != "stuck":
            self._shown = transform(FAULT_SHIFTS.get(fault, (0.0, 0.0, 0.0))) @ physics.robot_from_object
        self._frames_due += min(flaws.tracker_rate, RATE) * FRAME_SECONDS
        if self._frames_due >= 1 and fault != "silence":
            self._frames_due %= 1
            snapshot = Snapshot(
                time=now,
                joints=physics.joints.tolist(),
                robot_from_object=self._shown.tolist(),
                props=physics.prop_places,
                seed=self._staging.seed,
                flaws=flaws,
                fault=fault,
            )
            self._on_the_way.append(snapshot)
        latency = LATENCY if flaws.pose_latency is None else flaws.pose_latency
        while self._on_the_way and self._on_the_way[0].time + latency <= now + FRAME_SECONDS / 2:
            self._socket.sendto(self._on_the_way.popleft().model_dump_json().encode(), self.destination)
