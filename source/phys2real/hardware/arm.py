"""What a trial needs of the arm and the tracker. `arm.station.Station` provides it."""

from dataclasses import dataclass
from typing import Protocol

from scipy.spatial.transform import Rotation

from phys2real.geometry.arrays import Array
from phys2real.hardware.cell import Cell
from phys2real.hardware.safety import PoseMonitor, Stop
from phys2real.objects.model import PushObject
from phys2real.perception.observations import Disturbance, SeenShape, TablePlane

TICK = 0.005
"""The period of the loop that checks the limits and moves the set point [s]."""
CLOCK_TOLERANCE = 1e-6
"""Absorbs rounding when two readings of the arm's clock, which counts milliseconds, are compared [s]."""


@dataclass(frozen=True)
class ArmState:
    """One reading of the arm."""

    time: float
    """The arm's own clock [s]."""
    robot_from_tip: Array
    """(4, 4): the pose of the rod's tip in the base frame."""
    force: Array
    """(3,): the force on the rod in the base frame, as the arm estimates it [N]. Its sign is not relied on."""
    joints: Array
    """(7,): the joint angles [rad]."""
    fault: Stop | None
    """Why the arm would refuse to move, or None if it would not."""

    @property
    def tip(self) -> Array:
        """The position (3,) of the rod's tip in the base frame [m]."""
        return self.robot_from_tip[:3, 3]

    @property
    def rotation(self) -> Rotation:
        """The rod's orientation in the base frame."""
        return Rotation.from_matrix(self.robot_from_tip[:3, :3])


class ArmDriver(Protocol):
    """An arm under Cartesian impedance control."""

    @property
    def is_in_control(self) -> bool:
        """Whether the arm is following our commands."""

    def start(self) -> None:
        """Take control, holding the present pose."""

    def command(self, tip: Array, rotation: Rotation, velocity: Array) -> None:
        """Set the tip's position (3,) [m], orientation and velocity (3,) [m/s], in the base frame."""

    def relax(self) -> bool:
        """Begin to fade the controller into damping, and say if that began. Control ends once the arm is at rest."""

    def finish(self) -> Stop | None:
        """Wait for control to end, and return the arm's own reason if it ended it."""


class Hardware(Protocol):
    """The arm and the tracker of one cell, read once a tick."""

    cell: Cell
    """It is replaced only by `update_cell`, and only if something has changed."""
    table: TablePlane
    state: ArmState
    """The arm at the last tick."""

    @property
    def obj(self) -> PushObject:
        """The object on the table."""

    @property
    def solid(self) -> PushObject:
        """The same, with a footprint that takes in whatever of it a camera has not seen."""

    @property
    def seen_shape(self) -> SeenShape | None:
        """For an object that has no mesh: its shape as a depth camera knows it by now."""

    @property
    def disturbance(self) -> Disturbance | None:
        """What a depth camera sees on the table that is not in `cell` yet."""

    @property
    def driver(self) -> ArmDriver:
        """What moves the arm."""

    @property
    def watch(self) -> PoseMonitor:
        """The object's pose at the last tick."""

    @property
    def policy_wait(self) -> float:
        """Wall-clock seconds for which the arm's clock may stand still while the policy answers; 0 on a real arm."""

    def update_cell(self) -> None:
        """Bring `cell` up to a depth camera's newest survey."""

    def tick(self) -> float:
        """Wait for the next tick, read the arm and the object, and return the seconds that have passed."""
