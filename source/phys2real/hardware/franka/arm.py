"""The `Arm` of a Franka FR3 or Panda. Its reach and its body are known without franky, which only `driver` imports."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.boxes import Box
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.arm import Arm, ArmState, Sweep
from phys2real.hardware.cell import Cell
from phys2real.objects.fr3 import comfortable_reach, link_boxes

if TYPE_CHECKING:
    from phys2real.hardware.franka.driver import FrankaDriver

MAX_START_TWIST = math.radians(100)
"""The pusher may start turned this far from `UPRIGHT`, about any axis [rad]."""
MAX_START_ROLL = 0.6
"""Joints 3 and 5, which are at zero in the pushing posture, may start this far from zero [rad]."""


class Franka(Arm):
    """A Franka under Cartesian impedance control, with the gains and the thresholds that `cell` gives."""

    senses_force = True
    can_tilt = True
    needs_realtime = True
    sweeps = (Sweep("shoulder", 0.13, 0.15), Sweep("elbow", 0.3, 0.28))
    remedy = "In Desk, choose Execution and activate FCI."

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._opened: FrankaDriver | None = None

    @property
    def _driver(self) -> "FrankaDriver":
        if self._opened is None or not self._opened.is_connected:
            raise Stop("arm_error", f"The arm is not connected. {self.remedy}")
        return self._opened

    def connect(self, address: str, is_simulated: bool) -> None:
        from phys2real.hardware.franka.driver import FrankaDriver

        if self._opened is None:
            self._opened = FrankaDriver(address, self._cell, use_control_core=not is_simulated)
        else:
            self._opened.reconnect()

    def read(self) -> ArmState:
        return self._driver.read()

    def command(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        self._driver.command(tip, rotation, velocity)

    @property
    def is_in_control(self) -> bool:  # type: ignore[override]
        return self._opened is not None and self._opened.is_in_control

    def start(self) -> None:
        self._driver.start()

    def stop(self) -> None:
        self._driver.relax()

    def finish(self) -> Stop | None:
        return self._driver.finish()

    def check_pusher(self) -> None:
        self._driver.require_closed_fingers()

    def prepare(self, state: ArmState) -> None:
        """Set the payload. Refuse an elbow or a forearm that is rolled sideways, and a flange that is turned far."""
        self._driver.configure_pusher()
        _, _, upper_arm_roll, _, forearm_roll, _, _ = state.joints
        if max(abs(upper_arm_roll), abs(forearm_roll)) > MAX_START_ROLL:
            raise InputError(
                "The arm is far from its pushing posture. Guide it by hand to above the table, with the pusher down "
                "and the elbow up."
            )
        if (state.rotation * UPRIGHT.inv()).magnitude() > MAX_START_TWIST:
            raise InputError("The flange is turned away. Turn joint 7 by hand to near the middle of its range.")

    def recover(self) -> None:
        self._driver.recover()

    def close(self) -> None:
        if self._opened is not None and self._opened.is_connected:
            self._opened.close()

    def reach(self, lowest: float, highest: float) -> tuple[float, float]:
        length = self._cell.pusher.length
        return comfortable_reach(lowest + length, highest + length, length)

    def body(self, state: ArmState) -> Sequence[Box]:
        return link_boxes(state.joints)
