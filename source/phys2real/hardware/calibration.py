"""Recording one touch of a calibration, in the arm's process.

Showing the rod to the camera at a few poses, for its calibration, in the arm's process.
"""

import math
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import UPRIGHT, mean_transform
from phys2real.hardware.approach import Leg, Waypoint, plan_leg
from phys2real.hardware.arm import TICK
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.cell import Cell
from phys2real.hardware.control import ArmControl
from phys2real.hardware.franka.driver import read_opening, require_closed
from phys2real.hardware.messages import CalibrationProgress, PolicyLink
from phys2real.hardware.safety import Stop, obstacles_in_reach
from phys2real.objects.fr3 import comfortable_reach
from phys2real.perception.calibration.touches import Touch
from phys2real.perception.depth.client import FetchStills
from phys2real.perception.trackers.interface import Sighting
from phys2real.task.surroundings import tallest

AVERAGING_SECONDS = 0.5
MIN_SIGHTINGS = 8
LONGEST_SECONDS = 3.0
"""A touch is averaged for up to this long if it takes that to collect `MIN_SIGHTINGS`."""
MAX_ROD_MOTION = 0.001
"""The rod may move this far along each axis during a touch [m]."""


def measure(station: ArmServer) -> Touch:
    """Average the rod's pose and the marker's while both stand still.

    An FR3 pauses its connection while it is guided in Programming mode. So a failed one is opened again, and if that
    fails too, the operator may repeat the touch.
    """
    if station.driver.is_connected:
        with suppress(Stop):
            return _average(station)
    try:
        station.driver.reconnect()
        return _average(station)
    except InputError:
        raise
    except (Stop, Phys2RealError):
        raise InputError(
            "The arm does not answer. In Desk, go back to Execution and activate FCI; the touches so far are kept."
        ) from None


def _average(station: ArmServer) -> Touch:
    if station.cell.has_hand:
        require_closed(read_opening(station.host))
    station.tracker.poll()
    station.tick()
    began = station.state.time
    tips: list[Array] = []
    markers: list[Array] = []
    sightings: list[Sighting] = []
    seconds = LONGEST_SECONDS
    while station.state.time - began < seconds:
        station.tick()
        sighting = station.tracker.poll()
        if sighting is not None and sighting.tracker_from_marker is not None:
            tips.append(station.state.robot_from_tip)
            markers.append(sighting.tracker_from_marker)
            sightings.append(sighting)
        if len(sightings) >= MIN_SIGHTINGS:
            seconds = AVERAGING_SECONDS

    if len(sightings) < MIN_SIGHTINGS:
        raise InputError(f"The tracker does not see the object. {station.tracker.hint()}")
    tip_positions = [tip[:3, 3] for tip in tips]
    if np.ptp(tip_positions, axis=0).max() > MAX_ROD_MOTION:
        raise InputError("The rod moved. Let go of the arm first.")
    rays = [sighting.rays for sighting in sightings if sighting.rays is not None]
    mean_rays = np.mean(rays, axis=0) if rays else None
    mean_sighting = replace(sightings[0], tracker_from_marker=mean_transform(markers), rays=mean_rays)
    return Touch(mean_transform(tips), mean_sighting)


PLACES = ((0.25, 0.0), (0.25, 0.45), (0.7, 0.35), (0.75, 0.0), (0.7, -0.35), (0.25, -0.45))
"""Where the rod is shown: the share of the way from the workspace's inner edge to its outer, and the bearing [rad]."""
LEAST_SPREAD = 0.2
HEIGHTS = (0.16, 0.05)
"""Of its tip above the table that the cell file states, or above the tallest obstacle in reach, in turn [m]."""
LEAN = math.radians(15)
"""It leans by this to either side in turn. An upright rod would say nothing of the camera's height."""
SETTLING_SECONDS = 0.3
"""The rod rests this long before the camera's frames count, which also outlasts their latency."""
STILL_SECONDS = 3.0
"""The camera has this long to deliver a still picture."""
SIGN_OF_LIFE_SECONDS = 0.05


def _floor(cell: Cell) -> float:
    return cell.table_height + tallest(obstacles_in_reach(cell.obstacles, cell.pusher, cell.workspace))


def _spots(cell: Cell) -> list[Array]:
    """The points (2,) of the workspace that are nearest to `PLACES`."""
    workspace = cell.workspace
    spots = []
    for share, bearing in PLACES:
        reach = workspace.inner + share * (workspace.outer - workspace.inner)
        spots.append(np.array(workspace.nearest(reach * math.cos(bearing), reach * math.sin(bearing))))
    return spots


