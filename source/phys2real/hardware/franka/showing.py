"""Showing the rod to the camera at a few poses, for its calibration, in the arm's process."""

import math
from multiprocessing.connection import Connection

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import Leg, Waypoint, plan_leg
from phys2real.hardware.cell import Cell
from phys2real.hardware.control import Control
from phys2real.hardware.fence import obstacles_in_reach
from phys2real.hardware.fr3 import comfortable_reach
from phys2real.hardware.franka.station import Station
from phys2real.hardware.hardware import TICK
from phys2real.hardware.messages import Showing
from phys2real.hardware.policy_link import PolicyLink
from phys2real.hardware.safety import Stop
from phys2real.perception.trackers.depth_messages import FetchStills
from phys2real.task.obstacles import tallest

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


def require_room_to_show(cell: Cell) -> None:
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


def plan_showing(cell: Cell, tip: Array, rotation: Rotation) -> list[Leg]:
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


class RodShow:
    """Moves through `plan_showing` under the limits of a trial. `pipe` leads to the operator's process."""

    def __init__(self, station: Station, pipe: Connection, signals: list[int]) -> None:
        self._station = station
        self._control = Control(station, signals)
        self._link = PolicyLink[Showing](pipe, station.cell.limits.policy_timeout, station.policy_wait)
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
            for leg in plan_showing(station.cell, station.state.tip, station.state.rotation):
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
            self._link.ask(Showing(self._shown, len(PLACES)), now)
        return seconds
