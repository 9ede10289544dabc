"""Leading a policy along a route, by handing it a goal that it can reach on a straight way."""

import numpy as np

from phys2real.control.routing.search import ROUTE_GAP, RouteMap, separation, straight_way
from phys2real.geometry.arrays import Array
from phys2real.objects.outline import narrowest

LOOKAHEAD = 0.3
"""The goal is at most this far along the route [m]."""
STRAYING = 0.05
"""An object that is this far from its route gets a new one [m]."""
_LEAST_LEAD = 0.04
"""The goal is at least this far along the route, even where the straight way there is tighter than the route [m]."""
_LEAST_ADVANCE = 0.05
"""A goal that is still ahead is kept until one this much farther is in sight, since a change may cost a detour [m]."""
_AMPLE_GAP = 0.04
_GAP_SHARE = 0.8
"""The straight way keeps an ample gap [m], or else this share of the route's own."""
_LONGEST_TURN = 2.5


class Guide:
    """One table's route. Poses are those of the object's centroid."""

    _goal: int
    """The index on the route of the goal that the policy has."""

    def __init__(self, routes: RouteMap, route: Array) -> None:
        """`route` (k, 3) is one that `routes` has traced."""
        self.routes = routes
        self._chart = routes.chart
        self._lever = 0.0 if self._chart.is_round else self._chart.lever
        # A narrow object may be on the other side of a thin wall before it has strayed as far as others may.
        self._straying = min(STRAYING, narrowest(self._chart.footprint).metres + ROUTE_GAP)
        self._take(route)

    def goal_ahead(self, pose: Array, may_be_lost: bool = True) -> Array | None:
        """The goal (3,) for an object that is now at `pose` (3,). None if it has strayed and needs a new route."""
        apart = self._apart = separation(self.route, pose, self._lever)
        if self._goal == len(self.route) - 1 and apart[-1] < min(_LEAST_LEAD, self._straying):
            return self.route[-1]
        if may_be_lost and apart.min() > self._straying and not self._can_reach_goal(pose):
            return None
        if not self._chart.obstacles and self._chart.gap(straight_way(pose, self.route[-1], 24)).min() >= _AMPLE_GAP:
            self._goal = self._chosen_at = len(self.route) - 1
            return self.route[-1]
        here = int(apart.argmin())
        last = len(self.route) - 1

        ahead = self._along[here:] - self._along[here]
        turned = np.maximum.accumulate(np.abs(self.route[here:, 2] - self.route[here, 2]))
        farthest = here + np.count_nonzero((ahead <= LOOKAHEAD) & (turned <= _LONGEST_TURN)) - 1
        nearest = min(here + int(np.searchsorted(ahead, _LEAST_LEAD)), last)
        choices = np.arange(farthest, nearest, -2)
        best = int(choices[self._is_in_sight(pose, here, choices, 1.0)].max(initial=nearest))

        is_kept = self._goal >= nearest and self._can_reach_goal(pose)
        is_worth_it = best == last or self._along[best] - self._along[self._goal] >= _LEAST_ADVANCE
        if is_worth_it or not is_kept:
            self._goal = best
            self._chosen_at = here
        return self.route[self._goal]

    @property
    def way_left(self) -> float:
        """How far the object was from the route's end at the last `goal_ahead`, by way of its nearest pose [m]."""
        here = self._apart.argmin()
        return float(self._apart[here] + self._along[-1] - self._along[here])

    def pose_ahead(self, metres: float) -> Array:
        """The route's pose (3,) that lies so far beyond that nearest one, or its end."""
        index = np.searchsorted(self._along, self._along[self._apart.argmin()] + metres)
        return self.route[min(index, len(self.route) - 1)]

    def _take(self, route: Array) -> None:
        self.route = route
        self._gaps = self._chart.gap(route)
        self._along = np.concatenate([[0.0], separation(route[1:], route[:-1], self._lever).cumsum()])
        self._goal = self._chosen_at = 0

    def _can_reach_goal(self, pose: Array) -> bool:
        """A goal is kept on looser terms than it was chosen on."""
        return bool(self._is_in_sight(pose, self._chosen_at, np.array([self._goal]), 0.6)[0])

    def _is_in_sight(self, pose: Array, here: int, ends: np.ndarray, strictness: float) -> np.ndarray:
        """Whether the straight way to each of the route's poses `ends` is about as free as the route from `here`."""
        gaps = self._chart.gap(straight_way(pose, self.route[ends]))
        on_route = np.minimum.accumulate(self._gaps[here:])[ends - here]
        needed = np.minimum(np.minimum(_GAP_SHARE * on_route, _AMPLE_GAP), gaps[:, 0] - self._chart.pixel)
        return gaps.min(axis=1) >= strictness * needed.clip(min=0.001)
