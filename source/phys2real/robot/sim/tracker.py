"""A simulated motion-capture system, which sends the documented UDP message."""

import json
import math
import socket
from collections import deque

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.objects.model import PushObject
from phys2real.robot.frames import planar_transform, transform
from phys2real.robot.sim.faults import GLITCH_SECONDS, SPELL_EVERY, Fault
from phys2real.robot.sim.staging import ROBOT_FROM_TRACKER, Staging, object_from_marker

FRAME_SECONDS = 0.01


class Tracker:
    def __init__(self, address: str, obj: PushObject) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, 0))
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            self.destination: tuple[str, int] = probe.getsockname()
        self._object_from_marker, self._tracker_from_robot = object_from_marker(obj), np.linalg.inv(ROBOT_FROM_TRACKER)
        self._frame, self._packet = 0, b""

    def stage(self, staging: Staging) -> None:
        self._staging, self._random = staging, np.random.default_rng(staging.seed)
        self._delayed: deque[Array] = deque(maxlen=1 + round(staging.pose_latency / FRAME_SECONDS))
        x, y, marker_x, marker_y, turn = staging.flaws.offset
        self._shift, self._slip = transform((x, y, 0.0)), planar_transform((marker_x, marker_y, turn), 0.0)
        self._pushed_for = 0.0

    def send(self, robot_from_object: Array, fault: Fault | None, is_pushing: bool = False) -> None:
        self._delayed.append(self._shift @ robot_from_object @ self._slip @ self._object_from_marker)
        self._pushed_for += FRAME_SECONDS * is_pushing
        if fault != "frozen":
            self._frame += 1
            self._packet = json.dumps({"frame": self._frame, **self._measure(self._delayed[0], fault)}).encode()
        if fault != "silence":
            self._socket.sendto(self._packet, self.destination)

    def _measure(self, marker: Array, fault: Fault | None) -> dict[str, list[float] | None]:
        flaws, (spells, into_spell) = self._staging.flaws, divmod(self._pushed_for, SPELL_EVERY)
        if fault == "untracked" or (spells and into_spell < flaws.blink):
            return {"position": None, "quaternion": None}
        glitch = flaws.glitch if spells and into_spell < GLITCH_SECONDS else 0.0
        error = {"jump": (0.06, 0, 0), "lifted": (0, 0, 0.05)}.get(fault or "", (glitch, 0, 0))
        position = marker[:3, 3] + error + self._random.normal(0, self._staging.position_noise, 3)
        turn = Rotation.from_rotvec(self._random.normal(0, self._staging.yaw_noise, 3))
        seen = self._tracker_from_robot @ transform(position, turn * Rotation.from_matrix(marker[:3, :3]))
        return {
            "position": [math.nan] * 3 if fault == "nan" else seen[:3, 3].tolist(),
            "quaternion": Rotation.from_matrix(seen[:3, :3]).as_quat().tolist(),
        }
