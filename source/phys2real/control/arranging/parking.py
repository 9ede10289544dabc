"""Where to park the objects that block another's way to its goal, and how to get them there."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from shapely import affinity

from phys2real.control.arranging import parting, places
from phys2real.control.arranging.steps import MOVE_COST, Plan, StepFinder, poses_after
from phys2real.control.arranging.tabletop import Poses, Tabletop, delay_of, without
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, length

ROUTE_GAPS = (0.07, 0.035, 0.0, -0.03, -0.06, -0.09)
"""How far a parked object is tried from the ways that others would take without it [m]. Below zero, they swerve."""
_INTRUSION_COST = 100.0
"""If an object fits nowhere else, it is parked as far out of those ways as it can be, at this cost for a metre."""
_NO_WAY_ON = 60.0
"""The cost of a parking place from which no route leads to the object's goal unless another object moves [m]."""
_SIDE_SHIFTS = (0.06, 0.12, 0.2, 0.3)
"""A route's area is repeated this far to one side, to keep parked objects off that side [m]."""
_LEAST_RELOCATION = 0.08
_LEAST_PARKING = 0.025
"""An object that is this near to its best parking place is out of the way already [m]."""


class Unblocking(NamedTuple):
    """Steps that park some objects, and then take the named one to its goal."""

    cost: float
    """An estimate of what the parking adds to the plan [m]."""
    name: str
    steps: Plan


