"""The order in which objects are moved, and which are parked on the way.

It is a depth-first search over the objects' poses. An object that has a route to its goal goes there. If none has, the
fewest objects that block one are parked, out of the way of the moves that this makes possible. Several choices of the
object and of its parking place are played out to the end, and the cheapest plan wins. Every step has a route on the
planner's grid, so a plan is known to exist before anything moves.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import shapely
from shapely import affinity

from phys2real.control.arranging import parting, places
from phys2real.control.arranging.tabletop import Poses, Step, StuckError, Tabletop, delay_of, without
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, length
from phys2real.task.goals import Goal, Region

type Plan = list[Step]

_MOVE_COST = 0.3
"""Lifting, landing and settling take as long as pushing this far [m]."""
_FLIGHT_COST = 0.6
"""The lifted pusher covers a metre in the time that it takes to push this far [m]."""
_ROUTE_GAPS = (0.07, 0.035, 0.0, -0.03, -0.06, -0.09)
"""How far a parked object is tried from the ways that others would take without it [m]. Below zero, they swerve."""
_INTRUSION_COST = 100.0
"""If an object fits nowhere else, it is parked as far out of those ways as it can be, at this cost for a metre."""
_NO_WAY_ON = 60.0
"""The cost of a parking place from which no route leads to the object's goal unless another object moves [m]."""
_SIDE_SHIFTS = (0.06, 0.12, 0.2, 0.3)
"""A route's area is repeated this far to one side, to keep parked objects off that side [m]."""
_WORTH_A_MOVE = 0.7
"""A delay of more than this is worth avoiding by parking another object [m]."""
_FEW_PARKINGS = 2
_PARKINGS_COMPARED = 3
_ORDERS_COMPARED = 3
_PUSHER_ROOM = 0.04
"""An object that lies this near to another's route may keep the pusher from following it [m]."""
_LEAST_RELOCATION = 0.08
_LEAST_PARKING = 0.025
"""An object that is this near to its best parking place is out of the way already [m]."""


class Effort(NamedTuple):
    """Limits on a search, as numbers of route graphs, so that its result does not depend on the computer's speed."""

    improving: int
    """After this many, the first plan that is found will do."""
    rescuing: int
    """Up to this many, other first steps are still tried if every plan so far has many parkings."""
    most: int
    """After this many, the search gives up."""


class _Unblocking(NamedTuple):
    """Steps that park some objects, and then take the named one to its goal."""

    cost: float
    """An estimate of what the parking adds to the plan [m]."""
    name: str
    steps: Plan


