"""The arm's part in a calibration. It runs in the arm's process.

To calibrate a marker, the operator guides the pusher against the object, and `measure_touch` records each touch. For
the hand-eye calibration of a depth camera, `CameraCalibrationMove` moves the pusher through six poses in its view.
"""

import math
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import UPRIGHT, mean_transform
from phys2real.hardware.approach import Leg, Waypoint, plan_leg
from phys2real.hardware.arm import ask_arm, reach_of
from phys2real.hardware.arm_control import ArmControl
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.cell import Cell
from phys2real.hardware.messages import CalibrationProgress, PolicyLink
from phys2real.hardware.safety import forbidden_zone
from phys2real.perception.calibration.touches import Touch
from phys2real.perception.depth.client import FetchStills
from phys2real.perception.trackers.interface import Detection
from phys2real.task.surroundings import tallest

AVERAGING_SECONDS = 0.5
MIN_SIGHTINGS = 8
LONGEST_SECONDS = 3.0
"""A touch is averaged for `AVERAGING_SECONDS`, or for up to this long if `MIN_SIGHTINGS` take longer [s]."""
MAX_TIP_MOTION = 0.001
"""The tip may move this far along each axis during a touch [m]."""

CALIBRATION_PLACES = ((0.25, 0.0), (0.25, 0.45), (0.7, 0.35), (0.75, 0.0), (0.7, -0.35), (0.25, -0.45))
"""For each pose: its share of the way from the workspace's inner edge to the outer, and its bearing [rad].

In a workspace that has no ring, the bearing counts as a share of `_WIDEST_BEARING`, which stands for its side."""
_WIDEST_BEARING = 0.8
LEAST_SPREAD = 0.2
"""The poses must span this distance to fix the camera's orientation [m]."""
HEIGHTS = (0.16, 0.05)
"""The tip alternates between these heights above the stated table, or the tallest obstacle in reach [m]."""
LEAN = math.radians(15)
"""The pusher leans by this to either side in turn, if the arm can tilt it [rad]. That reveals the camera's height."""
SETTLING_SECONDS = 0.3
"""The pusher rests this long before the camera's frames count, which also covers their latency [s]."""
STILL_SECONDS = 3.0
"""The camera has this long to deliver a still picture [s]."""


def measure_touch(server: ArmServer) -> Touch:
    """Average the pusher's pose and the marker's while both stand still.

    An arm may pause its connection while it is guided. So a failed connection is opened again, and if that fails too,
    the operator may repeat the touch.
    """
    with suppress(Stop):
        return _average(server)
    try:
        server.connect_arm()
        return _average(server)
    except InputError:
        raise
    except (Stop, Phys2RealError):
        raise InputError(f"The arm does not answer. {server.driver.remedy} The touches so far are kept.") from None


def _average(server: ArmServer) -> Touch:
    server.driver.check_pusher()
    name = server.name_of(None)
    server.tracker.poll()
    server.tick()
    began = server.state.time
    tips: list[Array] = []
    markers: list[Array] = []
    detections: list[Detection] = []
    seconds = LONGEST_SECONDS
    while server.state.time - began < seconds:
        server.tick()
        detection = server.tracker.poll().get(name)
        if detection is not None and detection.tracker_from_marker is not None:
            tips.append(server.state.robot_from_tip)
            markers.append(detection.tracker_from_marker)
            detections.append(detection)
        if len(detections) >= MIN_SIGHTINGS:
            seconds = AVERAGING_SECONDS

    if len(detections) < MIN_SIGHTINGS:
        raise InputError(f"The tracker does not see the object. {server.tracker.hint(name)}")
    tip_positions = [tip[:3, 3] for tip in tips]
    if np.ptp(tip_positions, axis=0).max() > MAX_TIP_MOTION:
        raise InputError("The pusher moved. Let go of the arm first.")
    rays = [detection.rays for detection in detections if detection.rays is not None]
    mean_rays = np.mean(rays, axis=0) if rays else None
    mean_detection = replace(detections[0], tracker_from_marker=mean_transform(markers), rays=mean_rays)
    return Touch(mean_transform(tips), mean_detection)


def _floor(cell: Cell) -> float:
    """The z of the table, or of the top of the tallest obstacle that the arm could meet in the workspace [m]."""
    region = cell.workspace.region
    in_reach = [each for each in cell.obstacles if forbidden_zone(each, cell.pusher).intersects(region)]
    return cell.table_height + tallest(in_reach)


