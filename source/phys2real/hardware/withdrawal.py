"""Withdrawing the pusher: off the objects, up above them, and if asked, out of the camera's way."""

import math
from collections.abc import Sequence
from multiprocessing.connection import Connection

import numpy as np
import shapely

from phys2real.core.errors import InputError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.transforms import UPRIGHT
from phys2real.hardware.approach import Leg, Waypoint, among, can_pass_at, plan_back_off, plan_leg, travel_height
from phys2real.hardware.arm import reach_of
from phys2real.hardware.arm_control import ArmControl, TipCommand
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.cell import OVERHEAD_CLEARANCE, Cell
from phys2real.hardware.messages import PolicyLink, Withdraw, WithdrawalStatus
from phys2real.hardware.monitors import SceneMonitor
from phys2real.hardware.occlusion import sight_clearance
from phys2real.hardware.safety import require_room_for_links

CLEAR_VIEW = 0.03
"""The arm is out of the way once it is this far from every line of sight to an object [m]."""
LEAST_GAIN = 0.01
"""If no place is out of the way, the arm moves to the best one unless that is better by less than this [m]."""
_REACHES, _BEARINGS = 6, 17


def plan_withdrawal(
    cell: Cell, start: TipCommand, heights: Sequence[float], targets: Array, viewpoint: Array | None
) -> list[Leg]:
    """The legs that lift the pusher straight up, and then take it to the nearest place where the arm hides nothing.

    Args:
        cell: Gives the workspace and the limits. The objects are among its obstacles.
        start: The pusher's pose, in the base frame.
        heights: The objects' heights [m]. The tip rises above the greatest that the arm can reach over.
        targets: (m, 3): the points that the camera is to see, in the base frame [m]. With none, the pusher only rises.
        viewpoint: (3,): the camera's position, if it is known [m].
    """
    tip, rotation = start
    reach = np.array([math.hypot(*cell.workspace.nearest(*tip[:2]))])
    overhead = [cell.table_height + top + OVERHEAD_CLEARANCE for top in sorted({0.0, *heights}, reverse=True)]
    height = max(tip[2], next((each for each in overhead if can_pass_at(cell, each, reach)), overhead[-1]))
    spot, height = _place_aside(cell, TipCommand(np.append(tip[:2], height), rotation), targets, viewpoint)
    here = Waypoint.above(tip[:2], tip[2])
    lifted = here._replace(height=height)
    legs = [plan_leg("lifting", here, lifted, rotation, rotation, cell)] if height > tip[2] + 0.002 else []
    if spot is not None:
        legs.append(plan_leg("moving aside", lifted, Waypoint.above(spot, height), rotation, UPRIGHT, cell))
    return legs


def _place_aside(cell: Cell, start: TipCommand, targets: Array, viewpoint: Array | None) -> tuple[Array | None, float]:
    """The point (2,) to go to from the lifted pusher's pose, or None to stay; and the z at which to travel [m]."""
    lifted, rotation = start
    if not len(targets):
        return None, lifted[2]
    workspace = cell.workspace
    shares = np.meshgrid(np.linspace(0.03, 0.97, _REACHES), np.linspace(-0.9, 0.9, _BEARINGS))
    grid = workspace.spread(*(each.ravel() for each in shares))
    inner, outer = reach_of(cell, lifted[2], lifted[2]) or (math.inf, 0.0)
    reaches = np.linalg.norm(grid, axis=1)
    is_reached = shapely.contains_xy(workspace.region, grid) & (inner <= reaches) & (reaches <= outer)
    spots = np.vstack([lifted[:2], grid[is_reached]])
    tips = np.column_stack([spots, np.full(len(spots), lifted[2])])
    clearance = np.minimum(sight_clearance(tips, cell.pusher, targets, viewpoint).min(axis=1), CLEAR_VIEW)
    clearance[0] += LEAST_GAIN
    for index in np.lexsort((np.linalg.norm(spots - lifted[:2], axis=1), -clearance)):
        if index == 0:
            break
        height, blocking = travel_height(cell, lifted[2], lifted[:2], spots[index], rotation)
        if blocking is None:
            return spots[index], height
    return None, lifted[2]


