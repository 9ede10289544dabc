"""The arm and the tracker as the arm's process holds them, read once a tick."""

from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np

from phys2real.geometry.arrays import Array
from phys2real.robot.arm.franka import Franka
from phys2real.robot.arm.pace import LockStep, RealTime
from phys2real.robot.arm.realtime import leave_control_core
from phys2real.robot.calibration.locator import Locator
from phys2real.robot.messages import Connect
from phys2real.robot.safety import PoseWatch
from phys2real.robot.table import Table
from phys2real.robot.trackers.opening import open_tracker


class Station:
    """The `Hardware` of a real or a simulated cell. `simulator` is the pipe on which a simulated one's time passes."""

    def __init__(self, request: Connect, simulator: Connection | None) -> None:
        self.host = request.host
        self.cell = request.cell
        self.table = Table(self.cell.table_height) if request.calibration is None else request.calibration.table
        self.obj = request.obj
        self.tare: Array = np.zeros(3)
        """The force (3,) that the arm reports at rest, which is taken off every reading [N]."""
        self.is_simulated = simulator is not None
        self._pace = RealTime() if simulator is None else LockStep(simulator)
        self.policy_wait = self._pace.policy_wait
        if not self.is_simulated:
            leave_control_core()
        # A camera's threads start first, or they would inherit the priority that libfranka gives this one.
        self.tracker = open_tracker(self.cell.tracker)
        self.driver = Franka(request.host, self.cell, use_control_core=not self.is_simulated)
        self.state = self.driver.read()
        self._watch: PoseWatch | None = None
        if request.calibration is not None:
            locator = Locator.from_calibration(request.calibration)
            self._watch = PoseWatch(self.tracker, locator, self.cell.limits)

    @property
    def watch(self) -> PoseWatch:
        """The object's pose at the last tick."""
        assert self._watch is not None, "only calibrating goes without a calibration"
        return self._watch

    def tick(self) -> float:
        """Wait for the next tick, read the arm and the object, and return the seconds that have passed."""
        self._pace.wait()
        previous_time = self.state.time
        reading = self.driver.read()
        self.state = replace(reading, force=reading.force - self.tare)
        if self._watch is not None:
            self._watch.update(self.state.time)
        return self.state.time - previous_time

    def close(self) -> None:
        """Give the arm its own settings back, and release the tracker."""
        self.driver.close()
        self.tracker.close()