def _spots(cell: Cell) -> list[Array]:
    """The points (2,) of the workspace that are nearest to `CALIBRATION_PLACES`."""
    workspace = cell.workspace
    spots = []
    for share, bearing in CALIBRATION_PLACES:
        side = bearing / (workspace.half_angle if workspace.has_ring else _WIDEST_BEARING)
        spots.append(np.array(workspace.nearest(*workspace.spread(share, side).tolist())))
    return spots


def require_room_for_calibration(cell: Cell) -> None:
    """Refuse a cell in which the arm cannot reach the poses, or in which they are too close to fix the camera."""
    spots = np.array(_spots(cell))
    lowest, highest = _floor(cell) + min(HEIGHTS), _floor(cell) + max(HEIGHTS)
    reach = reach_of(cell, lowest, highest)
    if reach is None:
        raise InputError(f"The tip must go from z = {lowest:.2f} to {highest:.2f} m, and cannot. Check table_height.")
    inner, outer = reach
    reaches = np.linalg.norm(spots, axis=1)
    if reaches.min() < inner or reaches.max() > outer:
        raise InputError(
            f"With this table and pusher the arm reaches from {inner:.2f} to {outer:.2f} m. Narrow [workspace]."
        )
    if np.ptp(spots, axis=0).max() < LEAST_SPREAD:
        raise InputError(f"The camera must see the pusher at places {LEAST_SPREAD:g} m apart. Widen [workspace].")


def plan_calibration_poses(cell: Cell, tip: Array, rotation: Rotation) -> list[Leg]:
    """The legs of a camera's calibration: up, to each pose in turn, and upright again.

    Args:
        cell: Gives the workspace, the obstacles and the limits.
        tip: (3,): the tip's position at the start, in the base frame [m].
        rotation: The pusher's orientation at the start.
    """
    here = Waypoint.above(tip[:2], tip[2])
    waypoints = [("lifting", here._replace(height=max(here.height, _floor(cell) + max(HEIGHTS))), rotation)]
    angle = LEAN if ask_arm(cell, lambda arm: arm.can_tilt) else 0.0
    for index, spot in enumerate(_spots(cell)):
        # About the line from the base, a lean costs the arm none of its reach.
        lean = Rotation.from_rotvec((-1) ** index * angle * np.append(spot / np.linalg.norm(spot), 0.0))
        waypoints.append(("to a pose", Waypoint.above(spot, _floor(cell) + HEIGHTS[index % 2]), lean * UPRIGHT))
    waypoints.append(("turning upright", waypoints[-1][1], UPRIGHT))

    legs = []
    for name, end, last in waypoints:
        legs.append(plan_leg(name, here, end, rotation, last, cell))
        here = end
        rotation = last
    return legs


class CameraCalibrationMove:
    """Moves through `plan_calibration_poses` under a trial's limits, and has the camera take a picture at each pose.

    Args:
        server: The arm and the depth camera.
        pipe: The connection to the operator's process.
        signals: A list to which this process's signal handler appends each stop signal that it receives.
    """

    def __init__(self, server: ArmServer, pipe: Connection, signals: list[int]) -> None:
        self._server = server
        self._control = ArmControl(server, signals)
        self._link = PolicyLink[CalibrationProgress](pipe, server.cell.limits.policy_timeout, server.policy_wait)
        self._poses_done = 0

    def run(self) -> bytes | Stop:
        """Make the move. Return the pickled pictures with their postures, or the `Stop` that cut it short."""
        self._server.camera.pause()
        return self._control.run(self._move) or self._server.camera.call(FetchStills())

    def _move(self) -> None:
        self._control.take()
        legs = plan_calibration_poses(self._server.cell, *self._control.last_command)
        self._control.note_planning()
        for leg in legs:
            self._follow(leg)

    def _follow(self, leg: Leg) -> None:
        needs_picture = leg.name == "to a pose"
        elapsed = 0.0
        while elapsed < leg.seconds + SETTLING_SECONDS * needs_picture:
            elapsed += self._tick(leg, elapsed)
        if not needs_picture:
            return
        server = self._server
        deadline = elapsed + STILL_SECONDS
        while not server.camera.has_still:
            server.poll_camera()
            elapsed += self._tick(leg, elapsed)
            if elapsed > deadline:
                raise Stop("stale_pose", server.camera.hint())
        server.camera.keep_still()
        while server.camera.owes_still and elapsed < deadline:
            server.poll_camera()
            elapsed += self._tick(leg, elapsed)
        self._poses_done += 1

    def _tick(self, leg: Leg, elapsed: float) -> float:
        seconds = self._control.tick()
        progress = CalibrationProgress(self._poses_done, len(CALIBRATION_PLACES))
        self._link.require_sign_of_life(progress, self._server.state.time)
        self._control.send(*leg.command_at(elapsed + seconds))
        return seconds