class PlanSearch:
    """Finds the steps that take every object to its goal.

    Args:
        table: The objects.
        goals: Their goals. An object that has none may end anywhere.
        is_met: Tells whether a named object meets its goal at a pose.
        slack: The goals' tolerance [m].
        effort: The limits of the search.
    """

    def __init__(
        self,
        table: Tabletop,
        goals: Mapping[str, Goal],
        is_met: Callable[[str, Pose], bool],
        slack: float,
        effort: Effort,
    ) -> None:
        self._table = table
        self._goals = goals
        self._areas = places.goal_areas(table.items, goals)
        self._is_met = cache(is_met)
        self._slack = slack
        self._effort = effort
        self._packing = 0
        self._partings: dict[tuple[object, ...], Step | None] = {}
        self._parking_maps: dict[tuple[object, ...], tuple[Array, Array, Array]] = {}
        self._dead_end: list[str] = []
        """The objects that were left where the search came nearest to a plan."""

    def plan(self, poses: Poses, pusher: Array) -> Plan:
        """Return the steps from these poses, with the pusher at (2,), or raise `StuckError`."""
        has_regions = any(isinstance(goal, Region) for goal in self._goals.values())
        for self._packing in range(len(places.PACKINGS) if has_regions else 1):
            if (found := self._complete(poses, pusher, (), is_root=True)) is not None:
                return found
        name = self._dead_end[0]
        raise StuckError(f"{name} is stuck: {self._explain(name, poses)}", name)

    def plan_after_stall(self, poses: Poses, pusher: Array, name: str, makes_room: bool) -> Plan | None:
        """Return a plan that does not begin by pushing a stalled object the same way again, or None.

        Args:
            poses: Where the objects lie.
            pusher: Where the pusher is (2,).
            name: The stalled object.
            makes_room: Whether to park its nearest neighbour. Otherwise it is first taken into the open itself.
        """
        item = self._table.items[name]
        if makes_room:
            nearest = self._table.near(item.hull(poses[name]), without(poses, [name]), 2 * _PUSHER_ROOM)[:1]
            starts = [each.steps for each in self._parkings(name, nearest, poses, _ROUTE_GAPS[:2])] if nearest else []
        else:
            starts = [steps for steps in [self._relocation(name, poses)] if steps]
        for steps in starts:
            if (rest := self._complete(_after(steps, poses), self._pusher_after(steps), (name,))) is not None:
                return steps + rest
        return None

    def _complete(self, poses: Poses, pusher: Array, served: tuple[str, ...], is_root: bool = False) -> Plan | None:
        """The rest of a plan. `served` lists the objects for which others were parked, so that the search ends."""
        pending = self._pending(poses)
        if not pending:
            return []
        if not self._dead_end or len(pending) < len(self._dead_end):
            self._dead_end = pending
        if self._table.graphs_built > self._effort.most:
            return None

        plans: list[Plan] = []

        def play_out(steps: Plan, served: tuple[str, ...]) -> None:
            if (rest := self._complete(_after(steps, poses), self._pusher_after(steps), served)) is not None:
                plans.append(self._merged(steps + rest, poses))

        def wants_rescue() -> bool:
            """Most waste comes from a poor first step, such as a parking on the wrong side of another's goal."""
            fewest = min(sum(step.purpose == "park" for step in plan) for plan in plans)
            return is_root and fewest > _FEW_PARKINGS and self._table.graphs_built <= self._effort.rescuing

        has_direct = False
        for steps in self._direct_moves(pending, poses, pusher):
            has_direct = True
            name, known = steps[-1].name, len(plans)
            if self._is_tight(steps) and served.count(name) < 2 and (clearing := self._clearing(name, steps, poses)):
                play_out(clearing, (*served, name))
            if len(plans) == known:
                play_out(steps, served)
            if plans and (self._is_tired or not _moves_a_placed_object(plans[-1])) and not wants_rescue():
                break
        if has_direct:
            return self._cheapest(plans, pusher)

        for name, steps in self._unblockings([name for name in pending if served.count(name) < 2], poses):
            play_out(steps, (*served, name))
            enough = 1 if self._is_tired else _PARKINGS_COMPARED
            if (len(plans) >= enough and not wants_rescue()) or self._table.graphs_built > self._effort.most:
                break
        return self._cheapest(plans, pusher)

    def _direct_moves(self, names: Sequence[str], poses: Poses, pusher: Array) -> Iterator[Plan]:
        """Yield a few ways to take one of the objects straight to its goal. Those by a tight route come last."""
        found = filter(None, (self._to_goal(name, poses) for name in self._in_order(names, poses, pusher)))
        tight = []
        for steps in itertools.islice(found, _ORDERS_COMPARED):
            if self._is_tight(steps):
                tight.append(steps)
            else:
                yield steps
        yield from sorted(tight, key=self._pushing_cost)

    def _clearing(self, name: str, direct: Plan, poses: Poses) -> Plan | None:
        """Steps that park a neighbour before an object goes to its goal, if that beats the `direct` ones; or None."""
        crossed = self._crossed(name, poses)
        costs = {other: self._pushing_cost(self._to_goal(name, without(poses, [other])) or direct) for other in crossed}
        blocker = min(costs, key=costs.__getitem__, default=None)
        if blocker is None or costs[blocker] > self._pushing_cost(direct) - _WORTH_A_MOVE:
            return None
        for _, _, steps in self._parkings(name, [blocker], poses)[:1]:
            # A neighbour that has yet to move has a way to go in any case, but one that was placed must go back too.
            parkings = 1 if blocker in self._pending(poses) else 2
            if parkings * self._pushing_cost(steps[:-1]) + self._pushing_cost(steps[-1:]) < self._pushing_cost(direct):
                return steps
        return None

    def _crossed(self, name: str, poses: Poses) -> list[str]:
        """The movable objects that lie on the route which this one would take to its goal if it were alone."""
        if (alone := self._to_goal(name, {name: poses[name]})) is None:
            return []
        movable = {other: pose for other, pose in without(poses, [name]).items() if self._can_be_moved(other, pose)}
        return self._table.near(self._table.items[name].sweep(alone[-1].route), movable, parting.PARTED)

    def _merged(self, plan: Plan, poses: Poses) -> Plan:
        """The plan from these poses, with one step wherever an object would be put down only to be parked at once."""
        for index, (first, second) in enumerate(itertools.pairwise(plan)):
            if first.name == second.name and first.purpose != "part" and second.purpose == "park":
                reach = self._table.reach(first.name, _after(plan[:index], poses))
                if (step := places.step_to_aim(reach, first.name, [second.end])) is not None:
                    return self._merged([*plan[:index], step._replace(purpose="park"), *plan[index + 2 :]], poses)
        return plan

    def _is_tight(self, steps: Plan) -> bool:
        return any(self._table.items[step.name].delay(step) > _WORTH_A_MOVE for step in steps)

    def _pushing_cost(self, steps: Plan) -> float:
        """The time that the steps take apart from the flights, in metres of pushing in the open."""
        items = [self._table.items[step.name] for step in steps]
        return sum(
            _MOVE_COST + item.route_length(step.route) + item.delay(step)
            for item, step in zip(items, steps, strict=True)
        )

    @property
    def _is_tired(self) -> bool:
        return self._table.graphs_built > self._effort.improving

    def _pending(self, poses: Poses) -> list[str]:
        return [name for name, pose in poses.items() if name in self._goals and not self._is_met(name, pose)]

    def _in_order(self, names: Sequence[str], poses: Poses, pusher: Array) -> list[str]:
        """Near objects first, and those that free another's goal; last those that would then lie in another's way."""
        items = self._table.items
        hulls = {name: items[name].hull(poses[name]) for name in names}
        ends = {
            name: area.centroid if isinstance(self._goals[name], Region) else area for name, area in self._areas.items()
        }
        ways = {name: shapely.GeometryCollection([hulls[name], ends[name]]).convex_hull for name in names}

        def lateness(name: str) -> float:
            others = [other for other in names if self._goals[other] != self._goals[name]]
            frees = any(hulls[name].intersects(self._areas[other]) for other in others)
            hinders = sum(ends[name].intersects(ways[other]) for other in others)
            crossed = sum(ways[name].intersects(hulls[other]) for other in names if other != name)
            touching = len(parting.touched(self._table, name, poses))
            flight = math.dist(items[name].centre(poses[name]), pusher)
            return _FLIGHT_COST * flight + 0.2 * (hinders + crossed - frees) + 0.1 * touching

        return sorted(names, key=lateness)

    def _to_goal(self, name: str, poses: Poses) -> Plan | None:
        """The steps that take one object to its goal and move no other, or None."""
        goal, table = self._goals[name], self._table
        shunned = self._goals_of_others(name, poses, with_regions=False)
        if not isinstance(goal, Region) and not (aims := places.aims(table, name, poses, goal, shunned, self._slack)):
            return None
        if (steps := self._parted(name, poses)) is None:
            return None
        poses = _after(steps, poses)
        if isinstance(goal, Region):
            followers = [other for other in self._pending(poses) if other != name and self._goals[other] == goal]
            step = places.step_into_region(table, name, poses, goal, followers, shunned, self._packing)
        else:
            step = places.step_to_aim(table.reach(name, poses), name, aims)
        return None if step is None else [*steps, step]

    def _parted(self, name: str, poses: Poses) -> Plan | None:
        """The step that frees an object from those that it touches. It is none if it touches none."""
        if not parting.touched(self._table, name, poses):
            return []
        step = self._parting(name, poses, may_carry=False)
        return None if step is None else [step]

    def _parting(self, name: str, poses: Poses, may_carry: bool) -> Step | None:
        key = (name, may_carry, *poses.items())
        if key not in self._partings:
            area = self._areas.get(name, shapely.Polygon())
            towards = (
                self._table.items[name].centre(poses[name]) if area.is_empty else np.array(area.centroid.coords[0])
            )
            self._partings[key] = parting.parting_step(self._table, name, poses, towards, may_carry)
        return self._partings[key]

    def _goals_of_others(self, name: str, poses: Poses, with_regions: bool) -> shapely.Geometry:
        others = [other for other in self._pending(poses) if self._goals[other] != self._goals.get(name)]
        return shapely.union_all(
            [self._areas[other] for other in others if with_regions or not isinstance(self._goals[other], Region)]
        )

    def _unblockings(self, names: Sequence[str], poses: Poses) -> Iterator[tuple[str, Plan]]:
        """Yield ways to go on when no object can reach its goal, the best first, each with the object that gains."""
        blockers = {name: found for name in names if (found := self._blockers(name, poses))}
        runners_up: list[_Unblocking] = []

        def best_of(options: list[_Unblocking]) -> list[tuple[str, Plan]]:
            options.sort(key=lambda each: each.cost)
            runners_up.extend(options[2:])
            return [(each.name, each.steps) for each in options[:2]]

        for count in sorted(set(map(len, blockers.values()))):
            options = []
            waiting = [name for name in blockers if len(blockers[name]) == count]
            while waiting:
                name = waiting.pop(0)
                options += self._parkings(name, blockers[name], poses)
                if self._is_tired or not waiting:
                    yield from best_of(options)
                    options = []
        for name in blockers:  # it may be easier to clear the whole way than to squeeze past
            if len(crossed := list(dict.fromkeys(blockers[name] + self._crossed(name, poses)))) > len(blockers[name]):
                yield from best_of(self._parkings(name, crossed, poses))
        yield from ((each.name, each.steps) for each in sorted(runners_up, key=lambda each: each.cost))
        for name in names:
            if parting.touched(self._table, name, poses) and (step := self._parting(name, poses, may_carry=True)):
                yield name, [step]

    def _blockers(self, name: str, poses: Poses) -> list[str]:
        """A few objects without which this one could reach its goal. It raises `StuckError` if none would do."""
        table = self._table
        others = without(poses, [name])
        movable = [other for other, pose in others.items() if self._can_be_moved(other, pose)]
        covering = (
            [] if isinstance(self._goals[name], Region) else table.near(self._areas[name], others, parting.TOUCHING)
        )
        covering = [other for other in covering if other in movable]
        unplaced = [
            other
            for other in movable
            if other in covering or other not in self._goals or not self._is_met(other, poses[other])
        ]
        for gone in dict.fromkeys(map(tuple, filter(None, (covering, unplaced, movable)))):
            if (steps := self._to_goal(name, without(poses, gone))) is None:
                continue
            if list(gone) == covering:
                return covering
            way = shapely.union_all([table.items[name].sweep(step.route) for step in steps])
            nearest = table.near(way, {other: poses[other] for other in gone}, math.inf)
            counts = (
                len(table.near(way, {other: poses[other] for other in gone}, gap))
                for gap in (parting.TOUCHING, _PUSHER_ROOM)
            )
            for count in sorted({max(len(covering), 1), *counts} - {0}):
                fewer = list(dict.fromkeys([*covering, *nearest]))[:count]
                if self._to_goal(name, without(poses, fewer)) is not None:
                    return fewer
            return list(gone)
        if self._to_goal(name, without(poses, movable)) is None and len(self._dead_end) == len(self._pending(poses)):
            self._dead_end = [name, *(other for other in self._dead_end if other != name)]
        return []

    def _can_be_moved(self, name: str, pose: Pose) -> bool:
        """An object that lies at its goal is not moved if it could not be put back."""
        return name not in self._goals or not self._is_met(name, pose) or self._table.items[name].accepts(pose)

    def _parkings(
        self, name: str, blockers: Sequence[str], poses: Poses, route_gaps: Sequence[float] = _ROUTE_GAPS
    ) -> list[_Unblocking]:
        """Ways to park the objects that block the named one and then to take it to its goal, the cheapest first.

        The blockers all go to one side of its route, which leaves it a lane. On each side they are tried nearer and
        nearer to the route, until its swerving costs more than that saves.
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
    ) -> list[_Unblocking]:
        """The `_parkings` that leave room for the `later` steps, which begin with the named object's."""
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
        found: dict[tuple[Pose, ...], _Unblocking] = {}
        for spares_all_goals, area in itertools.product((True, False), closed):
            if found and not spares_all_goals:
                break
            least = math.inf
            for route_gap in (*route_gaps, -math.inf):
                if self._table.graphs_built > self._effort.most or (route_gap == -math.inf and least < math.inf):
                    break
                parked = self._park_all(blockers, poses, later, area, route_gap, ends, spares_all_goals)
                if parked is None or not parked[0]:
                    continue
                steps, cost = parked
                if (onwards := self._to_goal(name, _after(steps, poses))) is None:
                    if least < math.inf:
                        break
                    continue
                cost += self._pushing_cost(steps) + self._table.items[name].delay(onwards[-1])
                found.setdefault(tuple(step.end for step in steps), _Unblocking(cost, name, steps + onwards))
                if cost > least + _MOVE_COST:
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
            now = _after(steps, poses)
            afterwards = without(_after(later, now), waiting)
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
        steps = self._to_goal(name, poses)
        wanted = shapely.union_all([self._areas[each] for each in blockers if each in self._areas])
        while steps and not wanted.is_empty:
            now = _after(steps, poses)
            pending = self._pending(now)
            if not self._table.near(wanted, {other: now[other] for other in pending}, parting.TOUCHING):
                break
            order = self._in_order(pending, now, self._pusher_after(steps))
            if (more := next(filter(None, (self._to_goal(other, now) for other in order)), None)) is None:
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
        if (steps := self._parted(name, poses)) is None:
            return None
        poses = _after(steps, poses)
        item, reach = self._table.items[name], self._table.reach(name, poses)
        spared = ends.union(self._goals_of_others(name, poses, with_regions=True)) if spares_all_goals else ends
        key = (name, spared, ways, *poses.items(), *afterwards.items())
        if key not in self._parking_maps:
            self._parking_maps[key] = (
                np.minimum(reach.graph.obstacle_gaps, places.gaps_to(reach.grid, spared)),
                places.gaps_to(reach.grid, ways),
                places.cost_onwards(self._table, name, {**afterwards, name: poses[name]}, self._goals.get(name)),
            )
        room, from_ways, onwards = self._parking_maps[key]
        least_room = places.PARKING_GAP if spares_all_goals else parting.PARTED
        score = np.where((room >= least_room) & (from_ways >= route_gap), np.minimum(onwards, _NO_WAY_ON), np.inf)
        intrusion = _INTRUSION_COST * (route_gap == -math.inf) * (-from_ways).clip(min=0.0)
        if (found := places.parking_step(item, name, reach, score + intrusion)) is None:
            return None
        step, cost = found
        cost -= intrusion[reach.grid.node(item.shape.of_centroid(step.route[-1]))]
        area = self._areas.get(name, shapely.Polygon())
        before, after = (
            0.0 if area.is_empty else math.dist(item.centre(pose), area.centroid.coords[0])
            for pose in (poses[name], step.end)
        )
        return [*steps, step], after - before + delay_of(cost - step.cost - after)

    def _relocation(self, name: str, poses: Poses) -> Plan | None:
        """The steps that take an object to the nearest open place that is not where it lies."""
        if (steps := self._parted(name, poses)) is None:
            return None
        item, reach = self._table.items[name], self._table.reach(name, _after(steps, poses))
        shift = np.linalg.norm(reach.grid.centres - item.centre(poses[name]), axis=-1)[..., None]
        found = places.parking_step(
            item, name, reach, np.where(shift >= _LEAST_RELOCATION, 0.2 * reach.graph.price, np.inf)
        )
        return None if found is None else [*steps, found[0]]

    def _pusher_after(self, steps: Plan) -> Array:
        return self._table.items[steps[-1].name].centre(steps[-1].end)

    def _cheapest(self, plans: Sequence[Plan], pusher: Array) -> Plan | None:
        def cost(plan: Plan) -> float:
            starts = [self._table.items[step.name].centre(step.route[0]) for step in plan]
            ends = [pusher, *(self._pusher_after([step]) for step in plan[:-1])]
            return self._pushing_cost(plan) + _FLIGHT_COST * sum(map(math.dist, ends, starts))

        return min(plans, key=cost, default=None)

    def _explain(self, name: str, poses: Poses) -> str:
        """Why an object cannot reach its goal, and the remedy."""
        if self._to_goal(name, {name: poses[name]}) is None:
            if isinstance(self._goals[name], Region):
                return (
                    "it fits nowhere in its region that it can be pushed to. Enlarge the region, or move the region, "
                    "the object or an obstacle."
                )
            return "no route to its goal leaves the pusher room. Move the object, its goal or an obstacle."
        others = without(poses, [name])
        near = self._table.near(
            self._areas[name].union(self._table.items[name].hull(poses[name])), others, _PUSHER_ROOM
        )
        in_way = f"{', '.join(near)} {'is' if len(near) == 1 else 'are'}" if near else "other objects are"
        return (
            f"{in_way} in its way, and no order of moves makes room for it. Leave more room between the goals, or take "
            "an object away."
        )


def _moves_a_placed_object(plan: Plan) -> bool:
    placed = [step.name for step in plan if step.purpose == "goal"]
    return len(set(placed)) < len(placed)


def _after(steps: Sequence[Step], poses: Poses) -> Poses:
    return reduce(lambda before, step: step.applied_to(before), steps, poses)
