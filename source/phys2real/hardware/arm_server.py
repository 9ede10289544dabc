"""The arm and the tracker as the arm's process holds them, read once a tick."""

import time
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.hardware.arm import ArmState
from phys2real.hardware.clocks import LockStepClock, WallClock
from phys2real.hardware.franka.driver import FrankaDriver
from phys2real.hardware.messages import Connect
from phys2real.hardware.realtime import leave_control_core
from phys2real.hardware.safety import PoseMonitor
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.depth.client import DepthTracker
from phys2real.perception.observations import Disturbance, SeenShape, Surroundings, TablePlane
from phys2real.perception.trackers.interface import Tracker
from phys2real.perception.trackers.opening import open_tracker


class ArmServer:
    """The `Hardware` of a real or a simulated cell. `simulator` is the pipe on which a simulated one's time passes."""

    def __init__(self, request: Connect, simulator: Connection | None) -> None:
        self.host = request.host
        self.stated_cell = request.cell
        self.cell = request.cell
        """The same, with the obstacles and the table's edge that a depth camera has seen since the last preflight."""
        self._surroundings: Surroundings | None = None
        self.table = TablePlane(self.cell.table_height) if request.calibration is None else request.calibration.table
        self.known_object = request.obj
        self.tare: Array = np.zeros(3)
        """The force (3,) that the arm reports at rest, which is taken off every reading [N]."""
        self.is_simulated = simulator is not None
        self._pace = WallClock() if simulator is None else LockStepClock(simulator, lambda: self.driver.is_in_control)
        self.policy_wait = self._pace.policy_wait
        if not self.is_simulated:
            leave_control_core()
        # A camera's threads start first, or they would inherit the priority that libfranka gives this one.
        self.tracker: Tracker
        if request.depth_tracker is None:
            self.tracker = open_tracker(self.cell.tracker)
        else:
            self.tracker = DepthTracker(request.depth_tracker, in_lock_step=self.is_simulated)
        self.driver = FrankaDriver(request.host, self.cell, use_control_core=not self.is_simulated)
        self.state = self._read_arm()
        self.calibration = request.calibration
        self._watch: PoseMonitor | None = None
        self.watch_afresh()

    @property
    def obj(self) -> PushObject:
        """The object on the table."""
        assert self.known_object is not None
        return self.known_object

    @property
    def solid(self) -> PushObject:
        """The object, with the `seen_shape` if it has one. Its footprint then takes in what the camera has not seen."""
        shape = self.seen_shape
        if shape is None:
            return self.obj
        return self.obj.model_copy(update={"outline": shape.outline, "footprint": shape.envelope})

    @property
    def seen_shape(self) -> SeenShape | None:
        """For an object that has no mesh: its shape as a depth camera knows it by now."""
        return self.tracker.shape if isinstance(self.tracker, DepthTracker) else None

    @property
    def disturbance(self) -> Disturbance | None:
        """What a depth camera sees on the table that is not in `cell` yet."""
        return self.tracker.disturbance if isinstance(self.tracker, DepthTracker) else None

    def update_cell(self) -> None:
        """Bring `cell` up to a depth camera's newest survey. If there is none, it is the stated one."""
        seen = self.tracker.surroundings if isinstance(self.tracker, DepthTracker) else None
        if seen is self._surroundings:
            return
        self.cell = self.stated_cell
        if seen is not None:
            self.cell = self.cell.with_obstacles(seen.obstacles).with_table(seen.table).within(seen.field_of_view)
        self._surroundings = seen

    @property
    def camera(self) -> DepthTracker:
        """The tracker of a cell that has a depth camera."""
        assert isinstance(self.tracker, DepthTracker)
        return self.tracker

    def watch_afresh(self) -> None:
        """Forget the object's last pose."""
        if self.calibration is not None:
            self._watch = PoseMonitor(self.tracker, Locator.from_calibration(self.calibration), self.cell.limits)

    def look(self) -> None:
        """Let a depth camera read on, where nothing watches the object. `tick` does that otherwise."""
        if self._watch is None:
            self._show_posture()
            self.camera.poll()

    @property
    def watch(self) -> PoseMonitor:
        """The object's pose at the last tick."""
        assert self._watch is not None, "only calibrating goes without a calibration"
        return self._watch

    def tick(self) -> float:
        """Wait for the next tick, read the arm and the object, and return the seconds that have passed."""
        self._pace.wait()
        previous_time = self.state.time
        self.state = self._read_arm()
        if self._watch is not None:
            self._show_posture()
            self._watch.update(self.state.time)
        return self.state.time - previous_time

    def close(self) -> None:
        """Give the arm its own settings back, and release the tracker."""
        self.driver.close()
        self.tracker.close()

    def _read_arm(self) -> ArmState:
        reading = self.driver.read()
        return replace(reading, time=self._pace.clock(reading.time), force=reading.force - self.tare)

    def _show_posture(self) -> None:
        """A real camera stamps its frames by this machine's clock, and a simulated one by the arm's."""
        if isinstance(self.tracker, DepthTracker):
            self.tracker.note_arm(self.state.time if self.is_simulated else time.monotonic(), self.state.joints)
