"""The arm and the tracker as the arm's process holds them, and the clock by which it reads them."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import cast

import numpy as np

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array, Vector3
from phys2real.geometry.boxes import Box, posture_of
from phys2real.geometry.poses import Pose
from phys2real.hardware.arm import Arm, ArmState
from phys2real.hardware.arm_control import HANDOVER_SECONDS, TICK
from phys2real.hardware.cell import Cell
from phys2real.hardware.messages import Connect, SimulatorProgress
from phys2real.hardware.monitors import PoseMonitor
from phys2real.hardware.neighbours import Solid
from phys2real.hardware.occlusion import sight_clearance
from phys2real.hardware.realtime import leave_control_core
from phys2real.hardware.watchdog import Watchdog, WatchedDriver
from phys2real.objects.model import PushObject
from phys2real.perception.calibration.locator import Locator
from phys2real.perception.depth.client import DepthTracker
from phys2real.perception.observations import Disturbance, SeenShape, SeenSurroundings, Sighting, TablePlane
from phys2real.perception.trackers import open_tracker
from phys2real.perception.trackers.interface import Tracker

WRIST_SIZE = (0.2, 0.2, 0.5)
"""A depth camera ignores a box of this size above the flange of an arm that does not describe its body [m]."""
HIDING_MARGIN = 0.2
"""The arm may be hiding a marker if it is this near to the line of sight, which is only roughly known [m]."""


class ArmServer:
    """Owns the connections to a real or simulated cell's arm and tracker, and reads both once in each tick.

    Args:
        request: The arm's address, the cell, the objects and the calibration.
        make_arm: Makes the cell's arm.
        simulator: The pipe on which a simulated cell is told to advance. None for a real arm.
        watchdog: Guards every call of the driver.
    """

    def __init__(
        self, request: Connect, make_arm: Callable[[Cell], Arm], simulator: Connection | None, watchdog: Watchdog
    ) -> None:
        self.stated_cell = request.cell
        """The cell as the user described it."""
        self.cell = request.cell
        """The same, with the obstacles and the table's edge that a depth camera has seen since the last pre-flight."""
        self.calibration = request.calibration
        self.table_plane = (
            TablePlane(self.cell.table_height) if request.calibration is None else request.calibration.table_plane
        )
        self._marker_calibrations = request.marker_calibrations
        self.stated_objects = dict(request.objects)
        """The objects as the policy's process described them. A depth camera may follow more."""
        self.has_checked_arm = False
        """Whether the arm passed its last pre-flight check."""
        self.is_aside = False
        """Whether the arm's last move took it out of the camera's way."""
        self.corrected: Callable[[Pose], Pose] = lambda pose: pose
        """Takes the last trial's calibration offset off a tracked pose."""
        self.tare: Array = np.zeros(3)
        """The force (3,) that the arm reports at rest, which is subtracted from every reading [N]."""
        self.is_simulated = simulator is not None
        self._surroundings: SeenSurroundings | None = None
        self._clock = WallClock() if simulator is None else LockStepClock(simulator, self._is_in_control)
        self.policy_wait = self._clock.policy_wait
        """For how long, by the wall clock, the arm's clock may stand still while the policy answers [s]."""
        if not self.is_simulated:
            leave_control_core()
        # A camera's threads start first, or they would inherit the real-time priority that the driver gives this one.
        self._camera: DepthTracker | None = None
        if request.depth_tracker is not None:
            self._camera = DepthTracker(request.depth_tracker, in_lock_step=self.is_simulated)
        self.tracker: Tracker = self._camera or open_tracker(self.cell.tracker, list(request.objects))
        self.driver = cast(Arm, WatchedDriver(partial(make_arm, self.cell), watchdog))
        self._address = request.host
        self.connect_arm()
        self._is_connected = True
        self._frozen_ticks = 0
        try:
            self.senses_force = self.driver.senses_force
            self.state = self._read_arm()
            """The arm at the last tick."""
        except BaseException:
            self.close()
            raise
        self.monitors: dict[str, PoseMonitor] = {}
        """Each object's pose at the last tick, by name. There are none while calibrating."""
        self.missing: dict[str, str] = {}
        """For each object that the last look did not find: what to tell the user."""
        if self.calibration is not None and self._camera is None:
            self.monitors = {name: self._monitor(name) for name in request.objects}

    def connect_arm(self) -> None:
        """Connect to the arm, or replace a connection that has failed."""
        self.driver.connect(self._address, self.is_simulated)

    def name_of(self, name: str | None) -> str:
        """The name itself, or for None, that of the only object."""
        if name is not None:
            return name
        names = self.monitors.keys() | self.stated_objects.keys()
        if len(names) != 1:
            raise InputError(f"There are {len(names)} objects on the table. Say which one is meant.")
        return names.pop()

    def obj(self, name: str) -> PushObject:
        """A stated object. If it has no mesh, its footprint includes whatever the camera has not seen of it."""
        if name not in self.stated_objects:
            raise InputError(f"There is no object {name!r} to push. Look at the table, and name one that is on it.")
        shape = self.shapes.get(name)
        if shape is None:
            return self.stated_objects[name]
        return self.stated_objects[name].model_copy(update={"outline": shape.outline, "footprint": shape.envelope})

    def solid(self, name: str) -> Solid:
        """The shape of any object that is followed, even one that only the camera knows."""
        shape = self.shapes.get(name)
        if shape is None:
            obj = self.obj(name)
            return Solid(obj.outline, obj.footprint, obj.height, obj.mass)
        seen = Solid(shape.outline, shape.footprint, shape.height, envelope=shape.envelope)
        stated = self.stated_objects.get(name)
        return seen if stated is None else seen._replace(height=max(seen.height, stated.height), mass=stated.mass)

    @property
    def poses(self) -> dict[str, Pose]:
        """The last tracked pose of each object that has one."""
        return {name: monitor.pose for name, monitor in self.monitors.items() if monitor.pose is not None}

    @property
    def viewpoint(self) -> Array | None:
        """The camera's position (3,) in the base frame [m], or None if the tracker is not one camera."""
        if self.calibration is None or self.cell.tracker.kind not in ("depth", "apriltag"):
            return None
        return np.array(self.calibration.robot_from_tracker)[:3, 3]

    def may_hide(self, name: str) -> bool:
        """Whether the arm may be hiding the marker of an object, where that was last seen."""
        pose = self.monitors[name].pose
        if pose is None or self.is_aside:
            return False
        target = np.array([[*pose[:2], self.cell.table_height]])
        return sight_clearance(self.state.tip[None], self.cell.pusher, target, self.viewpoint).item() < HIDING_MARGIN

    @property
    def tip_height(self) -> float:
        """The height of the pusher's tip above the table, at the last tick [m]. Under tilt, it is that of its rim."""
        slope_x, slope_y = self.table_plane.slope
        tilt = math.hypot(*np.array([-slope_x, -slope_y, 1.0]) @ self.state.robot_from_tip[:3, :2])
        dip = tilt * (self.cell.pusher.shape.parts[0].cylinder_radius or 0.0)
        return float(self.state.tip[2]) - self.table_plane.height_at(self.state.tip) - dip

    @property
    def true_tip(self) -> Vector3 | None:
        """Where a simulated cell had the pusher's tip at the last tick [m]. None for a real arm."""
        return self._clock.true_tip

    @property
    def posture(self) -> Array:
        """The arm's posture at the last tick, as `posture_of` gives it."""
        state = self.state
        boxes = self.driver.body(state)
        if not boxes:
            centre = state.tip - (self.cell.pusher.length + WRIST_SIZE[2] / 2) * state.orientation[:, 2]
            boxes = [Box(centre, WRIST_SIZE, state.orientation)]
        return posture_of(state.robot_from_tip, boxes)

    @property
    def camera(self) -> DepthTracker:
        """The tracker of a cell that has a depth camera."""
        assert self._camera is not None
        return self._camera

    @property
    def shapes(self) -> Mapping[str, SeenShape]:
        """The shape of each object that has no mesh, as the depth camera knows it so far."""
        return {} if self._camera is None else self._camera.shapes

    @property
    def passed_over(self) -> tuple[str, ...]:
        """A sentence on each thing that a depth camera could not take for an object."""
        return () if self._camera is None else tuple(self._camera.passed_over)

    @property
    def disturbance(self) -> Disturbance | None:
        """What a depth camera sees on the table that is not in `cell` yet."""
        return None if self._camera is None else self._camera.disturbance

    def tick(self) -> float:
        """Wait for the next tick, read the arm and the objects' poses, and return the seconds that have passed."""
        self._clock.wait()
        previous_time = self.state.time
        self.state = self._read_arm()
        # Whatever waits by this clock would otherwise wait for ever.
        self._frozen_ticks = 0 if self.state.time > previous_time else self._frozen_ticks + 1
        if self._frozen_ticks > HANDOVER_SECONDS / TICK:
            raise Stop("arm_error", f"The time in the arm's readings stands still. {self.driver.remedy}")
        if self.calibration is not None:
            self._send_posture_to_camera()
            detections = self.tracker.poll()
            for monitor in self.monitors.values():
                monitor.update(self.state.time, detections)
        return self.state.time - previous_time

    def poll_camera(self) -> None:
        """Let the depth camera read a frame while it is being calibrated. At other times `tick` does that."""
        if self.calibration is None:
            self._send_posture_to_camera()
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

    def follow(self, sightings: Mapping[str, Sighting]) -> None:
        """Follow the objects that a depth camera has just looked for, from where it found them."""
        self.missing = {name: each.problem for name, each in sightings.items() if each.status not in ("seen", "hidden")}
        self.monitors = {}
        for name, sighting in sightings.items():
            if name in self.stated_objects or name in self.shapes:
                self.monitors[name] = self._monitor(name)
                self.monitors[name].restart(None if name in self.missing else sighting.pose)

    def disconnect_arm(self) -> None:
        """Have the driver restore the arm's own settings and disconnect, unless it has been asked to already."""
        if self._is_connected:
            self._is_connected = False
            self.driver.close()

    def close(self) -> None:
        """Release the arm and the tracker. To hear of the driver's failure, call `disconnect_arm` first."""
        with suppress(Stop, Phys2RealError):
            self.disconnect_arm()
        self.tracker.close()

    def _is_in_control(self) -> bool:
        return bool(self.driver.is_in_control)

    def _monitor(self, name: str) -> PoseMonitor:
        assert self.calibration is not None
        locator = Locator.from_calibration(self._marker_calibrations.get(name, self.calibration))
        return PoseMonitor(name, self.tracker, locator, self.cell.limits)

    def _read_arm(self) -> ArmState:
        reading = self.driver.read()
        if not isinstance(reading, ArmState):
            raise Stop("arm_error", f"The driver's read returned a {type(reading).__name__}. Return an ArmState.")
        force = reading.force - self.tare if self.senses_force else np.zeros(3)
        return replace(reading, time=self._clock.time(reading.time), force=force)

    def _send_posture_to_camera(self) -> None:
        """A real camera stamps its frames by this computer's clock, and a simulated one by the arm's."""
        if self._camera is not None:
            self._camera.note_arm(self.state.time if self.is_simulated else time.monotonic(), self.posture)


class WallClock:
    """Paces the safety loop of a real arm. It does not catch up after a late tick."""

    policy_wait = 0.0
    true_tip = None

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

    @property
    def true_tip(self) -> Vector3 | None:
        """Where the simulated cell had the pusher's tip when it last advanced [m]."""
        return self._progress.tip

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
        """A handshake runs in one of the driver's threads, at its own pace. No tick may pass meanwhile."""
        deadline = time.monotonic() + self.HANDOVER_SECONDS
        while self._progress.is_controlled not in (None, self._is_in_control()) and time.monotonic() < deadline:
            time.sleep(0.01)
            self._advance(0.0)
