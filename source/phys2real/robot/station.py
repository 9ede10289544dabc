"""The arm and the tracker as the arm's process holds them, read once a tick."""

from multiprocessing.connection import Connection

from phys2real.robot.calibration import Locator
from phys2real.robot.cell import OptiTrackSettings, TrackerSettings, UdpSettings
from phys2real.robot.franka import Franka
from phys2real.robot.messages import Connect
from phys2real.robot.pace import LockStep, RealTime
from phys2real.robot.realtime import use_control_core
from phys2real.robot.safety import PoseWatch
from phys2real.robot.trackers.sighting import Tracker
from phys2real.robot.trackers.udp import UdpTracker


def open_tracker(settings: TrackerSettings) -> Tracker:
    if isinstance(settings, UdpSettings):
        return UdpTracker(settings)
    if isinstance(settings, OptiTrackSettings):
        from phys2real.robot.trackers.optitrack import OptiTrack

        return OptiTrack(settings)
    from phys2real.robot.trackers.tags import TagTracker

    return TagTracker(settings)


class Station:
    def __init__(self, request: Connect, simulator: Connection | None) -> None:
        self.cell, self.obj, self.is_simulated = request.cell, request.obj, simulator is not None
        self.pace = RealTime() if simulator is None else LockStep(simulator)
        self.pin(to_control_core=False)
        # A camera's threads start first, or they would inherit the priority that libfranka gives this one.
        self.tracker = open_tracker(self.cell.tracker)
        self.franka = Franka(request.host, self.cell)
        self.state = self.franka.read()
        self._watch: PoseWatch | None = None
        if request.calibration is not None:
            self._watch = PoseWatch(self.tracker, Locator.of(request.calibration), self.cell.limits)

    @property
    def watch(self) -> PoseWatch:
        assert self._watch is not None, "only calibrating goes without a calibration"
        return self._watch

    def tick(self) -> float:
        """Wait for the next tick, read the arm and the object, and return the time that has passed."""
        self.pace.wait()
        before, self.state = self.state, self.franka.read()
        if self._watch is not None:
            self._watch.update(self.state.time)
        return self.state.time - before.time

    def pin(self, to_control_core: bool) -> None:
        if not self.is_simulated:
            use_control_core(to_control_core)

    def close(self) -> None:
        self.franka.close()
        self.tracker.close()
