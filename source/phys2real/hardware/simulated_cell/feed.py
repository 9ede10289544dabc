"""The simulator's end of its depth camera: it sends how things stand, and the tracker's process draws that."""

import socket
from collections import deque
from typing import TYPE_CHECKING

from pydantic import BaseModel

from phys2real.geometry.transforms import transform
from phys2real.hardware.simulated_cell.faults import SPELL_EVERY, Fault, Flaws
from phys2real.hardware.simulated_cell.props import PropName
from phys2real.hardware.simulated_cell.staging import Staging
from phys2real.hardware.simulated_cell.tracker import FAULT_SHIFTS, FRAME_SECONDS, free_port
from phys2real.objects.model import Transform, Vector3

if TYPE_CHECKING:  # the tracker's process reads snapshots, and does without MuJoCo
    from phys2real.hardware.simulated_cell.scene import CellPhysics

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

    def stage(self, staging: Staging) -> None:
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
