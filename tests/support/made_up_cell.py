"""A cell without physics, in which the arm's side runs inside the test's own process, hundreds of times a second.

The arm is at its command at once. Objects move only when a test moves them, or when the pusher shoves them straight
ahead of itself. Their poses reach the real UDP tracker on loopback.
"""

import json
import math
import socket
from contextlib import closing, contextmanager

import numpy as np
import shapely

from phys2real.geometry.poses import to_base_frame
from phys2real.geometry.transforms import transform
from phys2real.hardware.arm import Arm, ArmState
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.messages import Connect, PolicyReply, SimulatorProgress
from phys2real.hardware.watchdog import Watchdog
from phys2real.objects.model import flat_object
from phys2real.perception.calibration.file import make_calibration
from phys2real.perception.cell_layout import UdpSettings


def block(half_side=0.03, height=0.02):
    return flat_object(
        "block", shapely.box(-half_side, -half_side, half_side, half_side).exterior.coords[:-1], height, 0.1
    )


class MadeUpArm(Arm):
    """Follows its commands exactly, and keeps them in `path`."""

    is_in_control = False

    def __init__(self, tip):
        self.tip = np.array(tip, dtype=float)
        self.path = [self.tip]
        self.starts = 0

    def connect(self, address, is_simulated):
        pass

    def read(self):
        return ArmState(tip=self.tip)

    def start(self):
        self.is_in_control = True
        self.starts += 1

    def command(self, tip, rotation, velocity):
        self.tip = tip
        self.path.append(tip)

    def finish(self):
        self.is_in_control = False


class MadeUpTable:
    """Stands in for the simulator's pipe. Each object's marker is mounted 1 cm higher than the one before."""

    def __init__(self, cell, arm, objects, poses, port):
        self.arm = arm
        self.objects = objects
        self.poses = {name: np.array(pose, dtype=float) for name, pose in poses.items()}
        self.unseen = set()
        self.lifted = set()
        self.clock = 0.0
        self._reach = cell.pusher.radius
        self._address = "127.0.0.1", port
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._ticks = 0
        self._sent_at = -math.inf
        self._last_tip = arm.tip

    def footprint(self, name):
        return shapely.Polygon(to_base_frame(self.objects[name].footprint, self.poses[name]))

    def send(self, seconds):
        self.clock += seconds
        self._ticks += 1
        tip = self.arm.tip
        for name, pose in self.poses.items():
            is_near = tip[2] < self.objects[name].height and math.dist(tip[:2], pose[:2]) < 0.15
            if is_near and self.footprint(name).dwithin(shapely.Point(tip[:2]), self._reach):
                pose[:2] += (tip - self._last_tip)[:2] * ((tip - self._last_tip)[:2] @ (pose[:2] - tip[:2]) > 0)
        self._last_tip = tip
        for number, name in enumerate(self.objects if self.clock > self._sent_at + 0.009 else ()):
            self._sent_at = self.clock
            x, y, yaw = self.poses[name]
            position = None if name in self.unseen else [x, y, 0.01 * number + 0.05 * (name in self.lifted)]
            quaternion = [0, 0, math.sin(yaw / 2), math.cos(yaw / 2)]
            message = {"id": number, "frame": self._ticks, "position": position, "quaternion": quaternion}
            self._socket.sendto(json.dumps(message).encode(), self._address)

    def recv(self):
        return SimulatorProgress(self.clock, self.arm.is_in_control)

    def close(self):
        self._socket.close()


class MadeUpPolicy:
    """Stands in for the pipe to the policy's process. `answer` takes a status, and may return a `PolicyReply`."""

    def __init__(self, answer=lambda status: None):
        self.statuses = []
        self._answer = answer
        self._replies = []

    def send(self, status):
        self.statuses.append(status)
        self._replies.append(self._answer(status) or PolicyReply(status.pusher_xy))

    def poll(self, timeout=0.0):
        return bool(self._replies)

    def recv(self):
        return self._replies.pop()


@contextmanager
def made_up_cell(cell, objects, poses, tip, port, driver=MadeUpArm):
    """Yields the `ArmServer` and the `MadeUpTable`. `driver` makes the arm, given its tip."""
    tracker = UdpSettings(port=port, ids={name: number for number, name in enumerate(objects)})
    cell = cell.model_copy(update={"tracker": tracker})
    calibrations = {
        name: make_calibration(cell, obj, np.eye(4), transform((0, 0, 0.01 * number)))
        for number, (name, obj) in enumerate(objects.items())
    }
    request = Connect("", cell, objects, next(iter(calibrations.values())), None, calibrations)
    arm = driver(tip)
    with (
        closing(MadeUpTable(cell, arm, objects, poses, port)) as table,
        closing(Watchdog(print)) as watchdog,
        closing(ArmServer(request, lambda *_: arm, table, watchdog)) as server,
    ):
        yield server, table
