"""Noticing a program that calls `Controller.step` far more often than once a period."""

import math
import time
from collections import deque

from phys2real.geometry.arrays import Point

HASTY_SHARE = 0.3
"""A call is hasty if less than this share of a period has passed, and the rod has made less of its move than this."""
_CALLS = 10
_LEAST_MOVE = 0.005
"""A shorter move than this [m] may be lost in the arm's friction."""


class Pacing:
    """The clock alone cannot tell, since a simulator may run far faster than real time. So the rod must agree."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._last: tuple[float, Point, Point] | None = None
        self._were_hasty: deque[bool] = deque(maxlen=_CALLS)

    def take(self, rod: Point, target: Point) -> None:
        """Take in a call that is made now, with the rod at `rod`, and its answer."""
        now = time.monotonic()
        if self._last is not None:
            then, last_rod, last_target = self._last
            move = math.dist(last_rod, last_target)
            if move > _LEAST_MOVE:
                is_soon = now - then < HASTY_SHARE * self._period
                self._were_hasty.append(is_soon and math.dist(last_rod, rod) < HASTY_SHARE * move)
        self._last = now, rod, target

    @property
    def is_hasty(self) -> bool:
        """Whether all the last calls were."""
        return sum(self._were_hasty) == _CALLS
