"""The arm and the tracker as the arm's process holds them, and the clock by which it reads them."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.hardware.arm import TICK, ArmDriver, ArmState
from phys2real.hardware.cell import Cell
from phys2real.hardware.guards import PoseMonitor
from phys2real.hardware.messages import Connect, SimulatorProgress
from phys2real.hardware.realtime import leave_control_core
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.depth.client import DepthTracker
from phys2real.perception.observations import Disturbance, SeenShape, SeenSurroundings, TablePlane
from phys2real.perception.trackers import open_tracker
from phys2real.perception.trackers.interface import Tracker

type DriverFactory = Callable[[str, Cell, bool], ArmDriver]
"""Connects to the arm at an address, in a cell. The flag says whether to control it in real time."""


class ArmServer:
    """Owns the connections to a real or simulated cell's arm and tracker, and reads both once in each tick.

    Args:
        request: The arm's address, the cell, the object and the calibration.
        open_driver: Connects to the arm.
        simulator: The pipe on which a simulated cell is told to advance. None for a real arm.
    """

    def __init__(self, request: Connect, open_driver: DriverFactory, simulator: Connection | None) -> None:
        self.stated_cell = request.cell
        """The cell as the user described it."""
        self.cell = request.cell
        """The same, with the obstacles and the table's edge that a depth camera has seen since the last pre-flight."""
        self.calibration = request.calibration
        self.table_plane = (
            TablePlane(self.cell.table_height) if request.calibration is None else request.calibration.table_plane
        )
        self.stated_object = request.obj
        """The object as the policy's process described it. None until a depth camera has seen an unknown one."""
        self.tare: Array = np.zeros(3)
        """The force (3,) that the arm reports at rest, which is subtracted from every reading [N]."""
        self.is_simulated = simulator is not None
        self._surroundings: SeenSurroundings | None = None
        self._clock = WallClock() if simulator is None else LockStepClock(simulator, lambda: self.driver.is_in_control)
        self.policy_wait = self._clock.policy_wait
        """For how long, by the wall clock, the arm's clock may stand still while the policy answers [s]."""
        if not self.is_simulated:
            leave_control_core()
        # A camera's threads start first, or they would inherit the real-time priority that the driver gives this one.
        self._camera: DepthTracker | None = None
        if request.depth_tracker is not None:
            self._camera = DepthTracker(request.depth_tracker, in_lock_step=self.is_simulated)
        self.tracker: Tracker = self._camera or open_tracker(self.cell.tracker)
        self.driver = open_driver(request.host, self.cell, not self.is_simulated)
        self.state = self._read_arm()
        """The arm at the last tick."""
        self._poses: PoseMonitor | None = None
        self.forget_pose()

    @property
    def obj(self) -> PushObject:
        """The object. If it has a `seen_shape`, its footprint includes whatever the camera has not seen of it."""
        assert self.stated_object is not None
        shape = self.seen_shape
        if shape is None:
            return self.stated_object
        return self.stated_object.model_copy(update={"outline": shape.outline, "footprint": shape.envelope})

    @property
    def poses(self) -> PoseMonitor:
        """The object's pose at the last tick."""
        assert self._poses is not None, "only calibrating goes without a calibration"
        return self._poses

    @property
    def tip_height(self) -> float:
        """The height of the pusher's tip above the table, at the last tick [m]."""
        return float(self.state.tip[2]) - self.table_plane.height_at(self.state.tip)

    @property
    def camera(self) -> DepthTracker:
        """The tracker of a cell that has a depth camera."""
        assert self._camera is not None
        return self._camera

    @property
    def seen_shape(self) -> SeenShape | None:
        """For an object that has no mesh: its shape as the depth camera knows it so far."""
        return None if self._camera is None else self._camera.shape

    @property
    def disturbance(self) -> Disturbance | None:
        """What a depth camera sees on the table that is not in `cell` yet."""
        return None if self._camera is None else self._camera.disturbance

    def tick(self) -> float:
        """Wait for the next tick, read the arm and the object's pose, and return the seconds that have passed."""
        self._clock.wait()
        previous_time = self.state.time
        self.state = self._read_arm()
        if self._poses is not None:
            self._send_joints_to_camera()
            self._poses.update(self.state.time)
        return self.state.time - previous_time

    def poll_camera(self) -> None:
        """Let the depth camera read a frame while it is being calibrated. At other times `tick` does that."""
        if self._poses is None:
            self._send_joints_to_camera()
            self.camera.poll()

    def update_cell(self) -> None:
        """Update `cell` from a depth camera's newest survey. It becomes a new object only if there is a new survey."""
        seen = None if self._camera is None else self._camera.surroundings
        if seen is self._surroundings:
            return
        self.cell = self.stated_cell
        if seen is not None:
            self.cell = self.cell.with_obstacles(seen.obstacles).with_table(seen.table).within_view(seen.field_of_view)
        self._surroundings = seen

    def forget_pose(self) -> None:
        """Forget the object's last pose, so that the next one does not count as a jump."""
        if self.calibration is not None:
            self._poses = PoseMonitor(self.tracker, Locator.from_calibration(self.calibration), self.cell.limits)

    def close(self) -> None:
        """Restore the arm's own settings, and release the tracker."""
        self.driver.close()
        self.tracker.close()

    def _read_arm(self) -> ArmState:
        reading = self.driver.read()
        return replace(reading, time=self._clock.time(reading.time), force=reading.force - self.tare)

    def _send_joints_to_camera(self) -> None:
        """A real camera stamps its frames by this computer's clock, and a simulated one by the arm's."""
        if self._camera is not None:
            self._camera.note_arm(self.state.time if self.is_simulated else time.monotonic(), self.state.joints)


