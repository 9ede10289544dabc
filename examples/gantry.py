"""A three-axis gantry: a template for the driver of any arm that follows a position.

`Gantry` is the driver, and all that a real machine needs. `SimulatedGantry` stands in for the machine in the simulated
cell. The two exchange JSON over UDP, as a driver and a motion controller might. gantry.toml is the cell file.
"""

import json
import socket
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real import Arm, ArmState, Box, Cell, InputError, SimulatedArm, Stop, Sweep

BEAM_HEIGHT = 0.8
HIGHEST_FLANGE = 0.65


class Gantry(Arm):
    """The controller reports and follows the flange's position [m]. It senses no force, and cannot tilt the pusher."""

    sweeps = (Sweep("beam", lowest=BEAM_HEIGHT - 0.05),)

    def __init__(self, cell: Cell, timeout: float = 0.1) -> None:
        self.length = cell.pusher.length
        self.timeout = timeout
        self.requests = 0

    def connect(self, address: str, is_simulated: bool) -> None:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal()):
            raise InputError(f"{address!r} is not a gantry's address. Give HOST:PORT.")
        self.link = socket.socket(type=socket.SOCK_DGRAM)
        self.link.settimeout(1.5 if is_simulated else self.timeout)  # a simulator shares this computer
        self.link.connect((host, int(port)))

    def ask(self, **request: object) -> dict[str, Any]:
        self.requests += 1
        self.link.send(json.dumps(request | {"number": self.requests}).encode())
        while (reply := json.loads(self.link.recv(1024)))["number"] != self.requests:
            pass  # a late reply to an earlier request
        return reply

    def read(self) -> ArmState:
        reply = self.ask()
        x, y, z = reply["position"]
        fault = Stop("user_stop", "The gantry's stop button is pressed. Release it.") if reply["stopped"] else None
        return ArmState(tip=np.array([x, y, z - self.length]), fault=fault)

    def command(self, tip: np.ndarray, rotation: Rotation, velocity: np.ndarray) -> None:
        x, y, z = tip
        self.ask(target=(x, y, z + self.length))

    def start(self) -> None:
        self.ask(enable=True)

    def stop(self) -> None:
        self.ask(enable=False)

    def close(self) -> None:
        self.link.close()

    def reach(self, lowest: float, highest: float) -> tuple[float, float] | None:
        return (0.0, 1.0) if highest + self.length <= HIGHEST_FLANGE else None

    def body(self, state: ArmState) -> list[Box]:
        x, y, z = state.tip
        column = Box(centre=(x, y, z + self.length + 0.375), size=(0.06, 0.06, 0.75))
        return [column, Box(centre=(x - 0.07, 0.0, BEAM_HEIGHT), size=(0.08, 1.2, 0.08))]


class SimulatedGantry(SimulatedArm):
    """Three slides with position servos of limited force, and a controller that answers each request."""

    faults = ("button",)
    mjcf = f"""
    <mujoco>
      <default><position kp="50000" dampratio="1" forcerange="-60 60" inheritrange="1"/></default>
      <worldbody>
        <body name="beam">
          <joint name="x" type="slide" axis="1 0 0" range="0.24 0.81"/>
          <geom type="box" pos="-0.07 0 {BEAM_HEIGHT}" size="0.035 0.6 0.035" mass="3"/>
          <body name="column" gravcomp="1">
            <joint name="y" type="slide" axis="0 1 0" range="-0.46 0.46"/>
            <joint name="z" type="slide" axis="0 0 1" range="0.05 {HIGHEST_FLANGE}"/>
            <geom type="box" pos="0 0 0.375" size="0.03 0.03 0.375" mass="1.5"/>
            <body name="flange" quat="0 1 0 0"/>
          </body>
        </body>
      </worldbody>
      <actuator><position joint="x"/><position joint="y"/><position joint="z"/></actuator>
    </mujoco>"""

    def __init__(self, cell: Cell) -> None:
        self.length = cell.pusher.length

    def open(self, model: Any, data: Any) -> str:
        self.position, self.target = data.qpos[:3], data.ctrl
        self.link = socket.socket(type=socket.SOCK_DGRAM)
        self.link.bind(("127.0.0.1", 0))
        self.link.setblocking(False)
        self.sockets = [self.link]
        return "{}:{}".format(*self.link.getsockname())

    def place(self, tip: tuple[float, float, float]) -> None:
        x, y, z = tip
        self.position[:] = self.target[:] = x, y, z + self.length
        self.is_stopped = False

    def control(self) -> None:
        with suppress(BlockingIOError):
            message, sender = self.link.recvfrom(1024)
            request = json.loads(message)
            if "enable" in request:
                self.is_controlled = request["enable"]
                self.target[:] = self.position
            if "target" in request and self.is_controlled and not self.is_stopped:
                self.target[:] = request["target"]
            reply = {"number": request["number"], "position": self.position.tolist(), "stopped": self.is_stopped}
            self.link.sendto(json.dumps(reply).encode(), sender)

    def plant(self, fault: str) -> None:
        if fault == "button":
            self.is_stopped = True
            self.target[:] = self.position
