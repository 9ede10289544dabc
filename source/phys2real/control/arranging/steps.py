"""The steps that take one object to its goal while the others stay where they are, and the time that steps take."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce

import numpy as np
import shapely

from phys2real.control.arranging import parting, places
from phys2real.control.arranging.tabletop import Poses, Step, Tabletop
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose
from phys2real.task.goals import Goal, Region

type Plan = list[Step]

MOVE_COST = 0.3
"""Lifting, landing and settling take as long as pushing this far [m]."""
FLIGHT_COST = 0.6
"""The lifted pusher covers a metre in the time that it takes to push this far [m]."""


class StepFinder:
    """Answers questions about one object at a time, for any poses of all the objects.

    Args:
        table: The objects.
        goals: Their goals. An object that has none may end anywhere.
        is_met: Tells whether a named object meets its goal at a pose.
        slack: The goals' tolerance [m].
    """

    def __init__(
        self, table: Tabletop, goals: Mapping[str, Goal], is_met: Callable[[str, Pose], bool], slack: float
    ) -> None:
        self._table = table
        self.goals = goals
        self.areas = places.goal_areas(table.items, goals)
        """The area that each object covers at its goal."""
        self.is_met = cache(is_met)
        self.packing = 0
        """The index in `places.PACKINGS` of the way in which regions are filled."""
        self._slack = slack
        self._partings: dict[tuple[object, ...], Step | None] = {}

    def pending(self, poses: Poses) -> list[str]:
        """The objects that are not at their goals."""
        return [name for name, pose in poses.items() if name in self.goals and not self.is_met(name, pose)]

    def in_order(self, names: Sequence[str], poses: Poses, pusher: Array) -> list[str]:
        """Near objects first, and those that free another's goal; last those that would then lie in another's way.

        Args:
            names: The objects to sort.
            poses: Where all lie.
            pusher: Where the pusher is (2,).
        """
        items = self._table.items
        hulls = {name: items[name].hull(poses[name]) for name in names}
        ends = {
            name: area.centroid if isinstance(self.goals[name], Region) else area for name, area in self.areas.items()
        }
        ways = {name: shapely.GeometryCollection([hulls[name], ends[name]]).convex_hull for name in names}

        def lateness(name: str) -> float:
            others = [other for other in names if self.goals[other] != self.goals[name]]
            frees = any(hulls[name].intersects(self.areas[other]) for other in others)
            hinders = sum(ends[name].intersects(ways[other]) for other in others)
            crossed = sum(ways[name].intersects(hulls[other]) for other in names if other != name)
            touching = len(parting.touched(self._table, name, poses))
            flight = math.dist(items[name].centre(poses[name]), pusher)
            return FLIGHT_COST * flight + 0.2 * (hinders + crossed - frees) + 0.1 * touching

        return sorted(names, key=lateness)

    def to_goal(self, name: str, poses: Poses) -> Plan | None:
        """The steps that take one object to its goal and move no other, or None."""
        goal, table = self.goals[name], self._table
        shunned = self.goals_of_others(name, poses, with_regions=False)
        if not isinstance(goal, Region) and not (aims := places.aims(table, name, poses, goal, shunned, self._slack)):
            return None
        if (steps := self.parted(name, poses)) is None:
            return None
        poses = poses_after(steps, poses)
        if isinstance(goal, Region):
            followers = [other for other in self.pending(poses) if other != name and self.goals[other] == goal]
            step = places.step_into_region(table, name, poses, goal, followers, shunned, self.packing)
        else:
            step = places.step_to_aim(table.reach(name, poses), name, aims)
        return None if step is None else [*steps, step]

    def parted(self, name: str, poses: Poses) -> Plan | None:
        """The step that frees an object from those that it touches. It is none if it touches none."""
        if not parting.touched(self._table, name, poses):
            return []
        step = self.parting(name, poses, may_carry=False)
        return None if step is None else [step]

    def parting(self, name: str, poses: Poses, may_carry: bool) -> Step | None:
        """The straight push that takes an object clear of its neighbours, towards its goal; or None.

        Args:
            name: The object.
            poses: Where all lie.
            may_carry: Whether it may push neighbours along.
        """
        key = (name, may_carry, *poses.items())
        if key not in self._partings:
            area = self.areas.get(name, shapely.Polygon())
            towards = (
                self._table.items[name].centre(poses[name]) if area.is_empty else np.array(area.centroid.coords[0])
            )
            self._partings[key] = parting.parting_step(self._table, name, poses, towards, may_carry)
        return self._partings[key]

    def goals_of_others(self, name: str, poses: Poses, with_regions: bool) -> shapely.Geometry:
        """The area that the other pending objects will cover at their goals.

        Args:
            name: The object whose own goal is left out.
            poses: Where all lie.
            with_regions: Whether a goal that is a region counts, with all of its area.
        """
        others = [other for other in self.pending(poses) if self.goals[other] != self.goals.get(name)]
        return shapely.union_all(
            [self.areas[other] for other in others if with_regions or not isinstance(self.goals[other], Region)]
        )

    def pushing_cost(self, steps: Plan) -> float:
        """The time that the steps take apart from the flights, in metres of pushing in the open."""
        items = [self._table.items[step.name] for step in steps]
        return sum(
            MOVE_COST + item.route_length(step.route) + item.delay(step)
            for item, step in zip(items, steps, strict=True)
        )

    def pusher_after(self, steps: Plan) -> Array:
        """About where the pusher (2,) is after these steps."""
        return self._table.items[steps[-1].name].centre(steps[-1].end)


def poses_after(steps: Sequence[Step], poses: Poses) -> Poses:
    """Where all the objects lie after these steps."""
    return reduce(lambda before, step: step.applied_to(before), steps, poses)