class WallClock:
    """Paces the safety loop of a real arm. It does not catch up after a late tick."""

    policy_wait = 0.0

    def __init__(self) -> None:
        self._due = time.monotonic()

    def time(self, arm_clock: float) -> float:
        """The safety loop's time [s], which is the reading of the arm's own clock."""
        return arm_clock

    def wait(self) -> None:
        """Sleep until the next tick is due."""
        now = time.monotonic()
        self._due = max(self._due + TICK, now)
        time.sleep(self._due - now)


class LockStepClock:
    """Paces a simulated cell, whose time passes only inside `wait`.

    So a busy computer makes a trial slower but changes no outcome, and the same seed gives the same logs.

    Args:
        simulator: The pipe on which the simulated cell is told to advance.
        is_in_control: Returns whether the driver believes that it controls the arm.
    """

    policy_wait = 4.0
    HANDOVER_SECONDS = 10.0
    """The longest wait, by the wall clock, for the driver and the simulated arm to agree on who has control [s]."""

    def __init__(self, simulator: Connection, is_in_control: Callable[[], bool]) -> None:
        self._simulator = simulator
        self._is_in_control = is_in_control
        self._progress = SimulatorProgress(0.0, False)

    def time(self, arm_clock: float) -> float:
        """Simulated time [s]. The arm's own clock will not do, since it also counts repeated states."""
        return self._progress.clock

    def wait(self) -> None:
        """Have the simulated cell advance by one tick."""
        with suppress(EOFError, OSError):  # the driver's own connection reports a simulator that has ended
            self._await_handover()
            self._advance(TICK)
            self._await_handover()

    def _advance(self, seconds: float) -> None:
        self._simulator.send(seconds)
        self._progress = self._simulator.recv()

    def _await_handover(self) -> None:
        """Control begins and ends in one of the driver's threads, at its own pace. No tick may pass meanwhile."""
        deadline = time.monotonic() + self.HANDOVER_SECONDS
        while self._progress.is_controlled != self._is_in_control() and time.monotonic() < deadline:
            time.sleep(0.01)
            self._advance(0.0)