def require_room_for_calibration(cell: Cell) -> None:
    """Refuse a cell in which the arm cannot reach the poses, or in which they are too close to fix the camera."""
    spots = np.array(_spots(cell))
    flange = _floor(cell) + cell.rod.length
    inner, outer = comfortable_reach(flange + min(HEIGHTS), flange + max(HEIGHTS), cell.rod.length)
    reaches = np.linalg.norm(spots, axis=1)
    if reaches.min() < inner or reaches.max() > outer:
        raise InputError(
            f"With this table and rod the arm reaches from {inner:.2f} to {outer:.2f} m. Narrow [workspace]."
        )
    if np.ptp(spots, axis=0).max() < LEAST_SPREAD:
        raise InputError(f"The rod must be shown at places {LEAST_SPREAD:g} m apart. Widen [workspace].")


def plan_calibration_poses(cell: Cell, tip: Array, rotation: Rotation) -> list[Leg]:
    """The legs from `tip` (3,) and `rotation`: up, to each place to show the rod at, and upright again."""
    here = Waypoint.above(tip[:2], tip[2])
    stops = [("lifting", here._replace(height=max(here.height, _floor(cell) + max(HEIGHTS))), rotation)]
    for index, spot in enumerate(_spots(cell)):
        # About the line from the base, a lean costs the arm none of its reach.
        lean = Rotation.from_rotvec((-1) ** index * LEAN * np.append(spot / np.linalg.norm(spot), 0.0))
        stops.append(("showing", Waypoint.above(spot, _floor(cell) + HEIGHTS[index % 2]), lean * UPRIGHT))
    stops.append(("righting", stops[-1][1], UPRIGHT))

    legs = []
    for name, end, last in stops:
        legs.append(plan_leg(name, here, end, rotation, last, cell.limits.speed, cell.limits.acceleration))
        here = end
        rotation = last
    return legs


class CameraCalibrationMove:
    """Moves through `plan_calibration_poses` under the limits of a trial. `pipe` leads to the operator's process."""

    def __init__(self, station: ArmServer, pipe: Connection, signals: list[int]) -> None:
        self._station = station
        self._control = ArmControl(station, signals)
        self._link = PolicyLink[CalibrationProgress](pipe, station.cell.limits.policy_timeout, station.policy_wait)
        self._shown = 0

    def run(self) -> bytes | Stop:
        """Return the reply to `ShowRod`."""
        station = self._station
        station.camera.pause()
        finished = Stop("settled", "")
        try:
            station.tick()
            self._control.check_signals_and_fault()
            self._control.take()
            for leg in plan_calibration_poses(station.cell, station.state.tip, station.state.rotation):
                self._follow(leg)
            stop = finished
        except Stop as raised:
            stop = raised
        except BaseException:
            self._control.halt(Stop("unfinished", ""))
            raise
        stop = self._control.halt(stop)
        return station.camera.call(FetchStills()) if stop is finished else stop

    def _follow(self, leg: Leg) -> None:
        is_showing = leg.name == "showing"
        elapsed = 0.0
        while elapsed < leg.seconds + SETTLING_SECONDS * is_showing:
            elapsed += self._tick(leg, elapsed)
        if not is_showing:
            return
        station = self._station
        deadline = elapsed + STILL_SECONDS
        while not station.camera.has_still:
            station.look()
            elapsed += self._tick(leg, elapsed)
            if elapsed > deadline:
                raise Stop("stale_pose", station.camera.hint())
        station.camera.keep_still()
        while station.camera.owes_still and elapsed < deadline:
            station.look()
            elapsed += self._tick(leg, elapsed)
        self._shown += 1

    def _tick(self, leg: Leg, elapsed: float) -> float:
        seconds = self._control.tick()
        now = self._station.state.time
        self._link.receive(now)
        tip, rotation = leg.at(elapsed + seconds)
        next_tip, _ = leg.at(elapsed + seconds + TICK)
        self._control.send(tip, rotation, velocity=(next_tip - tip) / TICK)
        if self._link.question is None and now - self._link.asked_at >= SIGN_OF_LIFE_SECONDS:
            self._link.ask(CalibrationProgress(self._shown, len(PLACES)), now)
        return seconds