class ParkingSearch:
    """Finds parking places that leave room for the moves that follow.

    Args:
        table: The objects.
        finder: Gives those moves.
        most_graphs: It gives up once `table` has built this many route graphs.
    """

    def __init__(self, table: Tabletop, finder: StepFinder, most_graphs: int) -> None:
        self._table = table
        self._finder = finder
        self._most_graphs = most_graphs
        self._parking_maps: dict[tuple[object, ...], tuple[Array, Array, Array]] = {}

    def parkings(
        self, name: str, blockers: Sequence[str], poses: Poses, route_gaps: Sequence[float] = ROUTE_GAPS
    ) -> list[Unblocking]:
        """Ways to park the objects that block the named one and then to take it to its goal, the cheapest first.

        The blockers all go to one side of its route, which leaves it a lane. On each side they are tried nearer and
        nearer to the route, until its swerving costs more than that saves.

        Args:
            name: The blocked object.
            blockers: The objects to park.
            poses: Where all lie.
            route_gaps: The distances from the route that are tried [m].
        """
        later = self._moves_without(name, blockers, poses)
        if not later:
            return []
        found = self._parkings_before(later, name, blockers, poses, route_gaps)
        own = list(itertools.takewhile(lambda step: step.name == name, later))
        return (
            found if found or len(own) == len(later) else self._parkings_before(own, name, blockers, poses, route_gaps)
        )

    def _parkings_before(
        self, later: Plan, name: str, blockers: Sequence[str], poses: Poses, route_gaps: Sequence[float]
    ) -> list[Unblocking]:
        """The `parkings` that leave room for the `later` steps, which begin with the named object's."""
        items = self._table.items
        ways = shapely.union_all([items[step.name].sweep(step.route) for step in later])
        ends = shapely.union_all([items[step.name].hull(step.end) for step in later])
        route = next(step.route for step in later if step.purpose == "goal")
        along = np.subtract(*items[name].centre(route[[-1, 0]]))
        across = np.array([-along[1], along[0]]) / length(along)
        lane = items[name].sweep(route).simplify(0.005)
        closed = [
            shapely.union_all([ways, *(affinity.translate(lane, *(side * shift * across)) for shift in _SIDE_SHIFTS)])
            for side in (1, -1)
        ]
        found: dict[tuple[Pose, ...], Unblocking] = {}
        for spares_all_goals, area in itertools.product((True, False), closed):
            if found and not spares_all_goals:
                break
            least = math.inf
            for route_gap in (*route_gaps, -math.inf):
                if self._table.graphs_built > self._most_graphs or (route_gap == -math.inf and least < math.inf):
                    break
                parked = self._park_all(blockers, poses, later, area, route_gap, ends, spares_all_goals)
                if parked is None or not parked[0]:
                    continue
                steps, cost = parked
                if (onwards := self._finder.to_goal(name, poses_after(steps, poses))) is None:
                    if least < math.inf:
                        break
                    continue
                cost += self._finder.pushing_cost(steps) + self._table.items[name].delay(onwards[-1])
                found.setdefault(tuple(step.end for step in steps), Unblocking(cost, name, steps + onwards))
                if cost > least + MOVE_COST:
                    break
                least = min(least, cost)
        return sorted(found.values(), key=lambda each: each.cost)

    def _park_all(
        self,
        names: Sequence[str],
        poses: Poses,
        later: Plan,
        ways: shapely.Geometry,
        route_gap: float,
        ends: shapely.Geometry,
        spares_all_goals: bool,
    ) -> tuple[Plan, float] | None:
        """`_park` several objects before the `later` steps, in any order that works. One that is clear stays."""
        steps: Plan = []
        cost = 0.0
        waiting = list(names)
        while waiting:
            now = poses_after(steps, poses)
            afterwards = without(poses_after(later, now), waiting)
            tries = (self._park(each, now, afterwards, ways, route_gap, ends, spares_all_goals) for each in waiting)
            if (parked := next(filter(None, tries), None)) is None:
                return None
            last = parked[0][-1]
            waiting.remove(last.name)
            if len(parked[0]) > 1 or self._table.items[last.name].apart(now[last.name], last.end) > _LEAST_PARKING:
                steps += parked[0]
                cost += parked[1]
        return steps, cost

    def _moves_without(self, name: str, blockers: Sequence[str], poses: Poses) -> Plan | None:
        """The moves that others would make, beginning with the named one, until the blockers' own goals are free."""
        poses = without(poses, blockers)
        steps = self._finder.to_goal(name, poses)
        wanted = shapely.union_all([self._finder.areas[each] for each in blockers if each in self._finder.areas])
        while steps and not wanted.is_empty:
            now = poses_after(steps, poses)
            pending = self._finder.pending(now)
            if not self._table.near(wanted, {other: now[other] for other in pending}, parting.TOUCHING):
                break
            order = self._finder.in_order(pending, now, self._finder.pusher_after(steps))
            if (more := next(filter(None, (self._finder.to_goal(other, now) for other in order)), None)) is None:
                break
            steps += more
        return steps

    def _park(
        self,
        name: str,
        poses: Poses,
        afterwards: Poses,
        ways: shapely.Geometry,
        route_gap: float,
        ends: shapely.Geometry,
        spares_all_goals: bool,
    ) -> tuple[Plan, float] | None:
        """The steps that park one object, and what they add to the cost of its way to its goal; or None.

        Args:
            name: The object.
            poses: Where all lie now.
            afterwards: Where the others will lie when it leaves the parking place.
            ways: The area that they will pass over until then.
            route_gap: How far it must be from that [m]. With minus infinity, it gets as far away as it can.
            ends: Where those moves end.
            spares_all_goals: Whether it also stays off the goals of those that move later.
        """
        if (steps := self._finder.parted(name, poses)) is None:
            return None
        poses = poses_after(steps, poses)
        item, reach = self._table.items[name], self._table.reach(name, poses)
        spared = ends.union(self._finder.goals_of_others(name, poses, with_regions=True)) if spares_all_goals else ends
        key = (name, spared, ways, *poses.items(), *afterwards.items())
        if key not in self._parking_maps:
            self._parking_maps[key] = (
                np.minimum(reach.graph.obstacle_gaps, places.gaps_to(reach.grid, spared)),
                places.gaps_to(reach.grid, ways),
                places.cost_onwards(self._table, name, {**afterwards, name: poses[name]}, self._finder.goals.get(name)),
            )
        room, from_ways, onwards = self._parking_maps[key]
        least_room = places.PARKING_GAP if spares_all_goals else parting.PARTED
        score = np.where((room >= least_room) & (from_ways >= route_gap), np.minimum(onwards, _NO_WAY_ON), np.inf)
        intrusion = _INTRUSION_COST * (route_gap == -math.inf) * (-from_ways).clip(min=0.0)
        if (found := places.parking_step(item, name, reach, score + intrusion)) is None:
            return None
        step, cost = found
        cost -= intrusion[reach.grid.node(item.shape.of_centroid(step.route[-1]))]
        area = self._finder.areas.get(name, shapely.Polygon())
        before, after = (
            0.0 if area.is_empty else math.dist(item.centre(pose), area.centroid.coords[0])
            for pose in (poses[name], step.end)
        )
        return [*steps, step], after - before + delay_of(cost - step.cost - after)

    def relocation(self, name: str, poses: Poses) -> Plan | None:
        """The steps that take an object to the nearest open place that is not where it lies."""
        if (steps := self._finder.parted(name, poses)) is None:
            return None
        item, reach = self._table.items[name], self._table.reach(name, poses_after(steps, poses))
        shift = np.linalg.norm(reach.grid.centres - item.centre(poses[name]), axis=-1)[..., None]
        found = places.parking_step(
            item, name, reach, np.where(shift >= _LEAST_RELOCATION, 0.2 * reach.graph.price, np.inf)
        )
        return None if found is None else [*steps, found[0]]
