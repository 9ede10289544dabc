"""`SimulatedArm`: what stands in for an arm and its controller in the simulated cell."""

import os
import socket
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Protocol, runtime_checkable

from phys2real.core import plugins
from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array, Vector3
from phys2real.hardware.cell import Cell

STEP = 0.001
"""The physics and the simulated controller advance in steps this long [s]."""
FLANGE = "flange"
"""The name of the body to which the cell fits the pusher."""
ARMS_OWN_FAULTS = ("force", "reflex", "button")
"""The faults that only some arms can have. The cell acts out all the others for any arm."""


@runtime_checkable
class SimulatedArm(Protocol):
    """An arm in MuJoCo, with a controller to which the arm's real driver connects over loopback.

    The cell file names it as `arm.simulator`, and it is made as `simulator(cell)`. The cell adds the pusher, the table,
    the objects and the tracker. In each step of 1 ms it calls `control`, advances the physics, and calls `report`.
    Time passes only between two calls of the driver, so a command may not wait for its effect.
    """

    mjcf: str
    """The arm in its base frame. The pusher is fitted along the z of its body "flange", which must point down."""
    faults: Collection[str] = ()
    """Which of "force", "reflex" and "button" it can have. "force" needs a driver that senses force."""
    sockets: Sequence[socket.socket] = ()
    """Those on which the driver makes requests. While no time passes, `stand_still` is called as soon as one comes."""
    is_controlled: bool = False
    """Whether the arm is following a driver. Timed events, such as a hand that comes, count only while it is True."""
    has_handshake: bool = False
    """Whether control changes hands only after the driver's `start` or `stop` has returned.

    If so, no time passes until `is_controlled` agrees with the driver's `is_in_control`.
    """

    @abstractmethod
    def open(self, model: Any, data: Any) -> str:
        """Begin to serve, and return the address for the driver. The arm's joints come first in MuJoCo's `model`."""

    @abstractmethod
    def place(self, tip: Vector3) -> None:
        """Set the joints so that the upright pusher's tip is here [m], and hold them there."""

    @abstractmethod
    def control(self) -> None:
        """Take the driver's commands, and set the actuators for the next step."""

    def report(self, force: Array) -> None:
        """Send a state to a driver that does not ask. `force` (3,) is the pusher's, in the base frame [N]."""

    def stand_still(self, force: Array) -> None:
        """Serve the driver once, while no time passes."""
        self.control()
        self.report(force)

    def wants_step(self, is_lock_step: bool) -> bool:
        """Whether time should pass now, though the arm's process has not asked for it."""
        return not is_lock_step

    def plant(self, fault: str) -> None:
        """Act out the arm's part in a fault that begins now, if it has one."""


def own_hosts() -> list[str]:
    """Loopback addresses that the simulated cells of other processes are unlikely to use."""
    high, low = divmod(os.getpid() % 65536, 256)
    return [f"127.{net}.{high}.{low}" for net in range(100, 120)]


def make_simulated_arm(cell: Cell) -> SimulatedArm:
    """The stand-in for the cell's arm."""
    name = cell.arm.simulator
    if name is None:
        raise InputError(
            f"The arm {cell.arm.driver} has no simulator. Name one as arm.simulator in the cell file, or leave out "
            "the cell file to rehearse with the simulated FR3."
        )
    arm = plugins.make(name, cell)
    if not isinstance(arm, SimulatedArm):
        raise InputError(f"{name} did not make a SimulatedArm with an mjcf. Derive it from phys2real.SimulatedArm.")
    return arm