class Withdrawal:
    """Carries out a `Withdraw` under the arm's own checks. It needs no fresh pose, so it also works after a stop.

    Args:
        server: The arm and the tracker.
        request: Says whether to move aside.
        pipe: The connection to the policy's process.
        signals: A list to which this process's signal handler appends each stop signal that it receives.
    """

    def __init__(self, server: ArmServer, request: Withdraw, pipe: Connection, signals: list[int]) -> None:
        self._server = server
        self._request = request
        self._control = ArmControl(server, signals)
        self._link = PolicyLink[WithdrawalStatus](pipe, server.cell.limits.policy_timeout, server.policy_wait)
        self._scene = SceneMonitor(server.cell)

    def run(self) -> Stop | None:
        """Make the move, and return the `Stop` that cut it short, if any. If the pusher is clear, nothing moves."""
        server = self._server
        if not server.has_checked_arm:
            raise InputError("The arm has not passed its pre-flight checks, so it cannot move.")
        stop = self._control.run(self._move)
        server.is_aside = self._request.aside and stop is None
        return stop

    def _move(self) -> None:
        try:
            if self._plan():
                self._control.take()
                while not all(map(self._follow, self._plan())):
                    self._wait()
        except InputError as error:
            raise Stop("no_route", str(error)) from None

    def _plan(self) -> list[Leg]:
        server = self._server
        self._control.note_planning()
        start = self._control.last_command
        placed = [(server.solid(name), server.corrected(pose)) for name, pose in server.poses.items()]
        cell = among(server.cell, [solid.envelope_at(pose) for solid, pose in placed])
        require_room_for_links([solid.obstacle_at(pose) for solid, pose in placed], cell)
        legs = plan_back_off(server.cell, server.table_plane, placed, *start)
        if legs:
            start = TipCommand(*legs[-1].at(legs[-1].seconds))
        heights = [server.solid(name).height for name in server.monitors]
        targets = self._targets() if self._request.aside else np.empty((0, 3))
        return [*legs, *plan_withdrawal(cell, start, heights, targets, server.viewpoint)]

    def _targets(self) -> Array:
        """The corners (m, 3) of a box around each object. An object that has no pose may lie under the pusher."""
        server = self._server
        outlines = [server.solid(name).obstacle_at(pose).polygon for name, pose in server.poses.items()]
        areas = [shapely.Polygon(corners).oriented_envelope for corners in outlines]
        if len(areas) < len(server.monitors) and not server.is_aside:
            areas.append(shapely.Point(server.state.tip[:2]).buffer(0.1, quad_segs=1))
        points = shapely.get_coordinates([*areas, *shapely.centroid(areas)])
        return np.column_stack([points, np.full(len(points), server.cell.table_height)])

    def _follow(self, leg: Leg) -> bool:
        """Move along one leg. Return False if a change on the table interrupted it."""
        elapsed = 0.0
        while elapsed < leg.seconds:
            elapsed += self._tick(leg.name)
            if self._scene.must_wait:
                return False
            self._control.send(*leg.command_at(elapsed))
        return True

    def _wait(self) -> None:
        here = self._control.last_command
        while self._scene.must_wait:
            self._control.send(*here, velocity=np.zeros(3))
            self._tick("waiting")

    def _tick(self, phase: str) -> float:
        server = self._server
        seconds = self._control.tick()
        server.update_cell()
        self._scene.update(server.cell, server.disturbance, seconds)
        x, y, _ = server.state.tip.tolist()
        self._link.require_sign_of_life(WithdrawalStatus(phase, (x, y), server.tip_height), server.state.time)
        return seconds
