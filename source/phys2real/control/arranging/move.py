"""`Move`: one push of one object among several, as a `Sequencer` hands it out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from phys2real.control.arranging.tabletop import Item, Purpose, gap_between
from phys2real.control.controller import Controller
from phys2real.geometry.arrays import Array, Point
from phys2real.geometry.offsets import without_offset
from phys2real.geometry.poses import Pose, Tolerance, length, wrap
from phys2real.task.goals import Goal, is_goal_met

_HEADWAY = 0.01
_COASTING = 0.12
"""An object goes on for about this long, because poses are late and the pusher lags [s]."""


class Berth(NamedTuple):
    """An area that an object must end clear of, and by how much [m]."""

    area: shapely.Geometry
    gap: float


class Finish(NamedTuple):
    """What a move must achieve. The object need not come any nearer to the pose that it is aimed at."""

    item: Item
    goal: Goal | None
    """The user's goal, if the move is to meet it."""
    tolerance: Tolerance
    """How near to that goal the object must come [m, rad]."""
    berths: tuple[Berth, ...]
    """What the object must be clear of, such as the routes of the objects that move next."""


@dataclass(frozen=True)
class Move:
    """One object's push, from the pusher's landing beside it until it is where it should be."""

    name: str
    goal: Pose
    """The pose that the object is pushed towards."""
    purpose: Purpose
    """Whether it goes to its "goal", is to "park" out of another's way, or is to "part" from one that it touches."""
    controller: Controller
    """The object's controller, already reset to `goal`, with the other objects among its obstacles."""
    landing: Point
    """Where the pusher should come down [m]."""
    may_touch: tuple[str, ...]
    """The neighbours that a parting move may nudge."""
    tolerance: Tolerance
    """The move has certainly done its work once the object is this near to `goal` [m, rad]."""
    seconds: float
    """The time after which the move has failed, and should be given up [s]."""
    patience: float
    """It may be given up sooner, once the object has made no headway for this long [s]."""
    finish: Finish

    def is_reached(self, tracked: Sequence[float] | Array, slack: float = 0.0) -> bool:
        """Whether the move has done its work, with the object at this tracked pose. `slack` excuses that much [m]."""
        item, goal, tolerance, berths = self.finish
        pose = without_offset(np.array(tracked, float), item.run.settings.twin.correction)
        if goal is not None and not is_goal_met(item.run.obj, pose, goal, tolerance, item.run.settings.goal_yaw):
            return False
        distance, angle = self.tolerance
        is_near = length(item.centre(pose) - item.centre(self.goal)) <= distance + slack
        if is_near and (item.shape.is_round or abs(wrap(pose[2] - self.goal[2])) <= angle + slack / item.shape.radius):
            return True
        if goal is None and not (berths and item.can_park(pose, slack)):
            return False
        footprint = item.footprint(pose) if goal is not None else item.hull(pose)
        return all(gap_between(footprint, berth.area) >= max(berth.gap - slack, berth.gap / 2) for berth in berths)


class MoveProgress:
    """Watches the pushing phase of one move, to end it once it has done its work or has stalled."""

    def __init__(self, move: Move) -> None:
        self._move = move
        self._last: Array | None = None
        self._least_left = math.inf
        self._seconds = self._since_headway = 0.0

    def is_over(self, tracked: Pose) -> bool:
        """Take in the object's pose at a step, and return whether the pusher should leave it."""
        move, pose = self._move, np.array(tracked)
        change = np.zeros(3) if self._last is None else pose - self._last
        change[2] = wrap(change[2])
        self._last = pose
        at_rest = pose + change * _COASTING / move.controller.period
        if move.is_reached(pose) and (move.purpose != "goal" or move.is_reached(at_rest)):
            return True
        if move.controller.is_probing:
            return False
        self._seconds += move.controller.period
        self._since_headway += move.controller.period
        if (left := self._way_left(pose)) < self._least_left - min(_HEADWAY, left / 4):
            self._least_left, self._since_headway = left, 0.0
        return self._seconds > move.seconds or self._since_headway > move.patience

    def _way_left(self, pose: Array) -> float:
        item, route = self._move.finish.item, self._move.controller.route
        if route is None:
            return float(item.apart(pose, self._move.goal))
        legs = np.append(item.apart(route[1:], route[:-1]), 0.0)
        apart = item.apart(route, pose)
        return float(apart.min() + legs[apart.argmin() :].sum())
